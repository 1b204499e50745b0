"""Memory: where buffers lie, how numbers are loaded and stored, and the loops that fill one array from another."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ncjax.kernel.arithmetic import convert, select
from ncjax.kernel.arrays import Array, Buffer, Memory, dense_strides, is_varying
from ncjax.kernel.code import BOOL, ROLLED, Code, Index, Machine, Number, Place, Sum, constant, ramp, type_of
from ncjax.kernel.orientation import Handicaps
from ncjax.kernel.program import Shape, Unsupported

_BYTE = np.dtype(np.uint8)
_SMALL, _STACK_BYTES = 16, 2**16
"""Buffers of so few elements go on the stack, from where LLVM moves them to registers, up to so many bytes."""
_SCATTERED = 1.5
"""The cycles to gather or scatter one number."""


class Builder(Code):
    """The function takes a table of `%pointers` to XLA's buffers, and an `%arena` for its own."""

    def __init__(self, machine: Machine, lanes: int, pointers: int, handicaps: Handicaps) -> None:
        super().__init__(machine)
        self._handicaps = handicaps
        self.lanes, self.mask = lanes, None  # type: int, Number | None
        self.tables: list[np.ndarray] = []
        """Constants, which follow the other `pointers`."""
        self._pointers, self._entry, self._arena, self.stack_bytes = pointers, list[str](), list[Memory](), 0

    def buffer(self, shape: Shape, dtype: np.dtype, varying: bool, inner: int = -1) -> Buffer:
        lanes = self.lanes if varying else 1
        size = math.prod(shape) * lanes * dtype.itemsize
        if math.prod(shape) * lanes >= 2**31:
            raise Unsupported(f"an array as large as {shape}")
        memory = Memory(f"%m{len(self._entry) + len(self._arena)}", size, len(self.lines), self.mask)
        if math.prod(shape) <= _SMALL and self.stack_bytes + size <= _STACK_BYTES:
            self._entry.append(
                f"{memory.pointer} = alloca [{size} x i8], align {min(64, 1 << size.bit_length())}"
            )
            self.stack_bytes += size
        else:
            self._arena.append(memory)
        return self.over(memory, dtype, shape, ramp(lanes), dense_strides(shape, inner, lanes), is_whole=True)

    def operand(self, number: int, shape: Shape, dtype: np.dtype) -> Buffer:
        name = f"%m{len(self._entry) + len(self._arena)}"
        self._entry.append(
            f"{name}.at = getelementptr ptr, ptr %pointers, i64 {number}\n{name} = load ptr, ptr {name}.at"
        )
        return self.over(Memory(name), dtype, shape, 0, dense_strides(shape))

    def table(self, values: np.ndarray) -> Array:
        if values.size == 1:
            return self.single(values.shape, constant(values, values.dtype), False)
        if not any(values is table for table in self.tables):
            self.tables.append(values)
        return self.operand(
            self._pointers + [id(t) for t in self.tables].index(id(values)), values.shape, values.dtype
        )

    def over(
        self, memory: Memory, dtype: np.dtype, shape: Shape, origin: Index, strides: Shape, **more: Any
    ) -> Buffer:
        def element(place: Place) -> Number:
            return self.load(memory, dtype, buffer.offset(place))

        buffer = Buffer(
            shape, dtype, is_varying(origin), element, memory=memory, origin=origin, strides=strides, **more
        )
        return buffer

    def part(self, buffer: Buffer, starts: Place, shape: Shape) -> Buffer:
        """The piece that begins at `starts`. Its `shape` may lack leading axes."""
        strides = buffer.strides[len(buffer.shape) - len(shape) :]
        return self.over(buffer.memory, buffer.dtype, shape, buffer.offset(starts), strides)

    def single(self, shape: Shape, number: Number, varying: bool) -> Array:
        return Array(shape, number.dtype, varying, lambda _: number)

    def _address(self, memory: Memory, dtype: np.dtype, offset: Index) -> tuple[str, int, Number | None]:
        """A pointer, how many numbers are meant, and their indices from it unless they are adjacent."""
        memory.used = next((span for span in self.open_loops if span[0] > memory.born), [len(self.lines)] * 2)
        fixed, terms = Sum(0, ()) + offset
        vectors, pointer = Sum(0, tuple(t for t in terms if t[0].count > 1)), memory.pointer
        for index in (self.number(Sum(0, tuple(t for t in terms if t[0].count == 1))), self.number(fixed)):
            if index.constant != 0:
                pointer = self.emit(
                    f"getelementptr {type_of(_stored(dtype))}, ptr {pointer}, {index}", dtype, 1, 0
                ).text
        count = vectors.terms[0][0].count if vectors.terms else 1
        if vectors == ramp(count):
            return pointer, count, None
        spread = (
            f"getelementptr {type_of(_stored(dtype))}, ptr {pointer}, {(indices := self.number(vectors))}"
        )
        return self.emit(spread, dtype, 1, 0).text, count, indices

    def load(self, memory: Memory, dtype: np.dtype, offset: Index) -> Number:
        (pointer, count, indices), kind = self._address(memory, dtype, offset), _stored(dtype)
        if indices:
            arguments = (
                f"<{count} x ptr> {pointer}",
                f"i32 {kind.itemsize}",
                self._all(count),
                f"{type_of(kind, count)} poison",
            )
            name = f"llvm.masked.gather.v{count}{_mangled(kind)}.v{count}p0"
            self.declarations[
                f"declare {type_of(kind, count)} @{name}(<{count} x ptr>, i32, <{count} x i1>, {type_of(kind, count)})"
            ] = None
            number = self.call(
                name, kind, count, *arguments, cycles=_SCATTERED * count / self.registers(kind, count)
            )
        else:
            text = f"load {type_of(kind, count)}, ptr {pointer}, align {kind.itemsize}"
            number = self.emit(text, kind, count, 0.3 * count.bit_count())
        return convert(self, number, dtype)

    def store(self, memory: Memory, offset: Index, number: Number) -> None:
        (pointer, count, indices), kind = self._address(memory, number.dtype, offset), _stored(number.dtype)
        number = self.splat(convert(self, number, kind), count)
        if indices:
            name = f"llvm.masked.scatter.v{count}{_mangled(kind)}.v{count}p0"
            self.declarations[
                f"declare void @{name}({number.type}, <{count} x ptr>, i32, <{count} x i1>)"
            ] = None
            arguments = f"{number}, <{count} x ptr> {pointer}, i32 {kind.itemsize}, {self._all(count)}"
            self.line(f"call void @{name}({arguments})", 2 * _SCATTERED * count)
        else:
            self.line(
                f"store {number}, ptr {pointer}, align {kind.itemsize}",
                count.bit_count() * self.registers(kind, count),
            )
        self.known.clear()

    def _all(self, count: int) -> Number:
        return self.splat(constant(True, BOOL), count)

    def at(self, array: Array, place: Place) -> Number:
        if (key := (array, *place)) not in self.known:
            self.known[key] = array.element(place)
        return self.known[key]

    def put(self, buffer: Buffer, place: Place, number: Number) -> None:
        if self.mask and buffer.varying and buffer.memory.mask is not self.mask:
            number = select(self, self.mask, number, buffer.element(place))
        self.store(buffer.memory, buffer.offset(place), number)

    def each(self, shape: Shape, axes: Sequence[int], vectors: bool, body: Callable[[Place], None]) -> None:
        """Call `body` with every index. The last of the `axes` changes fastest, and may run in `vectors`."""

        def nest(axes: Sequence[int], chosen: dict[int, Index]) -> None:
            if not axes:
                return body([chosen.get(a, 0) for a in range(len(shape))])
            unit = self.machine.width if vectors and len(axes) == 1 else 1
            whole, rest = divmod(shape[axes[0]], unit)
            self.loop(whole, lambda i, _: nest(axes[1:], chosen | {axes[0]: i * unit + ramp(unit)}))
            return nest((), chosen | {axes[0]: whole * unit + ramp(rest)}) if rest else None

        if math.prod(shape):
            nest(axes, {})

    def assign(self, *pairs: tuple[Buffer, Array]) -> None:
        """Write arrays of one shape to their buffers in one loop, reading all before writing any."""

        def body(place: Place) -> None:
            for buffer, number in [(buffer, self.at(array, place)) for buffer, array in pairs]:
                self.put(buffer, place, number)

        first = pairs[0][0]
        self.each(first.shape, first.axes, not first.varying, body)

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
        return min(
            axes, key=lambda a: self.vectors_for(shape[a]) * self._handicaps.get((shape, a), 1), default=-1
        )

    def slowness(self, array: Array, axis: int) -> float:
        """The cycles for one element, in vectors along this axis."""
        return (2 + array.cost / 3) * self.vectors_for(array.shape[axis]) + _SCATTERED * array.friction[
            axis
        ] * (array.shape[axis] > 1)

    def vectors_for(self, length: int) -> float:
        """For each element along an axis."""
        return -(-length // self.machine.width) / max(length, 1)

    def cheap(self, array: Array, most: int = 0) -> Array:
        """The array, fit to be read many times."""
        return self.stored(array) if array.cost > most else array

    def finish(self) -> tuple[str, int]:
        """The function's text, and the bytes of its arena, in which buffers of different times share a place."""
        living: list[tuple[int, int, int]] = []
        lines, size = list(self._entry), 0
        for memory in self._arena:
            living, start = sorted(span for span in living if span[2] >= memory.born), 0
            for first, end, _ in living:
                start = start if start + memory.bytes <= first else max(start, end)
            living.append((start, start + -(-memory.bytes // 64) * 64, memory.used[1]))
            lines.append(f"{memory.pointer} = getelementptr i8, ptr %arena, i64 {start}")
            size = max(size, living[-1][1])
        head = "define void @run(ptr noalias %pointers, i64 %block, ptr noalias align 64 %arena) nounwind {"
        return "\n".join(
            [*self.declarations, head, self.lines[0], *lines, *self.lines[1:], "ret void", "}", ROLLED]
        ), size


def _stored(dtype: np.dtype) -> np.dtype:
    return _BYTE if dtype == BOOL else dtype


def _mangled(dtype: np.dtype) -> str:
    return f"{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}"
