"""Buffers, and the arena from which a kernel's intermediate arrays are allocated."""

import dataclasses

import numpy as np

from mdpgrad.compiler.emitter import Emitter, Index, Register, get_scalar_type
from mdpgrad.compiler.graph import BOOL, Value

_BYTE, _OFFSET = np.dtype(np.int8), np.dtype(np.int64)
_ALIGNMENT = 64


@dataclasses.dataclass(eq=False)
class Buffer:
    """The memory of one array. If it is varying, the runs are its last axis, and `pointer` is at the current run."""

    emitter: Emitter
    pointer: str
    dtype: np.dtype
    is_varying: bool
    #: The distance between consecutive elements of one run, in elements.
    stride: int | Register = 1
    #: The bytes that other threads of the run can write. They are negative for a result, which is outside the arena.
    shared_bytes: range = range(0)

    @property
    def _stored_dtype(self) -> np.dtype:
        return _BYTE if self.dtype == BOOL else self.dtype

    @property
    def _is_vector(self) -> bool:
        return self.is_varying and self.emitter.lane_count > 1

    def _compute_address(self, index: Index) -> tuple[str, bool]:
        """Return a typed pointer to the element, and whether it is a vector with one pointer for each lane."""
        emitter, element_type = self.emitter, get_scalar_type(self._stored_dtype)

        def advance_pointer(pointer: str, offset: Register) -> str:
            kind = f"<{emitter.lane_count} x ptr>" if offset.is_vector or pointer.startswith("<") else "ptr"
            return f"{kind} {emitter.emit_untyped(f'getelementptr {element_type}, {pointer}, {offset}')}"

        def scale_index(index: Index) -> Register:
            if isinstance(self.stride, int):
                return emitter.evaluate_index(Index().add_scaled(index, self.stride))
            return emitter.evaluate_index(index).cast("sext", _OFFSET) * self.stride

        def compute_base() -> str:
            offset = scale_index(index._replace(constant=0))
            if offset.is_vector and self.is_varying:
                lanes = ", ".join(f"{get_scalar_type(offset.dtype)} {lane}" for lane in range(emitter.lane_count))
                offset += Register(emitter, f"<{lanes}>", offset.dtype, True)
            return advance_pointer(f"ptr {self.pointer}", offset)

        base = emitter.memoize((self, index.terms), index.depth, compute_base) if index.terms else f"ptr {self.pointer}"
        return advance_pointer(base, scale_index(Index(index.constant))) if index.constant else base, base.startswith(
            "<"
        )

    def load(self, index: Index) -> Register:
        (address, is_gather), emitter, dtype = self._compute_address(index), self.emitter, self._stored_dtype
        emitter.accesses.add((self.shared_bytes, False))
        if is_gather:
            mask, fill = f"{emitter.get_type(BOOL, True)} splat (i1 1)", f"{emitter.get_type(dtype, True)} poison"
            x = emitter.call("llvm.masked.gather", [address, mask, fill], dtype, True)
        else:
            text = f"load {emitter.get_type(dtype, self._is_vector)}, {address}, align {dtype.itemsize}"
            x = emitter.emit(text, dtype, self._is_vector)
        return x.differs(0) if self.dtype == BOOL else x

    def store(self, index: Index, x: Register) -> None:
        (address, is_scatter), emitter = self._compute_address(index), self.emitter
        emitter.accesses.add((self.shared_bytes, True))
        x = emitter.splat(x.cast("zext", _BYTE) if self.dtype == BOOL else x, self._is_vector)
        if is_scatter:
            emitter.lines.append(
                f"call void @llvm.masked.scatter({x}, {address}, {emitter.get_type(BOOL, True)} splat (i1 1))"
            )
        else:
            emitter.lines.append(f"store {x}, {address}, align {x.dtype.itemsize}")


def create_constant_buffer(emitter: Emitter, array: np.ndarray) -> Buffer:
    return Buffer(emitter, emitter.declare_array(array), array.dtype, False)


class Arena:
    """The memory of the runs that execute together, which starts at the pointer `%arena`.

    `%arena<n>` points at the current run's first element of n bytes.

    An array of up to `max_private_size` elements is on each thread's stack instead, which LLVM turns into registers.
    """

    def __init__(self, emitter: Emitter, run_count: int, max_private_size: int, is_lockstep: bool) -> None:
        self._is_lockstep = is_lockstep
        self._emitter, self._run_count, self._max_private_size = emitter, run_count, max_private_size
        self._allocated: set[range] = set()
        self.peak_bytes = 0

    def allocate(self, value: Value) -> Buffer:
        emitter, element_bytes = self._emitter, value.dtype.itemsize
        pointer = f"%buffer{next(emitter.counter)}"
        if value.size <= self._max_private_size:
            stride = emitter.lane_count if value.is_varying else 1
            emitter.entry_lines.append(f"{pointer} = alloca [{value.size * stride * element_bytes} x i8], align 32")
            return Buffer(emitter, pointer, value.dtype, value.is_varying, stride)
        stride, start = self._run_count if value.is_varying else 1, 0
        base = f"%arena{element_bytes}" if value.is_varying else "%arena"
        if not self._is_lockstep and self._run_count > 1:
            # Memory is reused without barriers, so each run has its own 8 bytes of every element, whatever its dtype.
            stride, base = self._run_count * 8 // element_bytes, "%arena8"
        byte_count = -(-value.size * stride * element_bytes // _ALIGNMENT) * _ALIGNMENT
        for other in sorted(self._allocated, key=lambda x: x.start):
            start = start if start + byte_count <= other.start else other.stop
        self._allocated.add(allocation := range(start, start + byte_count))
        self.peak_bytes = max(self.peak_bytes, allocation.stop)
        emitter.entry_lines.append(f"{pointer} = getelementptr inbounds i8, ptr {base}, i64 {start}")
        return Buffer(emitter, pointer, value.dtype, value.is_varying, stride, allocation)

    def release(self, buffer: Buffer) -> None:
        self._allocated.discard(buffer.shared_bytes)
