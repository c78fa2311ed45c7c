"""Assigning buffers to the stored values of one block, so that updates and loops work in place."""

from mdpgrad.compiler.graph import Block, Value
from mdpgrad.compiler.memory import Arena, Buffer
from mdpgrad.compiler.schedule import OVERWRITTEN, Statement


class BlockAllocator:
    """`arguments` and `results` are the block's buffers. In the body of a loop they are the same, and writable."""

    def __init__(
        self, arena: Arena, block: Block, statements: list[Statement], arguments: list[Buffer], results: list[Buffer]
    ) -> None:
        self._arena, self._results, is_loop_body = arena, results, arguments is results
        self._last_readers = {value: statement for statement in statements for value in statement.reads}
        #: The live value in each buffer that this block may write.
        self._live_values: dict[Buffer, Value] = {}
        if is_loop_body:
            self._live_values = {
                x: value for x, value in zip(arguments, block.arguments, strict=True) if value in self._last_readers
            }
        #: For each value that ends up as a result, the buffer in which it would need no copy.
        self._destinations: dict[Value, Buffer] = {}
        for value, buffer in zip(block.results, results, strict=True):
            # A kernel's results are in slow memory, which suits only an array that a loop fills piece by piece.
            if is_loop_body or _is_filled_by_loop(value):
                self._destinations.setdefault(value, buffer)
        for operation in reversed([x.operation for x in statements if x.operation is not None]):
            for operand, result in zip(operation.operands, operation.results, strict=False):
                if result in self._destinations:
                    self._destinations.setdefault(operand, self._destinations[result])

    def acquire(self, value: Value, statement: Statement, max_row_size: int) -> Buffer:
        """Return a buffer for a value that `statement` writes, which is its destination if that is free."""
        buffer = self._destinations.get(value)
        if (live_value := self._live_values.get(buffer)) is not None:  # type: ignore[arg-type]
            # A fused loop may overwrite a short row that only the same iteration reads.
            is_row_local = value in statement.outputs and statement.reads.get(live_value) == {statement.outputs[value]}
            is_free = is_row_local and self._last_readers[live_value] is statement
            buffer = buffer if is_free and value.size <= max_row_size * statement.extent else None
        if buffer is None or buffer.is_varying != value.is_varying:
            buffer = self._arena.allocate(value)
        self._live_values[buffer] = value
        return buffer

    def reuse_operand_buffer(self, operand: Value | None, result: Value, statement: Statement) -> Buffer | None:
        """Return the buffer of `operand` for `result`, if nothing else reads `operand` from now on."""
        buffer = next((x for x, value in self._live_values.items() if value is operand), None)
        if operand is None or buffer is None or buffer.is_varying != result.is_varying:
            return None
        if self._last_readers[operand] is not statement or statement.reads[operand] != {OVERWRITTEN}:
            return None
        self._live_values[buffer] = result
        return buffer

    def release_dead_values(self, statement: Statement) -> None:
        for buffer, value in list(self._live_values.items()):
            if self._last_readers.get(value, statement) is statement:
                del self._live_values[buffer]
                if buffer not in self._results:
                    self._arena.release(buffer)


def _is_filled_by_loop(value: Value) -> bool:
    """Return whether it is a loop's result that starts uninitialised, like the outputs of `scan`."""
    if (loop := value.owner) is None or loop.name != "loop" or value.size == 1:
        return False
    return loop.operands[loop.results.index(value)].is_empty
