"""`jit` for mdpgrad's own functions, whose compiled programs outlive the process."""

import contextlib
import dataclasses
import functools
import inspect
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import FunctionType
from typing import Any

import jax
import numpy as np
from jax.extend import linear_util
from jax.extend.backend import register_backend_cache
from jax.extend.core import DebugInfo
from jax.tree_util import PyTreeDef

from mdpgrad.backend import machine, memory, own_code, store
from mdpgrad.backend.compiling import Tuning, compiler_options, is_debugged, is_outermost
from mdpgrad.backend.fingerprint import compute_lowering_fingerprint
from mdpgrad.backend.imports import without_collections
from mdpgrad.backend.shards import on_any_shards
from mdpgrad.backend.traces import apply_current_rules, jit_package_function
from mdpgrad.backend.types import PyTree

#: Their code is part of the name of every stored program.
_KNOWN_CODE = ("mdpgrad", "jax")
_PLAIN = {bool, int, float, str, type(None)}
_USUAL = Tuning()
#: Returns one object for each state of the settings and contexts that `jit` distinguishes, which key this cache.
get_context_token = functools.partial(
    linear_util.cache(lambda _: object()),
    linear_util.wrap_init(object, debug_info=DebugInfo("mdpgrad", "token", (), ())),
)


class _UnknownCode(Exception):
    pass


def _spelled_out(value: Any) -> Iterator[str]:
    """Text that tells a static value from all others in any process, if it holds none of the user's code."""
    kind = type(value)
    if kind in _PLAIN or isinstance(value, np.dtype) or (kind is tuple and _PLAIN.issuperset(map(type, value))):
        yield repr(value)
    elif isinstance(value, PyTreeDef):
        yield from _spelled_out((value.node_data(), value.children()))
    elif isinstance(value, type | FunctionType):
        is_known = value.__module__.partition(".")[0] in _KNOWN_CODE and "<" not in value.__qualname__
        if not is_known and value not in (tuple, list, dict, type(None)):
            raise _UnknownCode
        yield f"{value.__module__}.{value.__qualname__}"
    elif isinstance(value, tuple | list):
        yield from (*_spelled_out(kind), "(", *(text for item in value for text in _spelled_out(item)), ")")
    elif dataclasses.is_dataclass(value):
        yield from _spelled_out((kind, [getattr(value, field.name) for field in dataclasses.fields(value)]))
    else:
        raise _UnknownCode


def find_package_code_path(signature: Hashable, options: str) -> Path | None:
    """Return the disk cache's path for a signature that holds only known code, which needs no trace, or else None."""
    with contextlib.suppress(_UnknownCode):
        if store.folder() and own_code.is_as_in_its_files():
            return store.place_of(" ".join((*_spelled_out(signature), options)))
    return None


def _held_at(leaf: Any) -> jax.sharding.Sharding | None:
    """None if it goes wherever the program runs."""
    return getattr(leaf, "sharding", None) if getattr(leaf, "committed", True) else None


class Build:
    """A function on its way to a program for one kind of arguments: found on disk, or else traced and compiled.

    A program that holds only known code is looked for by its arguments' types, which takes no trace. One that holds
    the user's code, or a patched library, is looked for by what it has been lowered to.
    """

    def __init__(self, function: Callable[..., PyTree], signature: Hashable, tuning: Tuning, donated: tuple) -> None:
        self._function, self._signature, self._tuning, self._donated = function, signature, tuning, donated
        self._options: dict[str, Any] | None = None
        self._lowered: jax.stages.Lowered | None = None
        self._place: Path | None = None
        self._is_known, self._turn = False, threading.RLock()
        self.compiled: jax.stages.Compiled | None = None

    def prepare(self, leaves: list) -> PyTree:
        """The part that needs Python. It gives the shapes of the results."""
        with self._turn:
            if self.compiled is None and self._lowered is None:
                with without_collections():
                    self._find(leaves)
            return (self.compiled or self._lowered).out_info  # type: ignore[union-attr]

    def trace(self, leaves: list) -> jax.stages.Traced:
        return jax.jit(self._function, donate_argnums=self._donated).trace(*leaves)

    def _find(self, leaves: list) -> None:
        inputs = jax.tree.structure((tuple(leaves), {}))
        types = [(x.shape, str(x.dtype), x.weak_type, x.sharding) for x in map(jax.typeof, leaves)]
        options = repr((types, self._tuning, self._donated, machine.on_accelerator()))
        devices = {device for place in map(_held_at, leaves) if place for device in place.device_set}
        is_stored = store.folder() and all(map(machine.is_usual, [None, *devices]))
        self._place = find_package_code_path(self._signature, options) if is_stored else None
        self._is_known = self._place is not None
        self.compiled = store.load(self._place, inputs, None) if self._is_known else None
        if self.compiled is not None:
            return
        traced = self.trace(leaves)
        lowered, self._options = traced.lower(), compiler_options(self._tuning, traced.jaxpr.jaxpr)
        if not self._is_known and is_stored:
            fingerprint = compute_lowering_fingerprint(traced, lowered)
            if fingerprint.identifies_executable:
                self._place = store.place_of(f"{fingerprint.digest} {options}")
                self.compiled = store.load(self._place, inputs, lowered.out_tree)
        self._lowered = lowered if self.compiled is None else None

    def finish(self) -> jax.stages.Compiled:
        """The part that leaves Python free for other threads."""
        with self._turn:
            if self.compiled is None and self._lowered is not None:
                self.compiled, self._lowered = self._lowered.compile(self._options), None
                store.save(self._place, self.compiled, with_outputs=self._is_known)
            assert self.compiled is not None, "prepare comes first"
            return self.compiled

    @functools.cached_property
    def planned_bytes(self) -> int:
        return memory.planned_by(self.finish())


@functools.lru_cache(maxsize=4096)
def _build(program: "Program", tuning: Tuning, statics: tuple, structure: PyTreeDef, *_: Hashable) -> Build:
    """The other arguments are the rest of what `jit` tells programs apart by."""

    def of_leaves(*leaves: jax.Array) -> PyTree:
        return apply_current_rules(program.function)(*jax.tree.unflatten(structure, leaves), *statics)

    of_leaves.__name__ = program.function.__name__
    ends = np.cumsum([0, *(child.num_leaves for child in structure.children())]).tolist()
    donated = () if program.donated is None else tuple(range(ends[program.donated], ends[program.donated + 1]))
    return Build(of_leaves, (program.name, statics, structure), tuning, donated)


register_backend_cache(_build, "mdpgrad's programs")  # so that `jax.clear_caches` frees them


class Program[T]:
    """Under a transformation it is `jax.jit(function)`. Arguments are positional, and the last `n_static` static."""

    def __init__(
        self, function: Callable[..., T], n_static: int = 0, tuning: Tuning = _USUAL, donated: int | None = None
    ) -> None:
        self.function, self.tuning, self.donated = function, tuning, donated
        self.name = f"{function.__module__}.{function.__name__}"
        n_arguments = len(inspect.signature(function).parameters)
        self._n_dynamic = n_arguments - n_static
        self.jitted = jit_package_function(
            on_any_shards(function, self._n_dynamic), static_argnums=range(self._n_dynamic, n_arguments)
        )

    def build(self, *arguments: PyTree, tuning: Tuning | None = None) -> tuple[Build, list]:
        """With the leaves that its program takes."""
        leaves, structure = jax.tree.flatten(arguments[: self._n_dynamic])
        types: list = [
            (x.shape, x.dtype, getattr(x, "weak_type", False)) if hasattr(x, "shape") else type(x) for x in leaves
        ]
        if machine.allows_choice_of_device() or jax.NamedSharding in [type(getattr(x, "sharding", 0)) for x in leaves]:
            types += map(_held_at, leaves)
        statics = arguments[self._n_dynamic :]
        return _build(
            self, tuning or self.tuning, statics, structure, get_context_token(), jax.default_prng_impl.value, *types
        ), leaves

    def __call__(self, *arguments: PyTree, tuning: Tuning | None = None) -> T:
        if not is_outermost() or is_debugged():
            return self.jitted(*arguments)
        build, leaves = self.build(*arguments, tuning=tuning)
        if build.compiled is None:
            build.prepare(leaves)
        return (build.compiled or build.finish())(*leaves)


def program[T](
    n_static: int = 0, tuning: Tuning = _USUAL, donated: int | None = None
) -> Callable[[Callable[..., T]], Program[T]]:
    """`Program` as a decorator."""
    return functools.partial(Program, n_static=n_static, tuning=tuning, donated=donated)


def build_together(programs: Iterable[Program], *arguments: PyTree) -> None:
    """For calls that are about to follow: each program compiles while the next is traced."""
    builds = (each.build(*arguments) for each in programs)
    with ThreadPoolExecutor() as pool:
        for build, leaves in builds:
            if build.compiled is None:
                build.prepare(leaves)
                pool.submit(build.finish)  # the call itself will meet any error
