"""The result of `solve`, and how it is shown."""

from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from mdpgrad.backend.programs import Program
from mdpgrad.backend.runs import total
from mdpgrad.backend.summaries import has_numbers, summary
from mdpgrad.backend.tracing import pytree, static
from mdpgrad.backend.types import Criterion, PerPair, PyTree
from mdpgrad.model.labels import Labels
from mdpgrad.model.mdp import MDP
from mdpgrad.values.greedy import Greedy, available
from mdpgrad.values.softmax import flat_at_zero

if TYPE_CHECKING:
    import pandas

#: In state-action pairs.
_LARGE = 10**5


@Program
def _hard_policy(q: Array, actions: Array) -> tuple[Array, Array]:
    is_taken = lax.broadcasted_iota(actions.dtype, q.shape, q.ndim - 1) == actions[..., None]
    policy = jnp.where(jnp.isnan(q), jnp.nan, is_taken.astype(q.dtype))
    return policy, jnp.where(is_taken, 0, -jnp.inf).astype(q.dtype)


@pytree
class Solution:
    """What `solve` returns. With a horizon H each table gains a first axis of H times, and `v` of H + 1."""

    v: Float[Array, "... S"]
    #: -inf where an action is unavailable.
    q: Float[Array, "*leading S A"]
    #: `policy` and `log_policy` if they are soft. A hard policy's tables are made only when they are read.
    _soft: tuple[Float[Array, "*leading S A"], Float[Array, "*leading S A"]] | None
    #: The best action of each state.
    actions: Int[Array, "*leading S"]
    is_terminal: Bool[Array, "*leading S"]
    #: V* under `mdp.start`, or the gain.
    value: Float[Array, "*batch"]
    #: A bound on the largest error in `v`, or in the gain.
    error_bound: Float[Array, "*batch"]
    converged: Bool[Array, "*batch"]
    labels: Labels = static()
    criterion: Criterion = static()

    @property
    def policy(self) -> Float[Array, "*leading S A"]:
        """The optimal probabilities: softmax(Q/τ), or without entropy 1 at each of `actions`."""
        return (self._soft or _hard_policy(self.q, self.actions))[0]

    @property
    def log_policy(self) -> Float[Array, "*leading S A"]:
        """Accurate also where the probability is within rounding of 1, or underflows to 0."""
        return (self._soft or _hard_policy(self.q, self.actions))[1]

    @property
    def costs(self) -> Float[Array, "... S"]:
        """-v: the least expected cost from each state, for a model that minimises."""
        return 0 - self.v

    def to_frame(self) -> "pandas.DataFrame":
        """Each state's best action and value (or cost) under the model's names, and its probability if soft."""
        import pandas

        (*times, n_states, n_actions), actions = self.q.shape, np.asarray(self.actions)
        index = pandas.Index(self.labels.along("state", n_states), name="state", tupleize_cols=False)
        if times:
            index = pandas.MultiIndex.from_product([range(times[0]), index], names=["time", "state"])
        names = np.fromiter(self.labels.along("action", n_actions), object)
        chosen = names[actions]
        chosen[np.asarray(self.is_terminal)] = None
        frame = pandas.DataFrame({"action": pandas.Series(chosen.ravel(), index, object)})
        values = np.ravel(self.costs if self.labels.minimize else self.v)
        column = "bias" if self.criterion == "average" else "cost" if self.labels.minimize else "value"
        frame[column] = values[: len(frame)]
        if self._soft and ((probabilities := np.max(self.policy, -1)) < 1).any():
            frame["probability"] = np.ravel(probabilities)
        return frame

    def summary(self, rows: int = 20) -> str:
        """The optimal value and the first `rows` of `to_frame`, as text."""
        kind, amount = ("cost", 0 - self.value) if self.labels.minimize else ("value", self.value)
        frame, digits = self.to_frame().reset_index(), min(12, jnp.finfo(self.v.dtype).precision)
        frame["action"] = frame["action"].map(lambda name: "(terminal)" if name is None else str(name))
        title = (
            f"{kind} from the start"
            if self.criterion == "discounted"
            else f"{kind.replace('value', 'reward')} per step"
        )
        lines = [f"optimal {title}: {amount:.{digits}g} (error at most {self.error_bound:.1e})"]
        number = f"{{:.{min(digits, 10)}g}}".format
        lines += [frame.head(rows).to_string(index=False, float_format=number)] if rows else []
        return "\n".join(lines + [f"... and {len(frame) - rows} more rows"] * (len(frame) > rows))

    def __repr__(self) -> str:
        if has_numbers(self.value) and not self.value.ndim and np.all(self.converged):
            return self.summary()
        shown = ("converged", "value", "error_bound", "v", "actions")
        return summary(self, {name: getattr(self, name) for name in shown})


def _terminal_states(mdp: MDP) -> Array:
    """In a large model, looking for them takes as long as a round of the solve."""
    if mdp.mask.size < _LARGE:
        return jnp.asarray(mdp.is_terminal)
    return lax.cond(mdp.can_end, lambda: mdp.is_terminal, lambda: jnp.zeros_like(mdp.terminal))


def tables(mdp: MDP, q: PerPair, best: Greedy, is_soft: bool) -> dict[str, PyTree]:
    """The fields of a `Solution` that come from Q."""
    policy = jnp.where(jnp.isnan(q), jnp.nan, flat_at_zero(best.policy.pi)), available(mdp, best.policy.log_pi)
    return {
        "q": available(mdp, q),
        "_soft": policy if is_soft else None,
        "is_terminal": _terminal_states(mdp),
        "actions": best.actions,
    }


def solution_of(
    mdp: MDP, v: Array, tables: dict[str, PyTree], bound: Array, tolerance: Array, gain: Array | None = None
) -> Solution:
    """`v` may have a first axis of times. A tolerance of 0 asks for no more than rounding allows."""
    value = total(mdp.start * (v if v.ndim == 1 else v[0])) if gain is None else gain
    converged = jnp.isfinite(bound) & ((tolerance == 0) | (bound <= tolerance))
    return Solution(
        v=v, **tables, value=value, error_bound=bound, converged=converged, labels=mdp.labels, criterion=mdp.criterion
    )
