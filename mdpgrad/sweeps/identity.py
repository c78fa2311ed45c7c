"""What distinguishes one sweep from another, in a checkpoint and among processes."""

import functools
import re
from typing import NamedTuple

import jax
import numpy as np

from mdpgrad.backend.fingerprint import Feature
from mdpgrad.backend.hashing import compute_digest
from mdpgrad.backend.traces import has_feature, traces_in
from mdpgrad.backend.types import PyTree
from mdpgrad.driver.recording import Even, Recording
from mdpgrad.policies import Direct, Softmax
from mdpgrad.sweeps.family import Family
from mdpgrad.sweeps.grid import Grid
from mdpgrad.sweeps.groups import Group
from mdpgrad.sweeps.schema import describe_value

_MAX_TEXT_LENGTH = 2000


def parse_seed_count(text: str) -> int | None:
    """Return the length of `seed` from its text in a manifest, or None if it is not a sequence."""
    if long_array := re.match(r"int64\[(\d+)\] ", text):
        return int(long_array[1])
    return text.count(",") + 1 if re.fullmatch(r"\[[-\d, ]+\]", text) else None


class SweepFingerprint(NamedTuple):
    #: The text of each argument, in which a function shows only its name.
    settings: dict[str, str]
    #: For each argument that holds the user's code, a digest of its traces.
    code: dict[str, str]
    #: The arguments whose traces omit code that can change a result, such as that of a host callback.
    opaque_arguments: list[str]


class Identity:
    def __init__(self, grid: Grid, groups: list[Group], recording: Recording) -> None:
        self.grid = grid
        self._in_order = sorted((each for group in groups for each in group.settings), key=lambda each: each.runs[0])
        #: The text of each argument except the models.
        self.settings = {name: self._describe_argument(name) for name in grid.arguments if name != "mdp"}
        self.settings["steps"] = str(recording.steps)
        self.settings["record_every"] = repr(recording.every if isinstance(recording, Even) else "log")
        names = {dim: grid.labels[dim] for dim in grid.arguments["mdp"].dims}
        self.settings["model_names"] = describe_value(names["model"] if list(names) == ["model"] else names or None)
        self.compute_fingerprint = functools.cache(self._compute_fingerprint)

    @property
    def uses_optax(self) -> bool:
        return any(getattr(setting.method, "optimizer", None) is not None for setting in self._in_order)

    def _describe_argument(self, name: str) -> str:
        dims, values = self.grid.arguments[name]
        if isinstance(values, np.ndarray) and (
            not dims or (dims == (name,) and np.array_equal(values, self.grid.labels[name]))
        ):
            return describe_value(values if dims else values.squeeze())
        if name == "method" and dims == ("algorithm",):
            return describe_value(dict(zip(self.grid.labels["algorithm"], values, strict=True)))
        text = describe_value({dim: self.grid.labels[dim] for dim in dims} | {"values": values} if dims else values[0])
        is_short = len(text) < _MAX_TEXT_LENGTH or not dims
        return text if is_short else f"{text[:_MAX_TEXT_LENGTH]}... {compute_digest([text])}"

    @functools.cached_property
    def _traces(self) -> dict[str, list]:
        """The user's traces in each argument except the models."""
        traces: dict[str, list[PyTree]] = {}
        for run in (setting.on_its_own() for setting in self._in_order):
            parts = {"method": run.step_rule, "policy": run.problem.policy, "init": run.start, "record": run.record}
            for name, part in (parts | {"stop": run.stop, "utility": run.problem.utility} | run.schedules).items():
                traces.setdefault(name, []).extend(traces_in(part))
        return traces

    def _compute_fingerprint(self, seed_count: int | None = None) -> SweepFingerprint:
        """Return the fingerprint of the sweep, or of the same sweep with only its first `seed_count` seeds."""
        seeds = self.grid.numbers["seed"][:seed_count]
        digests = {name: [x.compute_digest() for x in traces] for name, traces in self._traces.items()}
        opaque_arguments = {name for name, traces in self._traces.items() if has_feature(traces, Feature.OPAQUE)}
        models, dtypes, terminal_states = [], [], []
        for source in self.grid.arguments["mdp"].values:
            for mdp in Family(source, seeds) if callable(source) else [source]:
                models.append(describe_value(mdp))
                terminal_states.append(describe_value(mdp.terminal))
                digests.setdefault("model", []).extend(x.compute_digest() for x in traces_in(mdp))
                opaque_arguments |= {"model"} if has_feature(mdp, Feature.OPAQUE) else set()
            dtypes.append(mdp.dtype.name)
        settings = self.settings | ({} if seed_count is None else {"seed": describe_value(seeds)})
        settings |= {"model": compute_digest(models), "terminal": compute_digest(terminal_states)}
        settings |= {"dtype": ", ".join(dtypes)}
        code = {name: compute_digest(texts) for name, texts in digests.items() if texts}
        # A method's default policy class is in no argument's text.
        defaults = [x.policy for x in self._in_order if self.grid.at("policy", x.runs[0]) is None]
        if any(policy not in (Softmax, Direct) for policy in map(type, defaults)):
            code["the default policy"] = compute_digest(map(describe_value, defaults))
        seed_offset = jax.config.values["jax_random_seed_offset"]
        generator = (jax.default_prng_impl.value, jax.threefry_partitionable.value, seed_offset)
        if generator != ("threefry2x32", True, 0):
            code["JAX's generator"] = repr(generator)
        return SweepFingerprint(settings, code, sorted(opaque_arguments))
