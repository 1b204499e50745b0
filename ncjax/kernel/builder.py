"""Buffers, and the loops that fill them. A target's subclass says where they live and how to reach them."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import numpy as np

from ncjax.kernel.arithmetic import apply, convert, select
from ncjax.kernel.arrays import Array, Buffer, Memory, dense_strides, is_varying
from ncjax.kernel.code import BOOL, Code, Index, Machine, Number, Position, constant, index_of, ramp
from ncjax.kernel.orientation import AxisPenalties, axis_penalties
from ncjax.kernel.program import KernelProgram, Shape, Unsupported

_BYTE = np.dtype(np.uint8)
GATHER_CYCLES = 1.5
"""The cycles to gather or scatter one number."""


class Builder(Code, ABC):
    """Writes the function that runs `program` for block number `%block`, which holds `lanes` members.

    XLA's buffers are numbered in this order: working memory, the results, the operands, and the `tables`.
    """

    def __init__(self, program: KernelProgram, machine: Machine, lanes: int) -> None:
        super().__init__(machine)
        self.lanes = lanes
        self.axis_penalties: AxisPenalties = axis_penalties(program)
        self.first_operand = 1 + len(program.outputs)
        self.first_table = self.first_operand + len(program.inputs)
        self.mask: Number | None = None
        """The members that are active here, unless all are."""
        self.tables: list[np.ndarray] = []
        """The program's constant arrays."""
        self.entry: list[str] = []
        """The lines that run once, before the block's own."""
        self._names = (f"%m{k}" for k in itertools.count())

    @abstractmethod
    def allocate(self, memory: Memory, size: int, dtype: np.dtype) -> None:
        """Find room for new memory, which holds `size` elements for each member."""

    @abstractmethod
    def pointer_to(self, number: int) -> str:
        """Return a pointer to one of XLA's buffers."""

    @abstractmethod
    def read(self, memory: Memory, dtype: np.dtype, offset: Index) -> Number:
        """Emit a load of the number, or the vector of numbers, at an offset in elements."""

    @abstractmethod
    def write(self, memory: Memory, offset: Index, number: Number) -> None:
        """Emit the store that matches `read`."""

    @abstractmethod
    def reduce_vector(self, name: str, x: Number, count: int, identity: Number) -> Number:
        """Combine the `count` elements of a vector into one number, by the operation of this name."""

    def move_to_result(self, buffer: Buffer, number: int) -> bool:
        """Place a buffer of working memory in the member's row of this result, if the target gains by it.

        The move applies to the code that is written already. Return whether it was made.
        """
        return False

    def new_buffer(self, shape: Shape, dtype: np.dtype, varying: bool, inner: int = -1) -> Buffer:
        lanes, size = self.lanes if varying else 1, math.prod(shape)
        check_size(shape, lanes)
        memory = Memory(next(self._names), size * lanes * dtype.itemsize, len(self.lines), self.mask)
        self.allocate(memory, size, dtype)
        buffer = self.strided_buffer(memory, dtype, shape, ramp(lanes), dense_strides(shape, inner, lanes))
        buffer.is_whole = True
        return buffer

    def xla_buffer(self, number: int, shape: Shape, dtype: np.dtype) -> Buffer:
        """Return one of XLA's buffers as an array."""
        check_size(shape, 1)
        return self.strided_buffer(Memory(self.pointer_to(number)), dtype, shape, 0, dense_strides(shape))

    def constant_array(self, values: np.ndarray) -> Array:
        if values.size == 1:
            return self.filled(values.shape, constant(values, values.dtype), False)
        k = next((k for k, table in enumerate(self.tables) if table is values), len(self.tables))
        if k == len(self.tables):
            self.tables.append(values)
        return self.xla_buffer(self.first_table + k, values.shape, values.dtype)

    def strided_buffer(
        self, memory: Memory, dtype: np.dtype, shape: Shape, origin: Index, strides: Shape
    ) -> Buffer:
        def element(position: Position) -> Number:
            return self.load(memory, dtype, buffer.offset(position))

        buffer = Buffer(
            shape, dtype, is_varying(origin), element, memory=memory, origin=origin, strides=strides
        )
        return buffer

    def sub_buffer(self, buffer: Buffer, starts: Position, shape: Shape) -> Buffer:
        """Return the slice that begins at `starts`. Its `shape` may lack leading axes."""
        strides = buffer.strides[len(buffer.shape) - len(shape) :]
        return self.strided_buffer(buffer.memory, buffer.dtype, shape, buffer.offset(starts), strides)

    def filled(self, shape: Shape, number: Number, varying: bool) -> Array:
        return Array(shape, number.dtype, varying, lambda _: number)

    def advance_pointer(self, pointer: str, element: str, index: Index) -> str:
        """Advance a pointer by so many elements of an LLVM type."""
        if (number := self.emit_index(index)).constant == 0:
            return pointer
        return self.emit(f"getelementptr {element}, ptr {pointer}, {number}", _BYTE, 1, 0).text

    def load(self, memory: Memory, dtype: np.dtype, offset: Index) -> Number:
        before, number = len(self.lines), self.read(memory, _stored(dtype), offset)
        if len(self.lines) > before:  # Otherwise the number had been loaded already.
            self.note_access(memory)
        return convert(self, number, dtype)

    def store(self, memory: Memory, offset: Index, number: Number) -> None:
        self.write(memory, offset, convert(self, number, _stored(number.dtype)))
        self.note_access(memory)
        self.available.clear()

    def note_access(self, memory: Memory) -> None:
        memory.last_use = next(
            (span for span in self.open_loops if span[0] > memory.defined_at), [len(self.lines)] * 2
        )
        memory.accesses += self.frequency

    def at(self, array: Array, position: Position) -> Number:
        if (key := (array, *position)) not in self.available:
            self.available[key] = array.element(position)
        return self.available[key]

    def masked_store(self, *stores: tuple[Buffer, Position, Number]) -> None:
        """Store for the active members. Memory made for just these has no others' numbers to keep."""
        for buffer, position, number in stores:
            if self.mask and buffer.varying and buffer.memory.mask is not self.mask:
                number = select(self, self.mask, number, buffer.element(position))
            self.store(buffer.memory, buffer.offset(position), number)

    def for_each(
        self, shape: Shape, axes: Sequence[int], vectors: bool, body: Callable[[Position], None]
    ) -> None:
        """Call `body` with every index. The last of the `axes` changes fastest, and may run in `vectors`."""
        self._in_groups(
            shape, axes, self.machine.width if vectors else 1, 1, lambda positions: body(*positions)
        )

    def _in_groups(
        self,
        shape: Shape,
        axes: Sequence[int],
        unit: int,
        interleave: int,
        body: Callable[[list[Position]], None],
    ) -> None:
        """Loop over the `axes`. Each iteration takes `interleave` vectors of `unit` along the last."""

        def nest(axes: Sequence[int], chosen: dict[int, Index]) -> None:
            def at(*indices: Index) -> None:
                positions = [chosen | dict.fromkeys(axes, i) for i in indices]
                body([[position.get(a, 0) for a in range(len(shape))] for position in positions])

            if len(axes) > 1:
                self.loop(shape[axes[0]], lambda i, _: nest(axes[1:], chosen | {axes[0]: i}))
                return
            vectors, rest = divmod(shape[axes[0]] if axes else 1, unit)
            groups, left = divmod(vectors, interleave)
            self.loop(
                groups,
                lambda i, _: at(*((i * interleave + k) * unit + ramp(unit) for k in range(interleave))),
            )
            self.loop(left, lambda i, _: at((i + groups * interleave) * unit + ramp(unit)))
            if rest:
                at(vectors * unit + ramp(rest))

        if math.prod(shape):
            nest(axes, {})

    def overlapping_start(self, i: Index, span: int, length: int) -> Index:
        """Return where the i-th span of an axis starts. The last is moved back so that it fits."""
        if length % span == 0:
            return i * span
        return index_of(
            apply(self, "min", self.emit_index(i * span), constant(length - span, self.index_type))
        )

    def assign(self, *pairs: tuple[Buffer, Array]) -> None:
        """Write arrays of one shape to their buffers in one loop, reading all before writing any."""

        def body(positions: list[Position]) -> None:
            with self.interleaved() if len(positions) > 1 else nullcontext():
                numbers = [(buffer, p, self.at(array, p)) for p in positions for buffer, array in pairs]
            self.masked_store(*numbers)

        first = pairs[0][0]
        unit, count = (1, self.lanes) if first.varying else (self.machine.width,) * 2
        iterations = first.shape[first.axes[-1]] // unit if first.axes else 1
        interleave = self.interleave_count(max(array.cost for _, array in pairs), iterations, count)
        self._in_groups(first.shape, first.axes, unit, interleave, body)

    def materialize(self, array: Array, varying: bool = False, inner: int | None = None) -> Buffer:
        """Copy an array to new memory, by default with the axis innermost that is quickest to compute."""
        if inner is None and not array.varying:
            inner = min(
                reversed(range(len(array.shape))), key=lambda a: self.cycles_per_element(array, a), default=-1
            )
        copy = self.new_buffer(
            array.shape, array.dtype, varying or array.varying, -1 if inner is None else inner
        )
        self.assign((copy, array))
        return copy

    def preferred_inner_axis(self, shape: Shape, varying: bool) -> int:
        """Choose the innermost axis of an array that a loop keeps, or −1 if it does not matter."""
        axes = [] if varying else [a for a in reversed(range(len(shape))) if shape[a] > 1]
        slowness = {
            a: self.vectors_per_element(shape[a]) * self.axis_penalties.get((shape, a), 1) for a in axes
        }
        # Arrays come row by row, and a small gain does not pay for transposing them.
        return min(axes, key=lambda a: slowness[a] * (0.9 if a == axes[0] else 1), default=-1)

    def cycles_per_element(self, array: Array, axis: int) -> float:
        """Estimate the cycles to compute one element, in vectors along this axis."""
        gathers = array.strided_loads[axis] if array.shape[axis] > 1 else 0
        return (2 + array.cost / 3) * self.vectors_per_element(array.shape[axis]) + GATHER_CYCLES * gathers

    def vectors_per_element(self, length: int) -> float:
        """Count the vectors that cover an axis of this length, divided by the length."""
        return -(-length // self.machine.width) / max(length, 1)

    def materialize_if_costly(self, array: Array, most: int = 0) -> Array:
        """Store an array that will be read many times, if an element costs more than `most`."""
        return self.materialize(array) if array.cost > most else array


def check_size(shape: Shape, lanes: int) -> None:
    if math.prod(shape) * lanes >= 2**31:  # Vectors of indices have 32 bits.
        raise Unsupported(f"an array as large as {shape}")


def _stored(dtype: np.dtype) -> np.dtype:
    return _BYTE if dtype == BOOL else dtype
