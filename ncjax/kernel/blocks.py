"""The function for one block of members, and the choice of what its vectors hold."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ncjax.kernel import transposing
from ncjax.kernel.arithmetic import apply, convert
from ncjax.kernel.arrays import Array, Buffer
from ncjax.kernel.builder import Builder
from ncjax.kernel.code import INT32, INT64, Index, Machine, Number, Sum, constant, ramp
from ncjax.kernel.orientation import handicaps
from ncjax.kernel.program import Flags, Program, Shape, Unsupported, Value
from ncjax.kernel.scope import Scope
from ncjax.kernel.views import reshape

_MOST_LINES = 200_000
"""Beyond this, LLVM takes too long, and its spilled registers could fill a thread's stack."""


class Grid(NamedTuple):
    """The axes of members, outermost first. An operand leads with those that it is mapped over, a result with all."""

    sizes: Shape
    mapped: tuple[Flags, ...]


class Layout(NamedTuple):
    """A vector holds `lanes` members from these `axes` of the grid. With one lane, it holds neighbours instead."""

    lanes: int
    axes: Shape = ()


class Block(NamedTuple):
    layout: Layout
    count: int  # type: ignore[assignment]
    text: str
    tables: list[np.ndarray]
    arena: int
    cycles: float
    waiting: float
    """The share of the cycles that wider vectors would not add to."""


def generate(program: Program, grid: Grid, layout: Layout, machine: Machine, calls: int) -> Block:
    b = Builder(
        machine, layout.lanes, 1 + len(program.outputs) + len(program.inputs), handicaps(program)
    )  # The first is the job.
    member, count = _member(b, grid.sizes, layout)
    b.trips = count * calls

    def own(number: int, value: Value, mapped: Sequence[bool]) -> Buffer:
        sizes, place = ([a for a, flag in zip(each, mapped) if flag] for each in (grid.sizes, member))
        if math.prod(sizes) * value.size >= 2**31:
            raise Unsupported(f"an array as large as {(*sizes, *value.shape)}")
        return b.part(b.operand(number, (*sizes, *value.shape), value.dtype), place, value.shape)

    inputs = [
        _fetched(b, own(k, *pair))
        for k, pair in enumerate(zip(program.inputs, grid.mapped), 1 + len(program.outputs))
    ]
    results = Scope(b).run(program, inputs)
    for k, (value, result) in enumerate(zip(program.outputs, results), 1):
        target = own(k, value, [True] * len(grid.sizes))
        if target.varying and value.size:
            target, result = reshape(b, target, (value.size,)), reshape(b, result, (value.size,))  # type: ignore[assignment]
        transposing.copy(b, target, result)
    if len(b.lines) > _MOST_LINES:
        raise Unsupported("a program this long")
    text, arena = b.finish()
    return Block(layout, count, text, b.tables, arena, b.work / b.trips, b.waiting / max(b.work, 1))


def _member(b: Builder, sizes: Shape, layout: Layout) -> tuple[list[Index], int]:
    """The block's place on each axis, and the number of blocks. Spare lanes repeat the last member."""
    together = math.prod(sizes[a] for a in layout.axes)
    groups, place = -(-together // layout.lanes), dict[int, Index]()

    def unravel(number: Number, axes: Sequence[int]) -> Number:
        for a in reversed(axes):
            size = constant(sizes[a], number.dtype)
            place[a], number = Sum(0, ((apply(b, "rem", number, size), 1),)), apply(b, "div", number, size)
        return number

    group = unravel(Number("%block", INT64), [a for a in range(len(sizes)) if a not in layout.axes])
    if layout.axes:
        lanes = b.number(Sum(0, ((group, layout.lanes),)) + ramp(layout.lanes))
        lanes = apply(b, "min", convert(b, lanes, INT32), constant(together - 1, INT32))
        place[layout.axes[0]] = Sum(0, ((unravel(lanes, layout.axes[1:]), 1),))
    return [place[a] for a in range(len(sizes))], groups * math.prod(sizes) // together


def _fetched(b: Builder, x: Buffer) -> Array:
    if not x.varying or not x.size:
        return x
    flat = b.buffer((x.size,), x.dtype, True)
    transposing.copy(b, flat, reshape(b, x, flat.shape))
    return reshape(b, flat, x.shape)
