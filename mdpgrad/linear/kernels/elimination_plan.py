"""Writing the rounds of an elimination onto tapes, which one compiled loop can run whatever the model."""

import numpy as np

from mdpgrad.backend import machine
from mdpgrad.backend.tracing import to_device
from mdpgrad.linear.kernels.elimination import Elimination, Tape
from mdpgrad.linear.kernels.rounds import Pattern

_WIDTHS = 2 ** np.arange(1, 15)
#: What one pass of a compiled loop costs beyond its work, in updates. The GPU's is an estimate.
_PASS_COST_CPU, _PASS_COST_GPU = 8, 256
#: Models of one size take one width, so that they share a program, unless it costs so many times what another does.
_USUAL_WIDTHS_EXCESS = 1.25
#: A tape has room for a power of two of instructions, or for a multiple of this many.
_LARGEST_ROUNDING = 2**16


def _in_blocks(rounds: list[np.ndarray], padding: list[int], n_states: int) -> np.ndarray:
    """Cut rounds of independent instructions into blocks of a width that costs little."""
    lengths = np.array([instructions.shape[1] for instructions in rounds])
    blocks = -(-lengths[None] // _WIDTHS[:, None])
    costs = blocks.sum(1) * (_WIDTHS + (_PASS_COST_GPU if machine.on_accelerator() else _PASS_COST_CPU))
    usual = np.searchsorted(_WIDTHS, min(1.25 * n_states**0.5, _WIDTHS[-1]))
    best = usual if costs[usual] <= _USUAL_WIDTHS_EXCESS * costs.min() else costs.argmin()
    width, starts = _WIDTHS[best], np.cumsum([0, *blocks[best]]) * _WIDTHS[best]
    tape = np.tile(np.array(padding, np.int32)[:, None], starts[-1])
    for start, instructions in zip(starts, rounds, strict=False):
        tape[:, start : start + instructions.shape[1]] = instructions
    return tape.reshape(len(padding), -1, width).swapaxes(0, 1)


def _tape(blocks: np.ndarray, least_room: int = 1) -> Tape:
    """With room to spare, so that plans have few shapes."""
    if machine.on_accelerator():
        return Tape(blocks, None)  # type: ignore[arg-type]
    width = blocks.shape[2]
    needed = max(len(blocks) * width, min(least_room, _LARGEST_ROUNDING), width)
    rounding = min(2 ** (needed - 1).bit_length(), _LARGEST_ROUNDING)
    spare = -(-needed // rounding) * rounding // width - len(blocks)
    return Tape(np.pad(blocks, ((0, spare), (0, 0), (0, 0))), np.int32(len(blocks)))  # type: ignore[arg-type]


def plan_elimination(rows: np.ndarray, columns: np.ndarray, n_states: int, budget: float) -> Elimination | None:
    """The plan for a matrix with these edges, or None if it needs more than `budget` updates."""
    pattern, updates, lower, upper, n_left = Pattern(rows, columns, n_states), [], [], [], n_states
    for each in pattern.rounds(budget):
        updates.append(each.updates)
        lower.append(each.lower)
        upper.append(each.upper)
        n_left -= len(each.pivots)
    if n_left:
        return None
    n_slots = n_states + sum(edges.shape[1] for edges in lower + upper)

    # Each slot off the diagonal is used by one substitution, and takes its number from that. `n_slots` is the spare.
    substitutions = _in_blocks(lower + upper[::-1], [n_states, n_states, n_slots], n_states)
    numbers, used = np.arange(n_slots + 1, dtype=np.int32), substitutions[:, 2].ravel()
    numbers[used], numbers[n_slots] = n_states + 1 + np.arange(len(used)), n_states
    substitution_tape = _tape(substitutions[:, :2])
    update_tape = _tape(numbers[_in_blocks(updates, [n_slots] * 4, n_states)], 4 * substitution_tape.room)
    return to_device(Elimination(numbers[pattern.edge_slots], update_tape, substitution_tape))  # type: ignore[arg-type]
