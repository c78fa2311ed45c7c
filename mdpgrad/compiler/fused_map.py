"""`jax.vmap` as one kernel."""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import llvmlite
import numpy as np
from jax.extend.backend import register_backend_cache
from jax.extend.core import jaxpr_as_fun
from jax.tree_util import PyTreeDef

from mdpgrad.backend import machine, store
from mdpgrad.backend.imports import without_collections
from mdpgrad.backend.programs import find_package_code_path, get_context_token
from mdpgrad.backend.stacking import Stacked
from mdpgrad.backend.traces import apply_current_rules
from mdpgrad.backend.tracing import is_key
from mdpgrad.backend.types import PyTree
from mdpgrad.compiler.cpu import CpuTarget
from mdpgrad.compiler.gpu import GpuTarget
from mdpgrad.compiler.graph import KernelError, UnsupportedError
from mdpgrad.compiler.kernel import build_graph

type Target = CpuTarget | GpuTarget


def _is_key_type(kind: Any) -> bool:
    return jax.dtypes.issubdtype(kind.dtype, jax.dtypes.prng_key)


def _are_close(actual: Any, expected: Any) -> bool:
    """Return whether two arrays agree to half their digits, relative to 1 or to their largest finite element."""
    actual, expected = (np.asarray(jax.random.key_data(x) if is_key(x) else x) for x in (actual, expected))
    tolerance = np.finfo(expected.dtype).eps ** 0.5 if expected.dtype.kind == "f" else 0
    scale = abs(expected.astype(float)).max(initial=1, where=np.isfinite(expected))
    return np.allclose(actual, expected, 0, tolerance * scale, equal_nan=True)


class FusedKernel:
    """A function of one run, for one structure and type of arguments. It compiles when it is first called."""

    def __init__(
        self, function: Callable, structure: PyTreeDef, types: tuple, is_batched: tuple[bool, ...], target: Target
    ) -> None:
        self._function, self._structure, self._target = function, structure, target
        self._types, self._is_batched = types, is_batched
        self._lock = threading.RLock()
        self._traced: Any = None
        #: The shape and dtype of each result of one run, and their structure.
        self._results: tuple[list, PyTreeDef] | None = None
        self._module: Any = None
        #: The target's machine code, or the reason that there is none.
        self._binary: Any = None
        self._loaded: Any = None
        self._cache_path: Path | None = None
        self._has_known_path, self._is_verified = False, True

    def _call_on_leaves(self, *leaves: jax.Array) -> PyTree:
        return apply_current_rules(self._function)(*jax.tree.unflatten(self._structure, leaves))

    def _describe_options(self) -> str:
        return f"{self._types} {self._is_batched} {self._target} {llvmlite.__version__} {machine.on_accelerator()}"

    def trace(self) -> PyTree:
        """Return the types of one run's results. The disk cache may have them, if no user code is involved."""
        with self._lock, without_collections():
            if self._results is None:
                self._cache_path = find_package_code_path((self._function, self._structure), self._describe_options())
                self._has_known_path = self._cache_path is not None
                self._results, self._binary = store.read_entry(self._cache_path) or (None, None)
            if self._results is None:
                self._traced = jax.jit(self._call_on_leaves, keep_unused=True).trace(*self._types)
                types, structure = jax.tree.flatten(self._traced.out_info)
                self._results = [(x.shape, x.dtype) for x in types], structure
            return jax.tree.unflatten(self._results[1], [jax.ShapeDtypeStruct(*x) for x in self._results[0]])

    @contextlib.contextmanager
    def _record_errors(self) -> Iterator[None]:
        """Store an error as the binary. XLA can run the function even if the compiler has a fault."""
        try:
            yield
        except UnsupportedError as error:
            self._binary = type(error)(str(error))
        except Exception as error:
            self._binary = KernelError(f"the fused compiler failed with {error!r:.300}")

    def generate(self) -> None:
        """Do the part of the compilation that holds the GIL: find the kernel in the disk cache, or else emit its IR."""
        with self._lock:
            if self._binary is None and self._module is None:
                self.trace()
                with self._record_errors(), without_collections():
                    self._module = self._generate_module() if self._binary is None else None
                if type(self._binary) is UnsupportedError:
                    self._save()

    def _generate_module(self) -> Any:
        if self._traced.jaxpr.effects:
            raise UnsupportedError("a host callback")
        try:
            # For this platform, special functions lower to operations and not to library calls.
            lowered = self._traced.lower(lowering_platforms=("cuda",))
        except (NotImplementedError, ValueError):
            raise UnsupportedError("a host callback, or a primitive that only a CPU has") from None
        if not self._has_known_path:
            self._cache_path = store.place_of(f"{lowered.as_text()} {self._describe_options()}")
            if entry := store.read_entry(self._cache_path):
                self._binary = entry[1]
                return None
        return self._target.generate(functools.partial(build_graph, lowered.compiler_ir(), self._is_batched))

    def compile(self) -> None:
        """Make the kernel callable. LLVM releases the GIL meanwhile.

        Raises:
            UnsupportedError: if the compiler does not support the function, or a GPU does not load its kernel.
        """
        with self._lock:
            self.generate()
            if self._binary is None:
                with self._record_errors():
                    self._binary, self._module = self._target.assemble(self._module), None
                    self._is_verified = not isinstance(self._target, GpuTarget)
                    self._save()
            if isinstance(self._binary, UnsupportedError):
                raise type(self._binary)(str(self._binary))
            self._loaded = self._loaded or self._target.load(self._binary)

    def _save(self) -> None:
        # The class of a user's state may not be importable, and the trace gives the results' structure anyway.
        if self._is_verified:
            store.write_entry(self._cache_path, (self._results if self._has_known_path else None, self._binary))

    def verify(
        self, leaves: list, run_count: int, select: Callable[[PyTree], PyTree] = lambda results: results
    ) -> None:
        """Before a GPU kernel is first used, compare `select(results)` of its first and last run with XLA's on the CPU.

        Raises:
            KernelError: if they differ.
        """
        with self._lock:
            self.compile()
            if self._is_verified:
                return
            actual, cpu = jax.tree.leaves(select(self(leaves, run_count))), jax.local_devices(backend="cpu")[0]
            reference = jax.jit(
                jaxpr_as_fun(self._traced.jaxpr), compiler_options={"xla_backend_optimization_level": 0}
            )
            with jax.default_device(cpu):
                actual, leaves = jax.device_put((actual, leaves), cpu)
                for run in (0, run_count - 1):
                    arguments = (x[..., run] if flag else x for x, flag in zip(leaves, self._is_batched, strict=True))
                    expected = jax.tree.leaves(
                        select(jax.tree.unflatten(jax.tree.structure(self.trace()), reference(*arguments)))
                    )
                    if not all(_are_close(x[..., run], y) for x, y in zip(actual, expected, strict=True)):
                        self._binary = KernelError(f"the GPU kernel of {self._function.__name__} disagrees with XLA")
                        self.compile()
            self._is_verified = True
            self._save()

    def __call__(self, leaves: list, run_count: int) -> PyTree:
        """Return the results with a trailing run axis. `run_count` is a multiple of the target's `run_multiple`."""
        if run_count % self._target.run_multiple:
            raise ValueError(f"run_count={run_count} is not a multiple of {self._target.run_multiple}")
        self.compile()
        arguments = []
        for leaf, kind, is_batched in zip(leaves, self._types, self._is_batched, strict=True):
            if is_batched and leaf.shape[-1] != run_count:
                raise ValueError(f"a batched argument has the shape {leaf.shape}, expected {run_count} runs last")
            if is_key(leaf):
                leaf = jnp.swapaxes(jax.random.key_data(leaf), -1, -2) if is_batched else jax.random.key_data(leaf)
            arguments.append(leaf if _is_key_type(kind) or leaf.dtype == kind.dtype else np.asarray(leaf, kind.dtype))
        result_types, structure = jax.tree.flatten(self.trace())
        types = [jax.eval_shape(jax.random.key_data, x) if _is_key_type(x) else x for x in result_types]
        results = [
            jax.random.wrap_key_data(jnp.swapaxes(x, -1, -2), dtype=kind.dtype) if _is_key_type(kind) else x
            for x, kind in zip(self._loaded.launch(arguments, types, run_count), result_types, strict=True)
        ]
        return jax.tree.unflatten(structure, results)


@functools.lru_cache(maxsize=1024)
def _get_kernel(
    function: Callable, structure: PyTreeDef, signature: tuple, target: Target, *_: Hashable
) -> FusedKernel:
    """The other arguments are the rest of what `jit` distinguishes programs by."""
    types = tuple(
        jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype, True)) for shape, dtype, _ in signature
    )
    return FusedKernel(function, structure, types, tuple(is_batched for *_, is_batched in signature), target)


register_backend_cache(_get_kernel, "mdpgrad's fused kernels")


def find_kernel(function: Callable, arguments: tuple, target: Target) -> tuple[FusedKernel, list]:
    """Return the kernel that computes `function(*arguments)` for each run, and the leaves that it takes.

    A leaf of `arguments` that differs between runs is `Stacked`.
    """
    nodes, structure = jax.tree.flatten(arguments, is_leaf=lambda x: isinstance(x, Stacked))
    leaves = [x.array if isinstance(x, Stacked) else x if hasattr(x, "shape") else np.asarray(x) for x in nodes]
    signature = tuple(
        (x.shape[:-1] if (is_batched := isinstance(node, Stacked)) else x.shape, x.dtype, is_batched)
        for node, x in zip(nodes, leaves, strict=True)
    )
    return _get_kernel(function, structure, signature, target, get_context_token(), jax.default_prng_impl.value), leaves
