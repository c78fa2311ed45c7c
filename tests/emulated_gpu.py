"""A target that runs the GPU's LLVM IR on host threads, with a POSIX barrier in place of the thread block's."""

import ctypes
import dataclasses
import re
import threading

import llvmlite.binding as llvm
import numpy as np

from mdpgrad.compiler.cpu import CpuTarget
from mdpgrad.compiler.gpu import generate_module
from mdpgrad.compiler.lower import Geometry

REPLACEMENTS = {
    r"ptx_kernel void @kernel\(": "void @kernel(i32 %thread, i32 %block, ptr %memory, ptr %barrier, ptr %votes, ",
    r"call i32 @llvm.nvvm.read.ptx.sreg.tid.x\(\)": "add i32 %thread, 0",
    r"call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x\(\)": "add i32 %block, 0",
    r"call i32 @llvm.nvvm.read.ptx.sreg.nctaid.x\(\)": "add i32 2, 0",
    r"addrspacecast ptr addrspace\(3\) @shared to ptr": "getelementptr i8, ptr %memory, i32 0",
    r"call void @llvm.nvvm.barrier.cta.sync.aligned.all\(i32 0\)": "call i32 @pthread_barrier_wait(ptr %barrier)",
    r"@llvm.nvvm.barrier.cta.red.or.aligned.all\(i32 0,": "@vote(ptr %barrier, ptr %votes,",
}
#: The number of true votes only grows, so a thread compares it with its value before the vote.
VOTE = """
declare i32 @pthread_barrier_wait(ptr)
define i1 @vote(ptr %barrier, ptr %votes, i1 %flag) {
    %before = load atomic i32, ptr %votes seq_cst, align 4
    call i32 @pthread_barrier_wait(ptr %barrier)
    %one = zext i1 %flag to i32
    atomicrmw add ptr %votes, i32 %one seq_cst
    call i32 @pthread_barrier_wait(ptr %barrier)
    %after = load atomic i32, ptr %votes seq_cst, align 4
    %any = icmp ne i32 %before, %after
    ret i1 %any
}"""


@dataclasses.dataclass(frozen=True)
class EmulatedGpu:
    """It launches two thread blocks, one after the other."""

    geometry: Geometry
    is_arena_shared: bool

    @property
    def run_multiple(self):
        return self.geometry.run_count

    def transfer_array(self, array):
        return np.asarray(array)

    def generate(self, build_graph):
        return generate_module(build_graph(), self.geometry, self.is_arena_shared)

    def assemble(self, module):
        return module

    def load(self, module):
        return EmulatedKernel(module)


class EmulatedKernel:
    def __init__(self, module):
        self._module, text = module, module.text
        for pattern, replacement in REPLACEMENTS.items():
            text = re.sub(pattern, replacement, text)
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        host = CpuTarget.from_host()
        machine = llvm.Target.from_triple(host.triple).create_target_machine(host.processor, host.features, opt=0)
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(text + VOTE), machine)
        self._engine.finalize_object()

    def launch(self, arguments, result_types, run_count):
        results = [np.empty((*x.shape, run_count), x.dtype) for x in result_types]
        # All bits set is NaN, and an index that is out of bounds.
        shared, workspace = (np.full(2 * self._module.arena_bytes, 255, np.uint8) for _ in range(2))
        barrier, votes = np.zeros(16, np.int64), np.zeros(1, np.int32)
        arrays = [shared, barrier, votes, *(np.asarray(x, order="C") for x in arguments), *results, workspace]
        thread_count, pointers = (
            self._module.geometry.run_count * self._module.geometry.group_size,
            [x.ctypes.data for x in arrays],
        )
        ctypes.CDLL(None).pthread_barrier_init(ctypes.c_void_p(barrier.ctypes.data), None, thread_count)
        signature = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_int, *[ctypes.c_void_p] * len(arrays), ctypes.c_int)
        kernel = signature(self._engine.get_function_address("kernel"))
        for block in range(2):
            threads = [
                threading.Thread(target=kernel, args=(i, block, *pointers, run_count), daemon=True)
                for i in range(thread_count)
            ]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        return results


EMULATED_TARGETS = {
    "emulated thread": EmulatedGpu(Geometry(2, 1, 32, 2000), is_arena_shared=False),
    "emulated group": EmulatedGpu(Geometry(2, 3, 4, 0), is_arena_shared=True),
    "emulated workspace": EmulatedGpu(Geometry(1, 4, 16, 0), is_arena_shared=False),
}
