"""The model as a pytree."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int

from mdpgrad.backend.errors import InputError
from mdpgrad.backend.tracing import is_traced, namespace, pytree, static, to_device
from mdpgrad.backend.types import AnyArray, Criterion, Numbers
from mdpgrad.model import layouts, validation
from mdpgrad.model.checks import Checks, as_array, as_shaped
from mdpgrad.model.labels import TRANSITION, Labels, Name, Names
from mdpgrad.model.operator import Operator
from mdpgrad.model.reading_operators import read_operator
from mdpgrad.model.storage import Dense, Sparse, Storage, of_action, stored
from mdpgrad.model.transitions import Transitions

_REPLACEABLE = ("transitions", "successors", "rewards", "gamma", "start", "mask", "ending")


@pytree
class MDP:
    """A finite Markov decision process. Build one with `from_arrays` or another of its `from_` methods.

    Every array and `gamma` is a leaf and only sizes and names are static, so a model can be passed to `jit`,
    and models of one shape can be stacked for `vmap`.
    """

    storage: Transitions
    #: The expected reward of each action, which is minus its cost in a model of costs.
    rewards: Float[Array, "S A"]
    gamma: Float[Array, ""]
    #: The distribution of the first state, under which results are reported.
    start: Float[Array, " S"]
    #: Which actions are available.
    mask: Bool[Array, "S A"]
    #: The probability that an action ends the episode.
    ending: Float[Array, "S A"]
    #: The states that were declared terminal, whose rewards `replace` and `Point.evaluate` keep at 0.
    terminal: Bool[Array, " S"]
    n_states: int = static()
    n_actions: int = static()
    labels: Labels = static()
    #: Set by a call's keyword `criterion`, on the copy that it computes with.
    criterion: Criterion = static(default="discounted")

    @classmethod
    def from_arrays(
        cls,
        P: Numbers,
        r: Numbers,
        *,
        gamma: Numbers,
        start: Numbers = None,
        mask: Numbers = None,
        terminal: Numbers = None,
        ending: Numbers = None,
        axes: str = "state action next",
        dtype: DTypeLike | None = None,
        states: Names = None,
        actions: Names = None,
        minimize: bool = False,
    ) -> "MDP":
        """Build a model from transition probabilities and rewards.

        Args:
            P: a dense array with three axes, one SciPy sparse `(S*A, S)` matrix with row `s*A + a`, or a
                list of A sparse `(S, S)` matrices. Rows that miss 1 by rounding are renormalised.
            r: rewards `[S]`, `[S, A]`, or per transition in any form that `P` can take.
            gamma: the discount, in [0, 1]. With 1, episodes must end or a horizon be given.
            start: the distribution `[S]` under which results are reported, or a dict from states to their
                probabilities; uniform if left out.
            mask: `[S, A]`, true where the action is available. Other rows of `P` and `r` are ignored.
            terminal: flags `[S]`, or a list of states, that have just action 0, which pays 0 and ends the episode.
            ending: `[S, A]`, the probability that the episode ends; it and its row of `P` sum to 1.
            axes: the order of the axes in every three-axis argument.
            dtype: float64 (the default) or float32.
            states, actions: names, for printed solutions, tables and errors.
            minimize: `r` holds costs. The model's `rewards` are their negatives, and tables show costs.

        Raises:
            InputError: if a concrete argument is invalid. Invalid traced values give a model of NaNs.
        """
        storage, rewards = layouts.read_arrays(P, r, axes, layouts.float_dtype(dtype))
        checks = Checks(Labels.of(storage.pair_shape, states, actions, minimize))
        options = {"gamma": gamma, "start": start, "mask": mask, "terminal": terminal, "ending": ending}
        return cls.assemble(checks, "P", storage, *rewards, **options, hint=lambda _: layouts.axes_hint(P, storage))

    @classmethod
    def from_successors(
        cls,
        next_states: Numbers,
        probs: Numbers,
        r: Numbers,
        *,
        gamma: Numbers,
        start: Numbers = None,
        mask: Numbers = None,
        terminal: Numbers = None,
        ending: Numbers = None,
        dtype: DTypeLike | None = None,
        states: Names = None,
        actions: Names = None,
        minimize: bool = False,
    ) -> "MDP":
        """Build a sparse model: action a in state s leads to `next_states[s, a, k]` with `probs[s, a, k]`.

        Repeated successors add up. `r` is `[S]`, `[S, A]` or `[S, A, K]`; the rest is as in `from_arrays`.
        """
        next_states, dtype = as_array("next_states", next_states), layouts.float_dtype(dtype)
        checks = Checks(Labels.of((*next_states.shape, 0, 0), states, actions, minimize))
        storage = layouts.read_successors(checks, ("next_states", "probs"), next_states, probs, dtype, mask, terminal)
        rewards = layouts.read_successor_rewards(r, storage, dtype)
        options = {"gamma": gamma, "start": start, "mask": mask, "terminal": terminal, "ending": ending}
        return cls.assemble(checks, "probs", storage, *rewards, **options)

    @classmethod
    def from_function(
        cls,
        function: Callable[[Array, Array], tuple],
        n_states: int,
        n_actions: int,
        *,
        gamma: Numbers,
        **options: Any,
    ) -> "MDP":
        """Build a sparse model by mapping a JAX function over all states and actions, in chunks.

        `function(state, action)` gives `(next_states [K], probs [K], reward)`, and optionally the probability
        of ending as a fourth item. The reward is a number or `[K]`. The model is differentiable in whatever
        the function closes over. `options` are those of `from_successors`.
        """
        successors, probabilities, rewards, *ending = layouts.tabulate(function, n_states, n_actions)
        options |= {"ending": ending[0]} if ending else {}
        return cls.from_successors(successors, probabilities, rewards, gamma=gamma, **options)

    @classmethod
    def from_operator(
        cls,
        expect: Callable[[Array], Numbers],
        r: Numbers,
        *,
        gamma: Numbers,
        afterstates: Numbers = None,
        start: Numbers = None,
        mask: Numbers = None,
        terminal: Numbers = None,
        ending: Numbers = None,
        dtype: DTypeLike | None = None,
        states: Names = None,
        actions: Names = None,
        minimize: bool = False,
    ) -> "MDP":
        """Build a model whose transitions are a function, for one whose table would not fit in memory.

        Args:
            expect: a linear JAX function from values `v[S]` to Σ_t P(t | s, a) v(t), as `[S, A]`. It is traced
                once, here, and the model is differentiable in whatever it closes over. If its terms cancel, as in an
                FFT, calls on the model require `tol` or `solver="iterative"`.
            r: the rewards `[S, A]`.
            afterstates: integers `[S, A]`, for where many pairs share a row of P. `expect` then returns a vector,
                and the pair (s, a) takes its entry `afterstates[s, a]`.
            gamma, start, mask, terminal, ending, dtype, states, actions, minimize: as in `from_arrays`.

        Raises:
            InputError: if `expect` is not linear, has a weight below 0, or does not take ones to 1 - `ending`.
        """
        dtype = layouts.float_dtype(dtype)
        rewards = as_array("r", r).astype(dtype, copy=False)
        if rewards.ndim != 2 or not rewards.size:
            raise InputError(f"r must have the shape [state, action], got {rewards.shape}")
        checks = Checks(Labels.of(rewards.shape, states, actions, minimize))
        mask, terminal = checks.mask_and_terminal(mask, terminal, rewards.shape)
        storage = read_operator(checks, expect, afterstates, mask & ~terminal[:, None], dtype)
        options = {"gamma": gamma, "start": start, "mask": mask, "terminal": terminal, "ending": ending}
        return cls.assemble(checks, "expect", storage, rewards, None, **options)

    @classmethod
    def assemble(
        cls,
        checks: Checks,
        name: str,
        storage: Storage | Operator,
        pair_rewards: AnyArray | None,
        transition_rewards: AnyArray | None,
        *,
        gamma: Numbers,
        start: Numbers,
        mask: Numbers,
        terminal: Numbers,
        ending: Numbers,
        hint: validation.Hint | None = None,
    ) -> "MDP":
        """The last step of every constructor and reader: fill in defaults, validate and renormalise.

        `name` is the user's word for the probabilities. One of the two kinds of rewards is None.
        """
        (n_states, n_actions), shape, dtype = storage.pair_shape, storage.pair_shape, storage.dtype
        mask, terminal = checks.mask_and_terminal(mask, terminal, shape)
        ending = np.zeros(shape, dtype) if ending is None else as_shaped("ending", ending, shape).astype(dtype)
        if pair_rewards is not None:
            validation.check_exit_rewards(checks, pair_rewards, terminal)

        # A terminal state's rows are replaced by one action that ends the episode.
        given, exits = mask & ~terminal[:, None], terminal[:, None] & (np.arange(n_actions) == 0)[None]
        storage, ending = validation.without_ignored_rows(storage, ending, given)
        mask, ending = given | exits, ending + exits.astype(dtype)
        validation.check_mask(checks, mask)
        mass = validation.check_rows(checks, name, storage, ending, mask, hint)
        mass = namespace(mask, mass).where(mask, mass, 1)
        storage, ending = validation.renormalised(storage, mass), ending / mass

        rewards = (
            validation.mean_rewards(cast(Storage, storage), transition_rewards)
            if pair_rewards is None
            else pair_rewards
        )
        rewards = validation.check_rewards(checks, "r", rewards, mask, terminal)
        rewards = 0 - rewards if checks.labels.minimize else rewards
        gamma = checks.discount(gamma, dtype)
        start = np.ones(n_states, dtype) if start is None else checks.start(start, n_states, dtype)
        fields = (storage, rewards, gamma, start / start.sum(), mask, ending, terminal)
        return to_device(checks.poison(cls(*fields, n_states, n_actions, checks.labels)))

    @property
    def transitions(self) -> Float[Array, "S A K"]:
        """`[S, A, S]` for a dense model; `[S, A, K]`, beside `successors`, for a sparse one."""
        return stored(self.storage, self.dtype).public_arrays()[0]

    @property
    def successors(self) -> Int[Array, "S A K"] | None:
        """The next state of each entry of `transitions`, or None for a dense model."""
        return stored(self.storage, self.dtype).public_arrays()[1]

    @property
    def states(self) -> Sequence[Name]:
        """The states' names, or their numbers."""
        return self.labels.along("state", self.n_states)

    @property
    def actions(self) -> Sequence[Name]:
        """The actions' names, or their numbers."""
        return self.labels.along("action", self.n_actions)

    @property
    def is_terminal(self) -> Bool[Array | np.ndarray, " S"]:
        """Where the only action pays nothing and ends the episode."""
        return validation.are_terminal(self.mask, self.ending, self.rewards)

    @property
    def dtype(self) -> np.dtype:
        """That of the model's real numbers, and of all results."""
        return self.rewards.dtype

    @property
    def can_end(self) -> Bool[Array | np.ndarray, ""]:
        """Whether some available action can end the episode."""
        return (self.mask & (self.ending > 0)).any()

    @property
    def has_episodes(self) -> bool:
        """Whether its criterion lets the process end."""
        return self.criterion == "discounted"

    @property
    def occupancy_per_visit(self) -> Float[Array, "*#runs"]:
        """1 - γ. Under the average reward the visits are the stationary law already, and it is 1."""
        return 1 - self.gamma if self.has_episodes else self.gamma

    def expect(self, v: Numbers) -> Float[Array, "S A"]:
        """The mean of `v[S]` at the next state, for each state and action. An episode's end counts as 0."""
        return self.storage.expect(jax.numpy.asarray(as_shaped("v", v, (self.n_states,)), self.dtype))

    def replace(self, **fields: Numbers) -> "MDP":
        """A copy with new `transitions`, `successors`, `rewards`, `gamma`, `start`, `mask` or `ending`.

        The values are validated but never renormalised, so derivatives treat every entry as free. As in a
        constructor, a `terminal` state pays nothing, for as long as its one action ends the episode.
        """
        if unknown := sorted(set(fields) - set(_REPLACEABLE)):
            raise InputError(f"cannot replace {', '.join(unknown)}; the fields are {', '.join(_REPLACEABLE)}")
        check_single(self)
        checks, shape = Checks(self.labels), (self.n_states, self.n_actions)
        # A failed traced check of any field also turns γ, and with it every result, to NaN.
        new: dict[str, Any] = {"gamma": self.gamma}

        def current(name: str) -> Any:
            return as_shaped(name, fields.get(name, getattr(self, name)), shape)

        if "gamma" in fields:
            new["gamma"] = checks.discount(fields["gamma"], self.dtype)
        if "start" in fields:
            new["start"] = checks.start(fields["start"], self.n_states, self.dtype, as_given=True)
        if fields.keys() - {"gamma", "start"}:
            mask = checks.flags("mask", current("mask"), shape)
            validation.check_mask(checks, mask)
        if fields.keys() & {"mask", "ending"}:
            new["terminal"] = validation.are_terminal(mask, current("ending"), 0, among=self.terminal)
        if "rewards" in fields:
            rewards, terminal = current("rewards").astype(self.dtype), new.get("terminal", self.terminal)
            new["rewards"] = validation.check_rewards(checks, "rewards", rewards, mask, terminal)
        if fields.keys() - {"gamma", "start", "rewards"}:
            new["ending"] = current("ending").astype(self.dtype)
            new["mask"], storage = mask, cast(Storage | Operator, self.storage)
            if fields.keys() & {"transitions", "successors"}:
                storage = new["storage"] = self._replaced_storage(checks, stored(storage, self.dtype), fields)
            mass = validation.check_rows(checks, "transitions", storage, new["ending"], mask)
            validation.check_contraction(checks, mass - new["ending"], new["gamma"], mask)
        return dataclasses.replace(self, **to_device(checks.poison(new)))

    def _replaced_storage(self, checks: Checks, old: Storage, fields: dict[str, Numbers]) -> Storage:
        with jax.ensure_compile_time_eval():
            transitions, successors = old.public_arrays()
        transitions = fields.get("transitions", transitions)
        successors = fields.get("successors", successors)
        if successors is None:
            shape = (self.n_states, self.n_actions, self.n_states)
            return Dense(as_shaped("transitions", transitions, shape, TRANSITION).astype(self.dtype))
        storage = layouts.read_successors(checks, ("successors", "transitions"), successors, transitions, self.dtype)
        if storage.pair_shape != self.rewards.shape:
            raise InputError(f"successors must start with the axes {self.rewards.shape}, [state, action]")
        if "successors" not in fields and isinstance(old, Sparse) and not old.rows.overflow_rows.size:
            # The same index arrays keep the elimination plan that was made for them.
            return old.with_probabilities(storage.probabilities())
        return storage

    def __repr__(self) -> str:
        facts = [f"{self.n_states} states", f"{self.n_actions} actions", type(self.storage).__name__.lower()]
        facts += ["costs"] if self.labels.minimize else []
        if is_traced(self):
            facts.append("traced")
        elif getattr(self.gamma, "shape", None) == ():
            discount = f"gamma={self.gamma:.10g}" if self.dtype == np.float64 else f"gamma={self.gamma:.6g}"
            facts += [discount if self.has_episodes else "average reward", str(self.dtype)]
            facts += ["episodic"] if np.asarray(self.ending).any() else []
            facts += ["masked"] if self.mask.dtype == bool and not np.asarray(self.mask).all() else []
        elif hasattr(self.gamma, "shape"):
            facts.append(f"stacked {self.gamma.shape}")
        return f"MDP({', '.join(facts)})"


def check_single(mdp: object) -> None:
    if not isinstance(mdp, MDP):
        raise InputError(f"mdp must be an MDP, got {type(mdp).__name__}; see MDP.from_arrays")
    if mdp.rewards.ndim != 2:
        raise InputError(f"mdp is a stack of models, {mdp.rewards.shape[:-2]}; map over it with jax.vmap")


def following(mdp: MDP, actions: Array) -> MDP:
    """The model in which each state has only the given action."""
    tables: Any = {name: of_action(getattr(mdp, name), actions)[:, None] for name in ("rewards", "mask", "ending")}
    return dataclasses.replace(mdp, storage=mdp.storage.restricted(actions), n_actions=1, **tables)


def poisoned(checks: Checks, mdp: MDP) -> MDP:
    """`mdp`, with a γ of NaN if a traced check of a call's other arguments failed. Every result is then NaN."""
    return dataclasses.replace(mdp, gamma=checks.poison(mdp.gamma)) if checks.are_pending else mdp


def check_cancellation(checks: Checks, mdp: MDP, is_componentwise: bool) -> None:
    """Reject an operator whose terms cancel, if the call promises that each value is accurate relative to itself."""
    if is_componentwise and (cancels := mdp.storage.cancels) is not None:
        checks.require(
            ~namespace(cancels).asarray(cancels),
            lambda _: (
                "terms of this model's expect cancel, as in an FFT, a difference or jnp.interp at a grid point, so "
                "values far below the largest would be rounding errors; write expect as a sum of nonnegative weights "
                "times v (jax.scipy.interpolate.RegularGridInterpolator is one), or pass tol or "
                'solver="iterative" for accuracy relative to the largest value'
            ),
        )


def start_distribution(checks: Checks, mdp: MDP, mu: Numbers) -> Any:
    """The `mu` keyword as an array, or None where it is the model's own `start`."""
    if mu is None:
        return None
    if not isinstance(mu, str):
        mu = checks.distribution("mu", mu, mdp.n_states, mdp.dtype)
        # As for a policy, derivatives treat each entry as free.
        return mu / (jax.lax.stop_gradient(mu.sum()) if is_traced(mu) else mu.sum())
    if mu != "uniform":
        raise InputError(f'mu must be a distribution over states or "uniform", got {mu!r}')
    return np.full(mdp.n_states, 1 / mdp.n_states, mdp.dtype)
