"""The function around one run's statements, which loops over the runs of a batch."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np

from mdpgrad.compiler import passes
from mdpgrad.compiler.emitter import Emitter, Index, Register
from mdpgrad.compiler.graph import INDEX, Block, UnsupportedError, Value
from mdpgrad.compiler.lower import Geometry, Lowering
from mdpgrad.compiler.memory import Buffer
from mdpgrad.compiler.parse import parse_module
from mdpgrad.compiler.schedule import schedule_function

#: The parameters of a GPU kernel may take 4 KB.
_MAX_ARRAY_COUNT = 500


class Threads(NamedTuple):
    """Where a thread is in a launch. A block is the `Geometry.run_count` runs that execute together."""

    block_index: Register
    block_count: Register
    #: The index of the thread's run within its block, and that of the thread within the run's group.
    slot: Register
    group_rank: Register | None


def build_graph(module: Any, is_varying: Sequence[bool]) -> Block:
    """Return the graph of a StableHLO module, whose arguments differ between runs where `is_varying`."""
    function = parse_module(module)
    if len(function.arguments) != len(is_varying):
        raise UnsupportedError("constants that JAX passes as arguments")
    if (array_count := len(function.arguments) + len(function.results)) > _MAX_ARRAY_COUNT:
        raise UnsupportedError(f"{array_count} arguments and results, which is more than {_MAX_ARRAY_COUNT}")
    for argument, flag in zip(function.arguments, is_varying, strict=True):
        argument.is_varying = flag
    passes.eliminate_dead_code(function)
    return function


def _optimize_graph(function: Block, is_lockstep: bool, has_shared_arrays: bool) -> None:
    passes.mark_varying_values(function, has_shared_arrays)
    if is_lockstep:
        passes.mask_varying_loops(function)
    passes.hoist_uniform_operations(function)
    passes.sink_into_branches(function)


def format_parameters(function: Block) -> str:
    """Return the kernel's parameters: the arguments, the results, the workspace and the number of runs."""
    arguments = [f"ptr noalias readonly %argument{i}" for i in range(len(function.arguments))]
    results = [f"ptr noalias %result{i}" for i in range(len(function.results))]
    return ", ".join([*arguments, *results, "ptr %workspace", "i32 %run_count"])


def emit_kernel_body(emitter: Emitter, function: Block, geometry: Geometry, threads: Threads) -> int:
    """Emit the loop over the blocks of runs, and return the size of one block's arena in bytes.

    The runs are the last axis of the varying arguments and of all results. Their number is a multiple of a block's.
    The emitter's lines so far must define `%arena`. `function` is modified.
    """
    run_count = Register(emitter, "%run_count", INDEX)
    stride, lowering = run_count.cast("zext", np.int64), Lowering(emitter, geometry, threads.group_rank)
    _optimize_graph(function, lowering.is_lockstep, has_shared_arrays=threads.group_rank is not None)
    emitter.lines.extend(
        f"%arena{n} = getelementptr inbounds i{8 * n}, ptr %arena, {threads.slot}" for n in (1, 2, 4, 8)
    )
    first_run, run_step = threads.block_index * geometry.run_count, threads.block_count * geometry.run_count
    emitter.entry_lines, emitter.lines[:] = [*emitter.entry_lines, *emitter.lines], []

    def emit_block(start: Index) -> None:
        run = emitter.evaluate_index(start) + threads.slot

        def create_buffer(name: str, value: Value, is_varying: bool, shared_bytes: range = range(0)) -> Buffer:
            if not is_varying:
                return Buffer(emitter, name, value.dtype, False)
            pointer = emitter.emit_untyped(f"getelementptr inbounds i{8 * value.dtype.itemsize}, ptr {name}, {run}")
            return Buffer(emitter, pointer, value.dtype, True, stride, shared_bytes)

        arguments = [create_buffer(f"%argument{i}", x, x.is_varying) for i, x in enumerate(function.arguments)]
        if emitter.lane_count > 1:  # a run's elements are far apart, and would compete for the same cache sets
            arguments = list(map(lowering.copy_to_arena, function.arguments, arguments))
        results = [create_buffer(f"%result{i}", x, True, range(-i - 1, -i)) for i, x in enumerate(function.results)]
        lowering.lower_block(function, schedule_function(function, geometry.max_row_size), arguments, results)
        lowering.synchronize()

    emitter.emit_for(run_count, emit_block, start=first_run, step=run_step)
    return lowering.arena.peak_bytes


def create_target_machine(triple: str, processor: str, features: str = "", **options: Any) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple).create_target_machine(processor, features, **options)


@contextlib.contextmanager
def optimize_module(text: str, machine: llvm.TargetMachine) -> Iterator[llvm.ModuleRef]:
    """Yield the parsed module after a few passes. LLVM's default pipeline takes longer and gains nothing here."""
    text = f'target triple = "{machine.triple}"\ntarget datalayout = "{machine.target_data}"\n{text}'
    # A module must be freed before its context, and the garbage collector guarantees no order.
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.verify()
        manager = llvm.create_new_module_pass_manager()
        for name in ("sroa", "simplify_cfg", "instruction_combine", "loop_rotate", "sroa", "simplify_cfg"):
            getattr(manager, f"add_{name}_pass")()
        manager.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1)))
        yield module
