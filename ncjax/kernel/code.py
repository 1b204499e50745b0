"""The text of one LLVM function: numbers, indices, loops and branches, with their estimated cost."""

import functools
import re
import struct
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

BOOL, INT32, INT64 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.int64)
_HOT = 50_000
"""Code is hot if it handles so many numbers in all the calls of a kernel."""
_UNROLLED = 128
"""A hot loop is unrolled if that makes no more instructions than this."""
LONG_CHAIN, _CHAINS = 16, 4
"""So many operations, each waiting for the last, are overlapped with those of so many other numbers."""
_NAME = re.compile(r"(?<![\w.])(?:%v|%?b)(\d+)[\w.]*")
"""The name of a value or a label, which holds the number of the line that made it."""


class Machine(NamedTuple):
    width: int
    """The 32-bit numbers in a vector register."""
    registers: int
    load_cost: float = 1.0
    """The time that a load takes, in multiplications."""
    has_slow_masked_stores: bool = False
    """Before AVX-512, AMD's processors take several times as long for one as for a blend and a store."""


@functools.cache
def type_of(dtype: np.dtype, count: int = 1) -> str:
    bits = 1 if dtype == BOOL else 8 * dtype.itemsize
    scalar = {32: "float", 64: "double"}[bits] if dtype.kind == "f" else f"i{bits}"
    return scalar if count == 1 else f"<{count} x {scalar}>"


class Number(NamedTuple):
    """A scalar, or a vector of `count`: of members, or of neighbours along an axis."""

    text: str
    dtype: np.dtype
    count: int = 1  # type: ignore[assignment]
    constant: float | None = None

    @property
    def type(self) -> str:
        return type_of(self.dtype, self.count)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


def constant(value: npt.ArrayLike, dtype: np.dtype) -> Number:
    item = np.asarray(value).astype(dtype).item()
    # LLVM takes every float as the bits of a double.
    text = f"0x{struct.pack('>d', item).hex()}" if dtype.kind == "f" else str(int(item))
    return Number(text, dtype, 1, item)


def constant_vector(values: Sequence[int]) -> Number:
    return Number(f"<{', '.join(f'i32 {k}' for k in values)}>", INT32, len(values))


@dataclass(frozen=True)
class Affine:
    """An index that is not known yet: `offset` plus numbers times their factors. Sums emit no code."""

    offset: int = 0
    terms: tuple[tuple[Number, int], ...] = ()

    def __add__(self, other: int | Affine) -> Affine:
        if isinstance(other, Affine):
            return Affine(self.offset + other.offset, self.terms + other.terms)
        return Affine(self.offset + other, self.terms)

    def __mul__(self, factor: int) -> Affine:
        return Affine(self.offset * factor, tuple((number, k * factor) for number, k in self.terms if factor))

    __radd__ = __add__


type Index = int | Affine
type Position = Sequence[Index]


def index_of(number: Number) -> Affine:
    return Affine(0, ((number, 1),))


@functools.cache
def ramp(count: int) -> Affine:
    """Return the vector of the indices 0 to `count` − 1."""
    return index_of(constant_vector(range(count))) if count > 1 else Affine()


class Code:
    """The lines of a function so far. `cycles` estimates its time, by which layouts are compared."""

    index_type: np.dtype = INT64
    """The type of loop counters and other scalar indices."""
    intrinsics: Mapping[tuple[str, np.dtype], str] = {}
    """The functions that this target calls in place of LLVM's instruction, by operation and type."""

    def __init__(self, machine: Machine) -> None:
        self.machine, self.cycles, self.stall_cycles, self.frequency = machine, 0.0, 0.0, 1.0
        self._length = 0
        """The instructions so far, with unrolled loops counted in full."""
        self.lines, self.declarations, self.label = ["start:"], dict[str, None](), "start"
        self.open_loops: list[list[int]] = []
        """The first and, once it is closed, the last line of each loop around this point."""
        self.available: dict[Hashable, Number] = {}
        """What this basic block has computed since it last wrote to memory."""
        self.selects: dict[Number, tuple[Number, Number, Number]] = {}
        """The operands from which each select's result was made."""

    def registers(self, dtype: np.dtype, count: int) -> int:
        return -(-count * max(dtype.itemsize, 4) // (4 * max(self.machine.width, 2)))

    def is_hot(self, numbers: int) -> bool:
        """Tell whether work on so many numbers here is worth long code, which takes time to compile."""
        return self.frequency * numbers >= _HOT

    def line(self, text: str, cycles: float = 0) -> None:
        self.lines.append(text)
        self.cycles += self.frequency * cycles
        self._length += cycles > 0

    def declare(self, signature: str) -> None:
        self.declarations[f"declare {signature}"] = None

    def stall(self, cycles: float) -> None:
        """Count cycles in which the processor waits for a result, however wide its vectors are."""
        self.cycles += self.frequency * cycles
        self.stall_cycles += self.frequency * cycles

    def emit(self, text: str, dtype: np.dtype, count: int = 1, cycles: float = 0.35) -> Number:
        key = text, dtype  # LLVM's integers have no sign, so equal text may stand for two types.
        if key not in self.available:
            self.available[key] = result = Number(f"%v{len(self.lines)}", dtype, count)
            self.line(f"{result.text} = {text}", cycles * self.registers(dtype, count))
        return self.available[key]

    def call(
        self, name: str, dtype: np.dtype, count: int, *arguments: object, cycles: float = 0.35
    ) -> Number:
        """Call a function. An intrinsic needs no declaration, since LLVM infers it from the arguments."""
        text = f"call {type_of(dtype, count)} @{name}({', '.join(map(str, arguments))})"
        return self.emit(text, dtype, count, cycles)

    def splat(self, x: Number, count: int) -> Number:
        if x.count == count:
            return x
        assert x.count == 1, "Vectors of members and vectors of neighbours never meet."
        if x.constant is not None:
            return Number(f"splat ({x})", x.dtype, count, x.constant)
        first = self.emit(f"insertelement {type_of(x.dtype, count)} poison, {x}, i32 0", x.dtype, count, 0)
        text = f"shufflevector {first}, {first.type} poison, <{count} x i32> zeroinitializer"
        return self.emit(text, x.dtype, count, 0)

    def shuffle(self, x: Number, y: Number, picks: Sequence[int]) -> Number:
        """Pick elements from the concatenation of two vectors."""
        if len(picks) == 1:
            side, position = divmod(picks[0], x.count)
            return self.emit(f"extractelement {y if side else x}, i32 {position}", x.dtype)
        return self.emit(f"shufflevector {x}, {y}, {constant_vector(picks)}", x.dtype, len(picks))

    def vector(self, scalars: Sequence[Number]) -> Number:
        if len(scalars) == 1:
            return scalars[0]
        result = Number("poison", scalars[0].dtype, len(scalars))
        for k, x in enumerate(scalars):
            result = self.emit(f"insertelement {result}, {x}, i32 {k}", x.dtype, len(scalars))
        return result

    def scalars(self, x: Number) -> list[Number]:
        return [self.shuffle(x, x, [k]) for k in range(x.count)] if x.count > 1 else [x]

    def emit_index(self, index: Index) -> Number:
        """Compute an index. A scalar has the `index_type`, and the elements of a vector have 32 bits."""
        index = Affine() + index
        total = constant(index.offset, self.index_type)
        for number, factor in sorted(index.terms, key=lambda term: term[0].count):
            if number.count > total.count:
                total = self.splat(self.emit(f"trunc {total} to i32", INT32, 1, 0), number.count)
            cycles = 0.3 if number.count > 1 else 0  # Scalar indices fold into addresses.
            if factor != 1:
                times = self.splat(constant(factor, number.dtype), number.count)
                number = self.emit(f"mul nsw {number}, {times.text}", number.dtype, number.count, cycles)
            if total.constant != 0:
                number = self.emit(f"add nsw {total}, {number.text}", number.dtype, number.count, cycles)
            total = number
        return total

    def interleave_count(self, cost: int, iterations: int, count: int) -> int:
        """Choose how many iterations to interleave, if each is a chain of this cost on vectors of `count`.

        A processor looks too few instructions ahead to overlap long chains by itself.
        """
        if cost < LONG_CHAIN or not self.is_hot(iterations):
            return 1
        most = min(iterations, _CHAINS // self.registers(INT32, count))
        # A remainder is more code, which only a long loop repays.
        even = [k for k in range(2, most + 1) if iterations % k == 0 or iterations > 4 * k]
        return max(even, default=1)

    @contextmanager
    def interleaved(self) -> Iterator[None]:
        """Reorder the enclosed code, which has no stores or jumps, so that independent chains alternate."""
        first, depths = len(self.lines), dict[str, int]()
        yield
        for line in self.lines[first:]:
            name, *operands = re.findall(r"%[\w.]+", line)
            depths[name] = 1 + max((depths.get(operand, 0) for operand in operands), default=0)
        self.lines[first:] = sorted(self.lines[first:], key=lambda line: depths[line.split()[0]])

    def emit_label(self, label: str) -> None:
        self.label = label
        self.available.clear()
        self.line(f"{label}:")

    @contextmanager
    def if_then(self, condition: Number, share: float = 1.0) -> Iterator[None]:
        """Run the enclosed code if the condition holds, which is expected in a `share` of cases."""
        name, frequency = f"b{len(self.lines)}", self.frequency
        self.line(f"br {condition}, label %{name}, label %{name}.end", 2)
        self.emit_label(name)
        self.frequency *= share
        yield
        self.line(f"br label %{name}.end")
        self.emit_label(f"{name}.end")
        self.frequency = frequency

    @contextmanager
    def loop_region(self, frequency: float) -> Iterator[str]:
        """Open a loop, and yield its label. The enclosed code repeats by jumping there."""
        name, before = f"b{len(self.lines)}", self.frequency
        self.line(f"br label %{name}", 1)
        self.open_loops.append([len(self.lines)] * 2)
        self.emit_label(name)
        self.frequency *= frequency
        yield name
        self.open_loops.pop()[1] = len(self.lines)
        self.frequency = before

    def loop(
        self,
        count: int,
        body: Callable[[Index, list[Number]], list[Number] | None],
        state: Sequence[Number] = (),
    ) -> list[Number]:
        """Emit `state = body(i, state)` for each i below `count`, with the state in registers."""
        if count == 0:
            return list(state)
        if count == 1:
            return body(0, list(state)) or []
        entry, first, length = self.label, [constant(0, self.index_type), *state], self._length
        with self.loop_region(count) as name:
            top = len(self.lines)
            i, *now = (Number(f"%v{top + k}", x.dtype, x.count) for k, x in enumerate(first))
            self.lines += [""] * len(first)  # For the phis, which need the body's results.
            state = body(index_of(i), now) or []
            following = self.emit(f"add nuw nsw {i}, 1", self.index_type, 1, 0)
            copies = self.unroll_count(count, self._length - length)
            self._length = length + copies * (self._length - length)
            if copies == count:
                self._unroll(top, count, first, [following, *state])
                self.line(f"br label %{name}.end")
            else:
                for k, (x, y) in enumerate(zip(first, [following, *state], strict=True), top):
                    self.lines[k] = f"%v{k} = phi {x.type} [{x.text}, %{entry}], [{y.text}, %{self.label}]"
                again = self.emit(f"icmp ult {following}, {count}", BOOL, 1, 0)
                jump = f"br {again}, label %{name}, label %{name}.end, {self.loop_hint(copies)}"
                self.line(jump, 1 / copies)
        self.emit_label(f"{name}.end")
        return list(state)

    def _unroll(self, top: int, count: int, first: list[Number], following: list[Number]) -> None:
        """Write out the iterations of the loop whose phis would be at line `top`. LLVM takes longer at it.

        The last iteration keeps its lines and its names, which later code uses. The others get a suffix, and
        all go into the line that jumps to the loop, so that every buffer's lifetime stays as it was.
        """
        jump, values, earlier = top - 2, [x.text for x in first], []

        def start(values: list[str], suffix: str) -> list[str]:
            pairs = enumerate(zip(first, values), top)
            return [f"%v{k}{suffix} = bitcast {x.type} {value} to {x.type}" for k, (x, value) in pairs]

        def renamed(text: str, suffix: str) -> str:
            return _NAME.sub(lambda name: name[0] + suffix * (int(name[1]) >= jump), text)

        head, body = "\n".join(self.lines[jump:top]), "\n".join(self.lines[top + len(first) :])
        for suffix in (f".{top}.{k}" for k in range(count - 1)):
            earlier += [renamed(head, suffix), *start(values, suffix), renamed(body, suffix)]
            values = [renamed(y.text, suffix) for y in following]
        self.lines[jump] = "\n".join([*earlier, self.lines[jump]])
        self.lines[top : top + len(first)] = start(values, "")

    def unroll_count(self, count: int, length: int) -> int:
        """Choose how many copies to make of a loop's body, which has `length` instructions.

        Unrolling every loop would double the time to compile.
        """
        return count if count * length <= _UNROLLED and self.is_hot(1) else 1

    def loop_hint(self, copies: int) -> str:
        """Return the metadata that tells LLVM how many copies of a loop's body to make."""
        hint = f'!"llvm.loop.unroll.count", i32 {copies}' if copies > 1 else '!"llvm.loop.unroll.disable"'
        self.declarations[f"!{copies} = distinct !{{!{copies}, !{{{hint}}}}}"] = None
        return f"!llvm.loop !{copies}"
