"""Letting small models of different sizes share one compiled program, by adding terminal states that nothing reaches.

Only the batches that are run are padded. Results and checkpoints have each model's own states.
"""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from mdpgrad import methods
from mdpgrad.backend.traces import traces_in
from mdpgrad.backend.types import AnyArray, PyTree
from mdpgrad.driver.loop import State
from mdpgrad.driver.run import Run
from mdpgrad.linear.costs import step_cost
from mdpgrad.linear.repacking import BATCHED_DENSE_LIMIT, in_dense_storage
from mdpgrad.model.labels import UNNAMED
from mdpgrad.model.mdp import MDP
from mdpgrad.model.storage import Dense
from mdpgrad.policies import Softmax
from mdpgrad.sweeps.setting import Setting
from mdpgrad.sweeps.sources import Prepared, in_dense_form

#: Their steps do not depend on states that nothing reaches. The user's code might, so it is never padded.
_METHODS = (
    methods.Armijo,
    methods.GradientAscent,
    methods.MirrorDescent,
    methods.NaturalGradient,
    methods.NormalizedGradient,
    methods.PPO,
    methods.TRPO,
)
#: Nanoseconds of one core that a program takes to compile, which is how much more work padding may cause.
_COMPILING_COST = 1.5e9


def _with_rows(x: AnyArray, size: int, value: PyTree = 0) -> np.ndarray:
    rows = np.zeros((size - len(x), *x.shape[1:]), x.dtype)
    rows.T[...] = value
    return np.concatenate([x, rows])


def _padded_model(mdp: MDP, size: int) -> MDP:
    """It may have a run axis."""
    table, exits = _with_rows(in_dense_storage(mdp).storage.table, size), np.arange(mdp.n_actions)[:, None] == 0  # type: ignore[arg-type]
    fields = {
        "storage": Dense(_with_rows(table.swapaxes(0, 2), size).swapaxes(0, 2)),  # type: ignore[arg-type]
        "terminal": _with_rows(mdp.terminal, size, True),
    }
    fields |= {name: _with_rows(getattr(mdp, name), size) for name in ("rewards", "start")}
    fields |= {name: _with_rows(getattr(mdp, name), size, exits) for name in ("mask", "ending")}
    return dataclasses.replace(mdp, **fields, n_states=size, labels=UNNAMED)  # type: ignore[arg-type]


class Padding(NamedTuple):
    #: The model's number of states, and the program's.
    own: int
    size: int

    def of_model(self, model: Prepared, batched: bool) -> Prepared:
        padded = _padded_model(model.mdp, self.size)
        one = jax.tree.map(lambda x: x[..., 0], padded) if padded.rewards.ndim == 3 else padded
        return in_dense_form(one, "direct", batched)._replace(mdp=padded)

    def of_run(self, run: Run) -> Run:
        """For a run whose model is padded already. Its random start needs nothing: JAX draws the same first rows."""
        mu, start = jax.tree.map(functools.partial(_with_rows, size=self.size), (run.problem.mu, run.start))
        # The barrier is λ times a mean over states, to which a terminal state adds 0.
        barrier = run.problem.barrier * (self.size / self.own)
        return dataclasses.replace(run, start=start, problem=dataclasses.replace(run.problem, mu=mu, barrier=barrier))

    def removed(self, state: State) -> State:
        """Each leaf with an axis besides the runs' has the states first."""
        return jax.tree.map(lambda x: np.asarray(x)[: self.own] if x.ndim > 1 else x, state)

    def restored(self, state: State, fresh: State) -> State:
        return jax.tree.map(
            lambda x, whole: np.concatenate([x, np.asarray(whole)[self.own :]]) if x.ndim > 1 else x, state, fresh
        )


def _kind(setting: Setting) -> Hashable:
    """What models must have in common for padding to give them one program, or None if it could change a result."""
    mdp, method, run = setting.models.first, setting.method, setting.run
    is_plain = type(method) in _METHODS and getattr(method, "optimizer", None) is None and not traces_in(run)
    # The default of a growing step reads the range of the rewards, to which a terminal state would add 0.
    is_plain = is_plain and not (getattr(method, "growing", False) and run.step_size is None)
    draws_by_position = jax.default_prng_impl.value == "threefry2x32" and jax.threefry_partitionable.value
    is_small = mdp.n_states <= BATCHED_DENSE_LIMIT and run.problem.kernel.by_entry
    if is_plain and mdp.has_episodes and type(setting.policy) is Softmax and draws_by_position and is_small:
        return mdp.n_actions, mdp.dtype, setting.models.is_shared, jax.tree.structure((run.step_rule, run.stop))
    return None


def paddings(firsts: Sequence[Setting], steps_in_all: Sequence[int]) -> list[Padding | None]:
    """For each group, from its first setting and the steps of all its runs."""
    kinds, sizes = list(map(_kind, firsts)), [first.models.first.n_states for first in firsts]
    found: list[Padding | None] = [None] * len(firsts)
    largest: dict[Hashable, int] = {}

    def cost(group: int) -> float:
        model = in_dense_form(firsts[group].models.first, "direct", batched=True)
        return step_cost(model.mdp.storage, model.kernel, batched=True)

    for group in sorted(range(len(firsts)), key=lambda group: -sizes[group]):
        host = largest.setdefault(kinds[group], group)
        if kinds[group] is None or (found[host] is None and sizes[host] == sizes[group]):
            continue
        if steps_in_all[group] * (cost(host) - cost(group)) < _COMPILING_COST:
            found[host], found[group] = Padding(sizes[host], sizes[host]), Padding(sizes[group], sizes[host])
        else:
            largest[kinds[group]] = group
    return found
