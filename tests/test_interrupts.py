"""An exception from a signal handler, such as Ctrl-C, ends an eager call and its compiled loop."""

import subprocess
import sys

PROGRAM = """
import os, signal, threading, time
import numpy as np, mdpgrad as mg

def raise_timeout(*_):
    raise TimeoutError

signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGALRM, raise_timeout)
ring = (np.arange(200_000)[:, None, None] + np.array([[1], [2]])) % 200_000
ring = mg.MDP.from_successors(ring, np.ones(ring.shape), np.arange(200_000) == 0, gamma=0.5)
bandit = mg.envs.bandit()
# Each compiles on an easy problem, and would then take hours on a hard one.
calls = [
    lambda hard: mg.solve(ring.replace(gamma=1 - 1e-7 if hard else 0.5), solver="iterative").value,
    lambda hard: mg.optimize(bandit, steps=10**12, step_size=1e-9, stop=mg.stopping.GapBelow(1 - hard)).stopped,
]
for call, number in zip([*calls, calls[0]], [signal.SIGINT, signal.SIGINT, signal.SIGALRM]):
    expected = call(False)
    threading.Timer(0.5, os.kill, (os.getpid(), number)).start()
    try:
        call(True)
    except (KeyboardInterrupt, TimeoutError):
        # JAX runs programs in order, so this one would wait for any that had been left running.
        print(call(False) == expected)
"""


def test_ctrl_c_ends_solve_and_optimize_and_spoils_no_later_call():
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], text=True, timeout=120).split() == ["True"] * 3
