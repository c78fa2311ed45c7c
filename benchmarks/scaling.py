"""Time and memory of solving and differentiating: `python benchmarks/scaling.py [garnet|grid|ring_operator STATES]`."""

import subprocess
import sys

import jax
import models
from timing import peak_megabytes, timed

import mdpgrad as mg


def measure(name: str, n_states: int) -> str:
    building, mdp = timed(lambda: getattr(models, name)(n_states, 0.99))

    def differentiate() -> jax.Array:
        return jax.grad(lambda rewards: mg.solve(mdp.replace(rewards=rewards), tol=1e-6).value)(mdp.rewards)

    cells = [name, f"{mdp.n_states:,}", f"{building:.1f}"]
    # The largest model's gradient would take minutes.
    for call in (lambda: mg.solve(mdp, tol=1e-6), differentiate)[: 1 + (n_states <= 10**6)]:
        seconds = [timed(call)[0] for _ in range(2)][1]
        cells.append(f"{seconds:.2f} s, {peak_megabytes():,.0f} MB")
    return f"| {' | '.join(cells + [''] * (5 - len(cells)))} |"


if __name__ == "__main__" and sys.argv[1:]:
    print(measure(sys.argv[1], int(sys.argv[2])))
elif __name__ == "__main__":
    print("| Model | States | Build, s | `solve` | With gradient |\n" + "|---" * 5 + "|", flush=True)
    for model, sizes in (("garnet", (10**5, 10**6)), ("grid", (10**5, 10**6)), ("ring_operator", (10**7,))):
        for states in sizes:
            subprocess.run([sys.executable, __file__, model, str(states)], check=True)
