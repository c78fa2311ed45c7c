"""The NVIDIA GPU target.

A tiny run is one thread, with its arrays in registers. A larger run is a group of threads, which divide the rows of
each loop. A thread block then holds several runs, and neighbouring threads belong to different runs. They therefore
execute the same instructions, and their accesses to the block's arena coalesce. If the arena fits, it is in shared
memory.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from mdpgrad.compiler.emitter import Emitter
from mdpgrad.compiler.graph import INDEX, Block, KernelError
from mdpgrad.compiler.kernel import Threads, create_target_machine, emit_kernel_body, format_parameters, optimize_module
from mdpgrad.compiler.lower import Geometry
from mdpgrad.compiler.schedule import Statement, schedule_function

_WARP_SIZE = 32
#: With more threads in a block, each has fewer than 128 registers.
_MAX_BLOCK_THREADS = 512
#: The shared memory of a recent multiprocessor, and the threads that it holds with 80 registers each.
_MULTIPROCESSOR_SHARED_BYTES, _MAX_RESIDENT_THREADS = 228 * 1024, 768
_MAX_ROW_SIZE = 16
#: A run whose arrays take up to this many bytes is one thread, and all its loops are unrolled.
_MAX_THREAD_BYTES = 1000
_THREAD_GEOMETRY = Geometry(_WARP_SIZE, 1, max_row_size=128, max_unrolled_work=10_000)
#: Each block of a kernel with a global workspace takes several blocks of runs in turn.
_BLOCKS_PER_MULTIPROCESSOR = 4


class GpuModule(NamedTuple):
    """A kernel as LLVM IR, or as PTX after `GpuTarget.assemble`."""

    text: str
    geometry: Geometry
    arena_bytes: int
    is_arena_shared: bool


def generate_module(function: Block, geometry: Geometry, is_arena_shared: bool) -> GpuModule:
    """Return the LLVM IR of `function`, which is modified."""
    emitter, thread_count = Emitter(1), geometry.run_count * geometry.group_size
    thread, block, block_count = (
        emitter.call(f"llvm.nvvm.read.ptx.sreg.{x}.x", [], INDEX) for x in ("tid", "ctaid", "nctaid")
    )
    thread = thread.bitcast(np.uint32)
    slot, group_rank = ((x(geometry.run_count)).bitcast(INDEX) for x in (thread.__mod__, thread.__truediv__))
    if is_arena_shared:
        emitter.declarations["shared"] = "@shared = external addrspace(3) global [0 x i8], align 16"
        emitter.lines.append("%arena = addrspacecast ptr addrspace(3) @shared to ptr")
    else:
        emitter.lines.append(f"%arena = getelementptr [ARENA_BYTES x i8], ptr %workspace, {block}")
    threads = Threads(block, block_count, slot, group_rank if geometry.group_size > 1 else None)
    arena_bytes = emit_kernel_body(emitter, function, geometry, threads)
    header = f'define ptx_kernel void @kernel({format_parameters(function)}) "nvvm.maxntid"="{thread_count}"'
    if is_arena_shared:  # the assembler then limits the registers, so that they allow as many blocks as the memory
        resident_blocks = min(
            _MULTIPROCESSOR_SHARED_BYTES // (arena_bytes + 1024), _MAX_RESIDENT_THREADS // thread_count
        )
        header += f' "nvvm.minctasm"="{max(1, resident_blocks)}"'
    text = emitter.format_module(header).replace("ARENA_BYTES", str(arena_bytes))
    return GpuModule(text, geometry, arena_bytes, is_arena_shared)


def _walk_statements(statements: list[Statement]) -> Iterator[Statement]:
    for statement in statements:
        yield from (statement, *_walk_statements(statement.body))


def _find_dominant_extent(function: Block) -> int:
    """Return the number of iterations of the fused loops that do the most work."""
    work: Counter[int] = Counter()
    for statement in _walk_statements(schedule_function(function, _MAX_ROW_SIZE)):
        work[statement.extent] += statement.work * (statement.extent > 1)
    return max(2, work.most_common(1)[0][0])


def _check_status(result: tuple) -> Any:
    """Return the value of a driver call that succeeded."""
    status, *values = result
    if status:
        raise (MemoryError if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else KernelError)(
            f"the CUDA driver reported {status.name}"
        )
    return values[0] if values else None


class GpuTarget(NamedTuple):
    #: Such as 90 for an H100.
    compute_capability: int
    max_shared_bytes: int
    multiprocessor_count: int
    #: The index of the device in the CUDA driver.
    ordinal: int = 0

    @classmethod
    @functools.cache
    def from_device(cls, ordinal: int) -> "GpuTarget":
        try:
            from cuda.bindings import driver

            _check_status(driver.cuInit(0))
        except (ImportError, RuntimeError) as error:
            raise KernelError(f"cuda-bindings cannot reach the CUDA driver: {error!r:.200}") from None
        device = _check_status(driver.cuDeviceGet(ordinal))
        names = (
            "COMPUTE_CAPABILITY_MAJOR",
            "COMPUTE_CAPABILITY_MINOR",
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
            "MULTIPROCESSOR_COUNT",
        )
        attributes = (getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}") for name in names)
        major, minor, max_shared_bytes, multiprocessor_count = (
            _check_status(driver.cuDeviceGetAttribute(x, device)) for x in attributes
        )
        return cls(10 * major + minor, max_shared_bytes, multiprocessor_count, ordinal)

    @property
    def run_multiple(self) -> int:
        return _WARP_SIZE

    def transfer_array(self, array: Any) -> Any:
        device = next(x for x in jax.local_devices(backend="cuda") if x.local_hardware_id == self.ordinal)
        return jax.device_put(array, device)

    def generate(self, build_graph: Callable[[], Block]) -> GpuModule:
        """Return the IR with the most runs in a block for which two blocks fit in shared memory."""
        extent = _find_dominant_extent(build_graph())

        def generate_for_groups(run_count: int, is_arena_shared: bool) -> GpuModule:
            pass_count = -(-extent * run_count // _MAX_BLOCK_THREADS)
            geometry = Geometry(run_count, -(-extent // pass_count), _MAX_ROW_SIZE, 0)
            return generate_module(build_graph(), geometry, is_arena_shared)

        module = generate_for_groups(_WARP_SIZE, is_arena_shared=True)
        if (run_bytes := module.arena_bytes // _WARP_SIZE) <= _MAX_THREAD_BYTES:
            return generate_module(build_graph(), _THREAD_GEOMETRY, is_arena_shared=False)
        for run_count in (32, 16, 8, 4, 2):
            if 2 * run_count * run_bytes <= self.max_shared_bytes:
                module = module if run_count == _WARP_SIZE else generate_for_groups(run_count, is_arena_shared=True)
                if module.arena_bytes <= self.max_shared_bytes:
                    return module
        return generate_for_groups(_WARP_SIZE, is_arena_shared=False)

    def assemble(self, module: GpuModule) -> GpuModule:
        """Return `module` with PTX in place of its LLVM IR."""
        machine = create_target_machine("nvptx64-nvidia-cuda", f"sm_{self.compute_capability}", opt=2)
        with optimize_module(module.text, machine) as optimized:
            return module._replace(text=machine.emit_assembly(optimized))

    def load(self, module: GpuModule) -> "GpuKernel":
        return GpuKernel(module, self)


class GpuKernel:
    """A kernel on one device. JAX allocates its arrays, so they come from the same pool as all others."""

    def __init__(self, module: GpuModule, target: GpuTarget) -> None:
        from cuda.bindings import driver

        self._module, self._target, self._driver = module, target, driver
        self._shared_bytes = module.arena_bytes if module.is_arena_shared else 0
        self._context = _check_status(
            driver.cuDevicePrimaryCtxRetain(_check_status(driver.cuDeviceGet(target.ordinal)))
        )
        _check_status(driver.cuCtxSetCurrent(self._context))
        image = np.frombuffer(module.text.encode() + b"\0", np.uint8)
        loaded = _check_status(driver.cuModuleLoadData(image.ctypes.data))
        self._function = _check_status(driver.cuModuleGetFunction(loaded, b"kernel"))
        attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _check_status(driver.cuFuncSetAttribute(self._function, attribute, self._shared_bytes))

    def launch(self, arguments: Sequence[Any], result_types: Sequence[Any], run_count: int) -> list[jax.Array]:
        """Return the results on the device, after one launch has finished."""
        driver, module, geometry = self._driver, self._module, self._module.geometry
        inputs = self._target.transfer_array(list(arguments))
        block_count, workspace_bytes = run_count // geometry.run_count, 0
        if module.arena_bytes and not module.is_arena_shared:
            block_count = min(block_count, _BLOCKS_PER_MULTIPROCESSOR * self._target.multiprocessor_count)
            workspace_bytes = block_count * module.arena_bytes
        types = (
            *(((*x.shape, run_count), np.dtype(x.dtype)) for x in result_types),
            ((workspace_bytes,), np.dtype(np.uint8)),
        )
        with jax.default_device(inputs[0].device):
            arrays = jax.block_until_ready([*inputs, *(jax.lax.empty(shape, dtype) for shape, dtype in types)])
        parameters = np.array([*(x.unsafe_buffer_pointer() if x.size else 0 for x in arrays), run_count], np.uint64)
        addresses = parameters.ctypes.data + 8 * np.arange(len(parameters), dtype=np.uint64)
        dimensions = (block_count, 1, 1, geometry.run_count * geometry.group_size, 1, 1)
        _check_status(driver.cuCtxSetCurrent(self._context))
        _check_status(
            driver.cuLaunchKernel(self._function, *dimensions, self._shared_bytes, 0, addresses.ctypes.data, 0)
        )
        _check_status(driver.cuStreamSynchronize(0))
        return arrays[len(arguments) : -1]
