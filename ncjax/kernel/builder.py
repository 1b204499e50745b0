"""Memory: where buffers lie, how numbers are loaded and stored, and the loops that fill arrays."""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import numpy as np

from ncjax.kernel.arithmetic import convert, select
from ncjax.kernel.arrays import Array, Buffer, Memory, arranged, dense_strides, is_varying
from ncjax.kernel.code import BOOL, ROLLED, Code, Index, Machine, Number, Place, Sum, constant, ramp, type_of
from ncjax.kernel.orientation import Handicaps
from ncjax.kernel.program import Shape, Unsupported

_BYTE = np.dtype(np.uint8)
_SMALL, _STACK_BYTES = 16, 2**16
"""Buffers of so few elements go on the stack, whence LLVM moves them to registers, up to so many bytes."""
_SCATTERED = 1.5
"""The cycles to gather or scatter one number."""


class Builder(Code):
    """The function takes a table of `%pointers` to XLA's buffers, and an `%arena` for its own."""

    def __init__(self, machine: Machine, lanes: int, pointers: int, handicaps: Handicaps) -> None:
        super().__init__(machine)
        self.lanes, self._pointers, self.handicaps = lanes, pointers, handicaps
        self.mask: Number | None = None
        """The members that are active here, unless all are."""
        self.tables: list[np.ndarray] = []
        """Constants, which follow the other `pointers`."""
        self._entry: list[str] = []
        self._arena: list[Memory] = []
        self._names, self._stack_bytes = (f"%m{k}" for k in itertools.count()), 0

    def buffer(self, shape: Shape, dtype: np.dtype, varying: bool, inner: int = -1) -> Buffer:
        lanes = self.lanes if varying else 1
        _check_size(shape, lanes)
        size = math.prod(shape) * lanes * dtype.itemsize
        memory = Memory(next(self._names), size, len(self.lines), self.mask)
        if math.prod(shape) <= _SMALL and self._stack_bytes + size <= _STACK_BYTES:
            alignment = min(64, 1 << size.bit_length())
            self._entry.append(f"{memory.pointer} = alloca [{size} x i8], align {alignment}")
            self._stack_bytes += size
        else:
            self._arena.append(memory)
        buffer = self.over(memory, dtype, shape, ramp(lanes), dense_strides(shape, inner, lanes))
        buffer.is_whole = True
        return buffer

    def operand(self, number: int, shape: Shape, dtype: np.dtype) -> Buffer:
        """One of XLA's buffers."""
        _check_size(shape, 1)
        name = next(self._names)
        self._entry.append(f"{name}.at = getelementptr ptr, ptr %pointers, i64 {number}")
        self._entry.append(f"{name} = load ptr, ptr {name}.at")
        return self.over(Memory(name), dtype, shape, 0, dense_strides(shape))

    def table(self, values: np.ndarray) -> Array:
        if values.size == 1:
            return self.single(values.shape, constant(values, values.dtype), False)
        k = next((k for k, table in enumerate(self.tables) if table is values), len(self.tables))
        if k == len(self.tables):
            self.tables.append(values)
        return self.operand(self._pointers + k, values.shape, values.dtype)

    def over(self, memory: Memory, dtype: np.dtype, shape: Shape, origin: Index, strides: Shape) -> Buffer:
        def element(place: Place) -> Number:
            return self.load(memory, dtype, buffer.offset(place))

        buffer = Buffer(
            shape, dtype, is_varying(origin), element, memory=memory, origin=origin, strides=strides
        )
        return buffer

    def part(self, buffer: Buffer, starts: Place, shape: Shape) -> Buffer:
        """The piece that begins at `starts`. Its `shape` may lack leading axes."""
        strides = buffer.strides[len(buffer.shape) - len(shape) :]
        return self.over(buffer.memory, buffer.dtype, shape, buffer.offset(starts), strides)

    def single(self, shape: Shape, number: Number, varying: bool) -> Array:
        return Array(shape, number.dtype, varying, lambda _: number)

    def _address(self, memory: Memory, dtype: np.dtype, offset: Index) -> tuple[str, int, bool]:
        """A pointer to so many adjacent numbers, or if they are scattered, a vector of pointers."""
        memory.used = next((span for span in self.open_loops if span[0] > memory.born), [len(self.lines)] * 2)

        def moved(pointer: str, index: Index) -> str:
            if (number := self.number(index)).constant == 0:
                return pointer
            return self.emit(f"getelementptr {type_of(dtype)}, ptr {pointer}, {number}", dtype, 1, 0).text

        offset = Sum() + offset
        scalars = Sum(0, tuple(term for term in offset.terms if term[0].count == 1))
        vectors = Sum(0, tuple(term for term in offset.terms if term[0].count > 1))
        pointer = moved(moved(memory.pointer, scalars), offset.offset)  # Neighbours share the first step.
        count = vectors.terms[0][0].count if vectors.terms else 1
        return (pointer, count, False) if vectors == ramp(count) else (moved(pointer, vectors), count, True)

    def load(self, memory: Memory, dtype: np.dtype, offset: Index) -> Number:
        kind = _stored(dtype)
        pointer, count, is_scattered = self._address(memory, kind, offset)
        vector = type_of(kind, count)
        if is_scattered:
            name = _masked("gather", kind, count)
            self.declare(f"{vector} @{name}(<{count} x ptr>, i32, <{count} x i1>, {vector})")
            arguments = f"<{count} x ptr> {pointer}, i32 {kind.itemsize}, {self._all(count)}, {vector} poison"
            number = self.call(
                name, kind, count, arguments, cycles=_SCATTERED * count / self.registers(kind, count)
            )
        else:
            text = f"load {vector}, ptr {pointer}, align {kind.itemsize}"
            number = self.emit(text, kind, count, 0.3 * count.bit_count())
        return convert(self, number, dtype)

    def store(self, memory: Memory, offset: Index, number: Number) -> None:
        kind = _stored(number.dtype)
        pointer, count, is_scattered = self._address(memory, kind, offset)
        number = self.splat(convert(self, number, kind), count)
        if is_scattered:
            name = _masked("scatter", kind, count)
            self.declare(f"void @{name}({number.type}, <{count} x ptr>, i32, <{count} x i1>)")
            arguments = f"{number}, <{count} x ptr> {pointer}, i32 {kind.itemsize}, {self._all(count)}"
            self.line(f"call void @{name}({arguments})", 2 * _SCATTERED * count)
        else:
            cycles = count.bit_count() * self.registers(kind, count)
            self.line(f"store {number}, ptr {pointer}, align {kind.itemsize}", cycles)
        self.known.clear()

    def _all(self, count: int) -> Number:
        return self.splat(constant(True, BOOL), count)

    def at(self, array: Array, place: Place) -> Number:
        if (key := (array, *place)) not in self.known:
            self.known[key] = array.element(place)
        return self.known[key]

    def put(self, buffer: Buffer, place: Place, number: Number) -> None:
        """Store for the active members. Memory made for just these has no others' numbers to keep."""
        if self.mask and buffer.varying and buffer.memory.mask is not self.mask:
            number = select(self, self.mask, number, buffer.element(place))
        self.store(buffer.memory, buffer.offset(place), number)

    def each(self, shape: Shape, axes: Sequence[int], vectors: bool, body: Callable[[Place], None]) -> None:
        """Call `body` with every index. The last of the `axes` changes fastest, and may run in `vectors`."""
        self._in_groups(shape, axes, self.machine.width if vectors else 1, 1, lambda places: body(*places))

    def _in_groups(
        self, shape: Shape, axes: Sequence[int], unit: int, ways: int, body: Callable[[list[Place]], None]
    ) -> None:
        """The last of the `axes` goes by so many `ways` at a time, each a vector of `unit` neighbours."""

        def nest(axes: Sequence[int], chosen: dict[int, Index]) -> None:
            def at(*indices: Index) -> None:
                places = [chosen | dict.fromkeys(axes, i) for i in indices]
                body([[place.get(a, 0) for a in range(len(shape))] for place in places])

            if len(axes) > 1:
                self.loop(shape[axes[0]], lambda i, _: nest(axes[1:], chosen | {axes[0]: i}))
                return
            vectors, rest = divmod(shape[axes[0]] if axes else 1, unit)
            groups, left = divmod(vectors, ways)
            self.loop(groups, lambda i, _: at(*((i * ways + k) * unit + ramp(unit) for k in range(ways))))
            self.loop(left, lambda i, _: at((i + groups * ways) * unit + ramp(unit)))
            if rest:
                at(vectors * unit + ramp(rest))

        if math.prod(shape):
            nest(axes, {})

    def assign(self, *pairs: tuple[Buffer, Array]) -> None:
        """Write arrays of one shape to their buffers in one loop, reading all before writing any."""

        def body(places: list[Place]) -> None:
            with self.interleaved() if len(places) > 1 else nullcontext():
                numbers = [(buffer, p, self.at(array, p)) for p in places for buffer, array in pairs]
            for each in numbers:
                self.put(*each)

        first = pairs[0][0]
        unit, count = (1, self.lanes) if first.varying else (self.machine.width,) * 2
        turns = first.shape[first.axes[-1]] // unit if first.axes else 1
        ways = self.ways(max(array.cost for _, array in pairs), turns, count)
        self._in_groups(first.shape, first.axes, unit, ways, body)

    def stored(self, array: Array, varying: bool = False, inner: int | None = None) -> Buffer:
        """A copy in new memory, by default with the axis innermost along which it is quickest to compute."""
        if inner is None and not array.varying:
            inner = min(reversed(range(len(array.shape))), key=lambda a: self.slowness(array, a), default=-1)
        copy = self.buffer(array.shape, array.dtype, varying or array.varying, -1 if inner is None else inner)
        self.assign((copy, array))
        return copy

    def inner_for(self, shape: Shape, varying: bool) -> int:
        """The axis to have innermost in an array that a loop keeps."""
        axes = [] if varying else [a for a in reversed(range(len(shape))) if shape[a] > 1]
        slowness = {a: self.vectors_for(shape[a]) * self.handicaps.get((shape, a), 1) for a in axes}
        # Arrays come row by row, and a small gain does not pay for turning them.
        return min(axes, key=lambda a: slowness[a] * (0.9 if a == axes[0] else 1), default=-1)

    def slowness(self, array: Array, axis: int) -> float:
        """The cycles for one element, in vectors along this axis."""
        gathers = array.friction[axis] if array.shape[axis] > 1 else 0
        return (2 + array.cost / 3) * self.vectors_for(array.shape[axis]) + _SCATTERED * gathers

    def vectors_for(self, length: int) -> float:
        """For each element along an axis."""
        return -(-length // self.machine.width) / max(length, 1)

    def cheap(self, array: Array, most: int = 0) -> Array:
        """The array, fit to be read many times."""
        return self.stored(array) if array.cost > most else array

    def finish(self) -> tuple[str, int]:
        """The function's text, and the bytes of its arena."""
        starts, size = arranged(self._arena)
        places = [f"{m.pointer} = getelementptr i8, ptr %arena, i64 {k}" for m, k in zip(self._arena, starts)]
        head = "define void @run(ptr noalias %pointers, i64 %block, ptr noalias align 64 %arena) nounwind {"
        body = [self.lines[0], *self._entry, *places, *self.lines[1:], "ret void"]
        return "\n".join([*self.declarations, head, *body, "}", ROLLED]), size


def _check_size(shape: Shape, lanes: int) -> None:
    if math.prod(shape) * lanes >= 2**31:  # Vectors of indices have 32 bits.
        raise Unsupported(f"an array as large as {shape}")


def _stored(dtype: np.dtype) -> np.dtype:
    return _BYTE if dtype == BOOL else dtype


def _masked(operation: str, dtype: np.dtype, count: int) -> str:
    scalar = f"{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}"
    return f"llvm.masked.{operation}.v{count}{scalar}.v{count}p0"
