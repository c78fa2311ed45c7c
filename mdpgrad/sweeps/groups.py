"""Grouping the settings that share a compiled program, and stacking a group's runs into batches."""

import dataclasses
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mdpgrad.backend.hashing import describe_array
from mdpgrad.backend.imports import without_collections
from mdpgrad.backend.stacking import Stacked, map_stacked, stacked_arrays
from mdpgrad.backend.trace_cache import share_epoch
from mdpgrad.backend.traces import inputs_of
from mdpgrad.backend.tracing import is_key
from mdpgrad.backend.types import AnyArray, PyTree
from mdpgrad.driver.loop import State, begin, empty_records
from mdpgrad.driver.recording import Records
from mdpgrad.driver.run import Run
from mdpgrad.linear.choice import for_width
from mdpgrad.linear.kernel import Kernel
from mdpgrad.sweeps import sizing
from mdpgrad.sweeps.grid import Grid, naming
from mdpgrad.sweeps.padding import Padding, paddings
from mdpgrad.sweeps.setting import MODEL_ARGUMENTS, Setting
from mdpgrad.sweeps.sources import Prepared, models_of, signature
from mdpgrad.sweeps.variables import check_names, leaves_by_name


def records_per_chunk(width: int) -> int:
    """The host fetches all of them after each chunk, used or not, so a very wide batch has room for few."""
    return min(max(2**18 // width, 4), 32)


class Batch(NamedTuple):
    run: Run
    #: The kernel for optimal solutions, which are found one at a time.
    single_kernel: Kernel
    #: How many runs count. The others repeat the last.
    n_runs: int

    def find_distinct_models(self) -> tuple[np.ndarray, np.ndarray]:
        """Return one run for each distinct model and discount, and for each run its index among those."""
        mdp = self.run.problem.mdp
        keys = (
            np.minimum(np.arange(len(mdp.gamma)), self.n_runs - 1) if mdp.rewards.ndim == 3 else np.asarray(mdp.gamma)
        )
        return np.unique(keys, return_index=True, return_inverse=True)[1:]


def _stack(first: AnyArray, *others: AnyArray) -> AnyArray | Stacked:
    """A leaf of each setting: the first if all are equal, and otherwise a table of them."""
    if all(other is first or describe_array(other) == describe_array(first) for other in others):
        return first
    return Stacked((jnp if is_key(first) else np).stack([first, *others], -1))


@jax.jit
def _first_state(run: Run) -> tuple[State, Records]:
    """Never run: `jit` only remembers the shapes of the state, and of the records at one step."""
    state = begin(run)
    return state, leaves_by_name(jax.tree.map(lambda x: x[0], empty_records(run, state, 1)))


class Group:
    """Settings that share a program. A row is the position of a run among the group's `runs`."""

    def __init__(self, grid: Grid, settings: Sequence[Setting]) -> None:
        self.grid, self.settings, self.models, self.first = grid, settings, settings[0].models, settings[0].run
        grid.check_numbers(self.models.first.dtype)
        runs = np.concatenate([setting.runs for setting in settings])
        order = np.argsort(runs, kind="stable")
        self.runs, self._setting_of_row = runs[order], order // len(settings[0].runs)
        #: For each setting, its model's position in a family, and its discount.
        self._members = np.array([setting.member for setting in settings])
        self._gammas = np.array([setting.gamma for setting in settings], float)  # NaN where it is the model's own
        #: The settings as one `Run`, in which the leaves that differ have a trailing axis of settings.
        self._table = jax.tree.map(_stack, *(setting.run for setting in settings))
        self.state_like, self.records_like = _first_state.eval_shape(self.first)
        # A trace that reads the transitions holds only for the layout and the kernel that it was made with.
        read = [path for path in inputs_of(self.first) if ".storage" in path]
        self._tables: dict[Hashable, Run] | None = {} if read else None
        self._reads_given = any("_problem" not in path for path in read)
        self._mixes_seeds = self.models.mixes_seeds and (not self._reads_given or self.models.are_alike)
        self.padding: Padding | None = None

    def _estimate_work(self, run_count: int, steps: int) -> tuple[Prepared, sizing.Work]:
        """Return a typical model with the solver of a batch, and the size of `run_count` runs."""
        stride = run_count if self._mixes_seeds else min(run_count, len(self.runs) // len(self.grid.numbers["seed"]))
        entries = 8 * sum(leaf.size for leaf in jax.tree.leaves(self.state_like.params))
        entries += 2 * records_per_chunk(1) * sum(record.size for record in self.records_like.values())
        entries += sum(table.size // len(self.settings) for table in stacked_arrays(self._table))
        batched, is_stacked = (
            self._padded(self.models.typical(True), True),
            self._mixes_seeds and not self.models.is_shared,
        )
        model_entries = batched.mdp.mask.size * batched.mdp.n_states if is_stacked else 0
        return batched, sizing.Work(run_count, stride, steps, entries, model_entries)

    @property
    def _local_run_count(self) -> int:
        return -(-len(self.runs) // jax.process_count())

    def has_few_runs(self, worker_count: int) -> bool:
        """Return whether a batch's runs would finish sooner one after another than in one vector."""
        _, work = self._estimate_work(self._local_run_count, 0)
        return min(work.stride, -(-work.n_runs // min(worker_count, 2))) < sizing.MIN_VECTOR_RUNS

    def find_fallback_reason(self) -> str | None:
        return sizing.find_fallback_reason(*self._estimate_work(self._local_run_count, 0))

    def choose_layout(
        self, steps: int, workers: Sequence[jax.Device], batch_size: int | None, run_multiple: int = 0
    ) -> sizing.Layout:
        """With a `run_multiple`, it is for the fused executor."""
        if batch_size:
            return sizing.Layout.of_width(batch_size, run_multiple)
        if run_multiple:
            return sizing.choose_fused_layout(*self._estimate_work(self._local_run_count, steps), workers, run_multiple)
        return self.layout(self._local_run_count, steps, workers)

    def layout(self, n_runs: int, steps: int, workers: Sequence[jax.Device]) -> sizing.Layout:
        if n_runs <= 1 or (not self._mixes_seeds and len(self.runs) == len(self.grid.numbers["seed"])):
            return sizing.Layout.of_width(1)
        batched, work = self._estimate_work(n_runs, steps)
        if work.stride <= 1:
            return sizing.Layout.of_width(1)
        return sizing.layout(self._padded(self.models.typical(False), False), batched, work, workers)

    def _padded(self, model: Prepared, batched: bool) -> Prepared:
        return model if self.padding is None else self.padding.of_model(model, batched)

    def split(self, rows: np.ndarray, width: int) -> Iterator[np.ndarray]:
        """The rows in batches."""
        parts = [rows]
        if not self._mixes_seeds:
            seeds = self.grid.at("seed", self.runs[rows])
            order = np.argsort(seeds, kind="stable")
            parts = np.split(rows[order], np.flatnonzero(np.diff(seeds[order])) + 1)
        return (part[start : start + width] for part in parts for start in range(0, len(part), width))

    def _table_for(self, members: np.ndarray, gamma: np.floating, batched: bool) -> Run:
        if self._tables is None:
            return self._table
        model = self.models.alone(members[0], batched).with_discount(gamma)
        if (key := signature(model)) not in self._tables:
            self._tables[key] = jax.tree.map(_stack, *(setting.retraced(model) for setting in self.settings))
        return self._tables[key]

    def batch(self, rows: np.ndarray, width: int, in_turn: bool, is_fused: bool = False) -> Batch:
        """Each run takes its model from `models`, its plain numbers from the grid, and the rest from its setting."""
        # A short batch repeats its last run, so that all batches share one compiled program.
        rows, n_runs = rows[np.minimum(np.arange(width), len(rows) - 1)], len(rows)
        numbers = {name: self.grid.at(name, self.runs[rows]) for name in self.grid.numbers}
        own = self._setting_of_row[rows]
        members = numbers["seed"] if self.settings[0].member is None else self._members[own]
        if self._mixes_seeds:
            model = self.models.stacked(members, not in_turn, self._reads_given)
        else:
            model = self.models.alone(members[0], not in_turn)
        gamma = numbers.get("gamma", self._gammas[own])
        gamma = np.where(np.isnan(gamma), np.asarray(model.mdp.gamma), gamma).astype(model.mdp.dtype)
        model = self._padded(model, not in_turn).with_discount(gamma)
        for number in () if self.models.is_shared else np.unique(own[gamma == 1]):
            self.settings[number].method.check_model(model.mdp)
        run = map_stacked(lambda values: Stacked(values[..., own]), self._table_for(members, gamma.max(), not in_turn))

        def per_run(name: str, of_setting: PyTree) -> PyTree:
            values = numbers.get(name, map_stacked(lambda values: values, of_setting))
            return None if of_setting is None else np.full(width, values, gamma.dtype)

        problem = dataclasses.replace(
            run.problem,
            mdp=model.mdp,
            given=model.given.storage if self._reads_given else None,
            kernel=for_width(model.mdp, model.kernel, width) if self._tables is None and not is_fused else model.kernel,
            barrier=per_run("barrier", run.problem.barrier),
            entropy=per_run("entropy", run.problem.entropy),
        )
        run = dataclasses.replace(
            run, problem=problem, seed=numbers["seed"], step_size=per_run("step_size", run.step_size)
        )
        run.check_step_size(self.settings[own[0]].method, self.settings[own[0]].policy)
        return Batch(run if self.padding is None else self.padding.of_run(run), model.single_kernel, n_runs)


@share_epoch()
@without_collections()
def groups_of(grid: Grid, steps: int) -> list[Group]:
    sources = grid.arguments["mdp"].values
    models = functools.cache(
        lambda solver, criterion: models_of(
            list(sources), grid.numbers["seed"], solver, criterion, grid.size // len(sources)
        )
    )
    alike: dict[Hashable, list[Setting]] = {}
    for runs in grid.runs_of_each_setting():
        with naming(grid.setting_of(runs[0])):
            source, *options = (grid.at(name, runs[0]) for name in MODEL_ARGUMENTS)
            setting = Setting(grid, runs, steps, *models(*options)(source))
        alike.setdefault((setting.models, setting.policy.params_dims, signature(setting.run)), []).append(setting)
    groups = [Group(grid, settings) for settings in alike.values()]
    firsts, work = [group.settings[0] for group in groups], [len(group.runs) * steps for group in groups]
    for group, padding in zip(groups, paddings(firsts, work), strict=True):
        group.padding = padding
    shapes = (group.records_like | leaves_by_name({"params": group.state_like.params}) for group in groups)
    check_names(list(grid.labels), {name: like.ndim for each in shapes for name, like in each.items()})
    return groups
