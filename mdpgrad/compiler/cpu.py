"""The CPU target, on which each lane of a SIMD vector is a run."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np

from mdpgrad.compiler.emitter import Emitter
from mdpgrad.compiler.graph import INDEX, Block, UnsupportedError
from mdpgrad.compiler.kernel import Threads, create_target_machine, emit_kernel_body, format_parameters, optimize_module
from mdpgrad.compiler.lower import Geometry

_ARENA_ALIGNMENT = 64
#: More unrolling takes longer to compile, and runs no faster.
_MAX_ROW_SIZE, _MAX_UNROLLED_WORK = 16, 200
#: For each architecture, the IR that saves the floating-point control register and then flushes subnormal numbers to
#: zero, as XLA does, and the IR that restores the register.
_FLUSH_TO_ZERO = {
    "x86_64": (
        """%saved = alloca i32\n%flushing = alloca i32\ncall void @llvm.x86.sse.stmxcsr(ptr %saved)
        %old = load i32, ptr %saved\n%new = or i32 %old, u0x8040\nstore i32 %new, ptr %flushing
        call void @llvm.x86.sse.ldmxcsr(ptr %flushing)""",
        "call void @llvm.x86.sse.ldmxcsr(ptr %saved)",
    ),
    "aarch64": (
        """%old = call i64 @llvm.aarch64.get.fpcr()\n%new = or i64 %old, u0x1000000
        call void @llvm.aarch64.set.fpcr(i64 %new)""",
        "call void @llvm.aarch64.set.fpcr(i64 %old)",
    ),
}


class CpuModule(NamedTuple):
    #: LLVM IR, or object code after `CpuTarget.assemble`.
    code: bytes
    arena_bytes: int


class CpuTarget(NamedTuple):
    triple: str
    processor: str
    features: str
    #: The lanes of a vector. With 1, the runs go one after another.
    run_multiple: int

    @classmethod
    @functools.cache
    def from_host(cls, is_sequential: bool = False) -> "CpuTarget":
        # A vector fills two registers of AVX2 or NEON, so two operations are always independent.
        triple = llvm.get_process_triple()
        lane_count = 1 if is_sequential else 8 if triple.startswith("x86_64") else 4
        return cls(triple, llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), lane_count)

    def transfer_array(self, array: Any) -> Any:
        return np.asarray(array)

    def _create_machine(self) -> llvm.TargetMachine:
        return create_target_machine(self.triple, self.processor, self.features, opt=1, jit=True)

    def generate(self, build_graph: Callable[[], Block]) -> CpuModule:
        architecture = self.triple.partition("-")[0].replace("arm64", "aarch64")
        if architecture not in _FLUSH_TO_ZERO:
            raise UnsupportedError(f"the architecture {architecture}")
        geometry, emitter = (
            Geometry(self.run_multiple, 1, _MAX_ROW_SIZE, _MAX_UNROLLED_WORK),
            Emitter(self.run_multiple),
        )
        function = build_graph()
        emitter.lines.append("%arena = getelementptr i8, ptr %workspace, i32 0")
        zero, one = (emitter.create_constant(x, INDEX) for x in (0, 1))
        arena_bytes = emit_kernel_body(emitter, function, geometry, Threads(zero, one, zero, None))
        parameters, (flush, restore) = format_parameters(function), _FLUSH_TO_ZERO[architecture]
        # LLVM may move arithmetic across a change of the control register, but not out of a call.
        entry = f"define void @kernel({parameters}) {{\n{flush}\ncall void @run({parameters})\n{restore}\nret void\n}}"
        header = (
            f'define internal void @run({parameters}) noinline "prefer-vector-width"="512" "probe-stack"="inline-asm"'
        )
        return CpuModule(emitter.format_module(header, entry).encode(), arena_bytes)

    def assemble(self, module: CpuModule) -> CpuModule:
        machine = self._create_machine()
        with optimize_module(module.code.decode(), machine) as optimized:
            return module._replace(code=machine.emit_object(optimized))

    def load(self, binary: CpuModule) -> "CpuKernel":
        return CpuKernel(binary, self._create_machine())


class CpuKernel:
    def __init__(self, binary: CpuModule, machine: llvm.TargetMachine) -> None:
        self.arena_bytes = binary.arena_bytes
        # The empty module is in the global context, since the garbage collector could free another before the engine.
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(binary.code))
        self._engine.finalize_object()
        self._address = self._engine.get_function_address("kernel")

    def launch(self, arguments: Sequence[Any], result_types: Sequence[Any], run_count: int) -> list[np.ndarray]:
        """Return the results, which the calling thread computes without holding the GIL."""
        inputs = [np.asarray(x, order="C") for x in arguments]
        results = [np.empty((*x.shape, run_count), x.dtype) for x in result_types]
        workspace = np.empty(self.arena_bytes + _ARENA_ALIGNMENT, np.uint8)
        pointers = [x.ctypes.data for x in (*inputs, *results, workspace)]
        pointers[-1] += -pointers[-1] % _ARENA_ALIGNMENT
        ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(pointers), ctypes.c_int32)(self._address)(*pointers, run_count)
        return results
