"""LLVM IR as text: registers with Python's operators, affine indices, and loops.

On a CPU a register may be a vector, with one lane for each run. A scalar is broadcast where it meets a vector.
"""

import contextlib
import dataclasses
import itertools
import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from mdpgrad.compiler.graph import BOOL, INDEX, UnsupportedError

type Operand = Register | float
#: LLVM takes tens of seconds for so many.
_MAX_INSTRUCTION_COUNT = 100_000
_FLOAT_TYPES = {4: "float", 8: "double"}
#: The instruction for floats, signed integers and unsigned integers.
_INSTRUCTIONS = {
    "+": ("fadd", "add", "add"),
    "-": ("fsub", "sub", "sub"),
    "*": ("fmul", "mul", "mul"),
    "/": ("fdiv", "sdiv", "udiv"),
    "%": ("frem", "srem", "urem"),
    ">>": ("", "ashr", "lshr"),
    **{symbol: (name,) * 3 for symbol, name in {"<<": "shl", "&": "and", "|": "or", "^": "xor"}.items()},
    **{
        name: (f"fcmp o{name.lower()}", f"icmp s{name.lower()}", f"icmp u{name.lower()}")
        for name in ("LT", "LE", "GT", "GE")
    },
    "EQ": ("fcmp oeq", "icmp eq", "icmp eq"),
    "NE": ("fcmp une", "icmp ne", "icmp ne"),
}


def get_scalar_type(dtype: np.dtype) -> str:
    return "i1" if dtype == BOOL else _FLOAT_TYPES[dtype.itemsize] if dtype.kind == "f" else f"i{8 * dtype.itemsize}"


def format_literal(number: Any, dtype: np.dtype) -> str:
    if dtype.kind == "f":
        return "0x" + struct.pack(">d", dtype.type(number)).hex()
    bit_count = 8 * dtype.itemsize
    return str((int(number) + 2 ** (bit_count - 1)) % 2**bit_count - 2 ** (bit_count - 1))


def _define_operator(symbol: str, is_reflected: bool = False) -> Callable[["Register", Operand], "Register"]:
    if is_reflected:
        return lambda self, other: self.emitter.apply(symbol, other, self)
    return lambda self, other: self.emitter.apply(symbol, self, other)


@dataclasses.dataclass(eq=False, slots=True)
class Register:
    """An SSA value or a literal. Its operators round each result, and never contract to a fused multiply-add."""

    emitter: "Emitter"
    name: str
    dtype: np.dtype
    is_vector: bool = False
    #: The index of the scope that defines it.
    depth: int = 0

    __add__, __radd__ = _define_operator("+"), _define_operator("+", True)
    __sub__, __rsub__ = _define_operator("-"), _define_operator("-", True)
    __mul__, __rmul__ = _define_operator("*"), _define_operator("*", True)
    __truediv__, __rtruediv__ = _define_operator("/"), _define_operator("/", True)
    __mod__, __lshift__, __rshift__ = _define_operator("%"), _define_operator("<<"), _define_operator(">>")
    __and__, __or__, __xor__ = _define_operator("&"), _define_operator("|"), _define_operator("^")
    __lt__, __le__ = _define_operator("LT"), _define_operator("LE")
    __gt__, __ge__ = _define_operator("GT"), _define_operator("GE")
    equals, differs = _define_operator("EQ"), _define_operator("NE")

    def __neg__(self) -> "Register":
        return self.emitter.emit(f"fneg {self}", self.dtype, self.is_vector) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> "Register":
        return self ^ -1

    def __abs__(self) -> "Register":
        return call_intrinsic("fabs", self) if self.dtype.kind == "f" else select(self < 0, -self, self)

    def __bool__(self) -> bool:
        raise TypeError("a register has no truth value while the kernel is emitted; use select")

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def type(self) -> str:
        return self.emitter.get_type(self.dtype, self.is_vector)

    def cast(self, instruction: str, dtype: DTypeLike) -> "Register":
        dtype = np.dtype(dtype)
        if get_scalar_type(dtype) == get_scalar_type(self.dtype):
            return dataclasses.replace(self, dtype=dtype)
        text = f"{instruction} {self} to {self.emitter.get_type(dtype, self.is_vector)}"
        return self.emitter.emit(text, dtype, self.is_vector)

    def bitcast(self, dtype: DTypeLike) -> "Register":
        return self.cast("bitcast", dtype)


def select(condition: Register, if_true: Operand, if_false: Operand) -> Register:
    """Return a conditional value. Two Python numbers give a float64."""
    emitter = condition.emitter
    x, y = (emitter.splat(z, condition.is_vector) for z in emitter.unify(if_true, if_false))
    return emitter.emit(f"select {condition}, {x}, {y}", x.dtype, x.is_vector)


def call_intrinsic(name: str, *operands: Operand) -> Register:
    """Return the result of an LLVM intrinsic whose operands and result have one type."""
    emitter = next(x.emitter for x in operands if isinstance(x, Register))
    registers = emitter.unify(*operands)
    return emitter.call(f"llvm.{name}", registers, registers[0].dtype, registers[0].is_vector)


def is_true_in_any_lane(x: Register) -> Register:
    return x.emitter.call("llvm.vector.reduce.or", [x], BOOL) if x.is_vector else x


class Index(NamedTuple):
    """constant + Σ coefficient · register"""

    constant: int = 0
    terms: tuple[tuple[Register, int], ...] = ()

    @classmethod
    def from_register(cls, register: Register) -> "Index":
        return cls(0, ((register, 1),)) if register.name.startswith(("%", "splat")) else cls(int(register.name))

    def add_scaled(self, other: "Index", scale: int = 1) -> "Index":
        return Index(self.constant + scale * other.constant, (*self.terms, *((x, scale * n) for x, n in other.terms)))

    @property
    def depth(self) -> int:
        return max([register.depth for register, _ in self.terms], default=0)


class _Scope(NamedTuple):
    lines: list[str]
    cache: dict[Hashable, Any]


class Emitter:
    """The body of one function. Each loop and branch is a scope, and an outer scope can be extended from inside."""

    def __init__(self, lane_count: int) -> None:
        self.lane_count, self.counter = lane_count, itertools.count()
        #: The lines of the module before the function by name, and those of the function's entry block.
        self.declarations: dict[str, str] = {}
        self.entry_lines: list[str] = []
        self.scopes = [_Scope([], {})]
        #: The bytes that were accessed since it was last cleared, each with whether they were written.
        self.accesses: set[tuple[range, bool]] = set()
        #: The outermost scope into which `memoize` moves a computation.
        self._min_depth = 0

    @property
    def lines(self) -> list[str]:
        return self.scopes[-1].lines

    def get_type(self, dtype: np.dtype, is_vector: bool = False) -> str:
        return f"<{self.lane_count} x {get_scalar_type(dtype)}>" if is_vector else get_scalar_type(dtype)

    def emit_untyped(self, instruction: str) -> str:
        if (number := next(self.counter)) > _MAX_INSTRUCTION_COUNT:
            raise UnsupportedError(f"a function of more than {_MAX_INSTRUCTION_COUNT:,} instructions")
        self.lines.append(f"{(name := f'%v{number}')} = {instruction}")
        return name

    def emit(self, instruction: str, dtype: np.dtype, is_vector: bool = False) -> Register:
        return Register(self, self.emit_untyped(instruction), dtype, is_vector, len(self.scopes) - 1)

    def create_constant(self, number: Any, dtype: DTypeLike) -> Register:
        dtype = np.dtype(dtype)
        return Register(self, str(int(number) & 1) if dtype == BOOL else format_literal(number, dtype), dtype)

    def splat(self, x: Register, is_vector: bool = True) -> Register:
        """Return `x` as a vector if `is_vector`."""
        if x.is_vector or not is_vector:
            return x
        if not x.name.startswith("%"):
            return Register(self, f"splat ({x})", x.dtype, True)

        def broadcast() -> Register:
            vector, mask = self.get_type(x.dtype, True), self.get_type(INDEX, True)
            first = self.emit_untyped(f"insertelement {vector} poison, {x}, i32 0")
            return self.emit(f"shufflevector {vector} {first}, {vector} poison, {mask} zeroinitializer", x.dtype, True)

        return self.memoize(x, x.depth, broadcast)

    def unify(self, *operands: Operand) -> list[Register]:
        """Return the operands as registers of one type."""
        registers = [x for x in operands if isinstance(x, Register)]
        dtype, is_vector = registers[0].dtype if registers else float, any(x.is_vector for x in registers)
        return [
            self.splat(x if isinstance(x, Register) else self.create_constant(x, dtype), is_vector) for x in operands
        ]

    def apply(self, symbol: str, left: Operand, right: Operand, flags: str = "") -> Register:
        x, y = self.unify(left, right)
        instruction = _INSTRUCTIONS[symbol]["fi".find(x.dtype.kind)]
        return self.emit(f"{instruction}{flags} {x}, {y.name}", BOOL if symbol.isalpha() else x.dtype, x.is_vector)

    def call(self, function: str, operands: Sequence[object], dtype: np.dtype, is_vector: bool = False) -> Register:
        """Call an intrinsic, which LLVM's parser declares for the types of its `operands`."""
        return self.emit(
            f"call {self.get_type(dtype, is_vector)} @{function}({', '.join(map(str, operands))})", dtype, is_vector
        )

    def declare_array(self, array: np.ndarray) -> str:
        """Return a pointer to a constant copy of `array`, with a byte for each Boolean."""
        name, content = f"@constant{next(self.counter)}", array.tobytes().hex("\\")
        self.declarations[name] = f'{name} = private constant [{array.nbytes} x i8] c"\\{content}", align 8'
        return name

    def evaluate_index(self, index: Index) -> Register:
        def sum_terms() -> Register:
            (first, *others) = [x if n == 1 else self.apply("*", x, n, " nsw") for x, n in index.terms]
            for term in others:
                first = self.apply("+", first, term, " nsw")
            return first

        if not index.terms:
            return self.create_constant(index.constant, INDEX)
        total = self.memoize(index.terms, index.depth, sum_terms)
        return self.apply("+", total, index.constant, " nsw") if index.constant else total

    def memoize[T](self, key: Hashable, depth: int, compute: Callable[[], T]) -> T:
        """Return `compute()`, which is emitted once for `key`, outside all loops that are deeper than `depth`."""
        depth = max(depth, self._min_depth)
        if key not in (cache := self.scopes[depth].cache):
            scopes, self.scopes = self.scopes, self.scopes[: depth + 1]
            cache[key] = compute()
            self.scopes = scopes
        return cache[key]

    @contextlib.contextmanager
    def enter_scope(self, is_opaque: bool = False) -> Iterator[None]:
        """No computation moves out of a scope that `is_opaque`, so memory may change before it."""
        min_depth, self._min_depth = self._min_depth, len(self.scopes) if is_opaque else self._min_depth
        self.scopes.append(_Scope([], {}))
        yield
        self._min_depth, lines = min_depth, self.scopes.pop().lines
        self.lines.extend(lines)

    @contextlib.contextmanager
    def branch_if(self, condition: Register) -> Iterator[None]:
        label = next(self.counter)
        with self.enter_scope():
            self.lines.extend([f"br {condition}, label %then{label}, label %join{label}", f"then{label}:"])
            yield
            self.lines.extend([f"br label %join{label}", f"join{label}:"])

    def emit_while(
        self,
        initial: Sequence[Register],
        condition: Callable[..., Register],
        body: Callable[..., Sequence[Register]],
    ) -> list[Register]:
        """Emit `while condition(*carried): carried = body(*carried)`, and return the last carried registers."""
        label = next(self.counter)
        with self.enter_scope():
            lines, depth = self.lines, len(self.scopes) - 1
            carried = [Register(self, f"%v{next(self.counter)}", x.dtype, x.is_vector, depth) for x in initial]
            lines += [f"br {condition(*carried)}, label %body{label}, label %exit{label}", f"body{label}:"]
            returned = [self.splat(x, old.is_vector) for x, old in zip(body(*carried), carried, strict=True)]
            lines += [
                f"br label %latch{label}",
                f"latch{label}:",
                f"br label %head{label}, !llvm.loop !0",
                f"exit{label}:",
            ]
            phis = [
                f"{x.name} = phi {x.type} [{first.name}, %enter{label}], [{last.name}, %latch{label}]"
                for x, first, last in zip(carried, initial, returned, strict=True)
            ]
            lines[:0] = [f"br label %enter{label}", f"enter{label}:", f"br label %head{label}", f"head{label}:", *phis]
        return [dataclasses.replace(x, depth=depth - 1) for x in carried]

    def emit_for(
        self,
        stop: Operand,
        body: Callable[..., Sequence[Register] | None],
        initial: Sequence[Register] = (),
        start: Register | None = None,
        step: Operand = 1,
    ) -> list[Register]:
        """Return the carried registers after `carried = body(Index, *carried)` for `range(start, stop, step)`."""

        def emit_iteration(counter: Register, *carried: Register) -> list[Register]:
            returned = body(Index.from_register(counter), *carried) or ()
            return [self.apply("+", counter, step, " nuw nsw"), *returned]

        first = self.create_constant(0, INDEX) if start is None else start
        return self.emit_while([first, *initial], lambda counter, *_: counter < stop, emit_iteration)[1:]

    def format_module(self, header: str, footer: str = "") -> str:
        """Return the module, whose function begins with `header`."""
        metadata = ["!0 = distinct !{!0, !1}", '!1 = !{!"llvm.loop.unroll.disable"}']
        body = [*self.entry_lines, *self.lines, "ret void", "}"]
        return "\n".join([*self.declarations.values(), header + " {", *body, footer, *metadata])
