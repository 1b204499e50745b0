"""Products and reductions: one routine, which keeps a tile of running totals in registers."""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
from jax.lax import DotDimensionNumbers

from ncjax.kernel.arithmetic import apply, convert, select
from ncjax.kernel.arrays import Array, Buffer
from ncjax.kernel.builder import Builder
from ncjax.kernel.code import LONG_CHAIN, Index, Number, Position, constant, ramp
from ncjax.kernel.program import Shape, Value, extremes
from ncjax.kernel.views import along, elementwise, reshape, view

type Factor = tuple[Array, Sequence[int | None]]
"""An operand, with its own axis for each axis of the result and then each axis that is folded."""
type Totals = list[Number]
_RUN = 512
"""The terms that are added in a row. A longer sum is taken in such runs, or it would lose its digits."""
_CACHED = 2**16
"""The numbers that stay in the second-level cache while others pass through."""


def fold(b: Builder, name: str, out: Value, over: Shape, factors: Sequence[Factor]) -> Array:
    """Combine the product of the factors over the trailing axes, whose lengths are `over`."""
    space, varying = (*out.shape, *over), any(x.varying for x, _ in factors)
    is_single = math.prod(over) == 1 and (len(factors) == 2 or name != "add")  # 0 + x has no negative zero.
    axis = None if varying or is_single else _vector_axis(b, space, len(out.shape), factors)
    terms = [view(b, _prepared(b, x, axes, space, axis, varying), space, along(axes)) for x, axes in factors]
    if is_single:
        return _product(b, out, terms)
    inner = axis if axis is not None and axis < len(out.shape) else b.preferred_inner_axis(out.shape, varying)
    result = b.new_buffer(out.shape, out.dtype, varying, inner)
    tile = dict.fromkeys(_nesting(out, axis, factors), 1) | _tile(b, result, axis, factors, terms)
    _Fold(b, name, result, space, terms, axis).fill(tile, {})
    return result


def _product(b: Builder, out: Value, terms: Sequence[Array]) -> Array:
    """Compute a reduction over one term, which is elementwise and need not be stored."""
    terms = [
        x if x.dtype == out.dtype else elementwise(b, "convert_element_type", Value(x.shape, out.dtype), x)
        for x in terms
    ]
    terms = [reshape(b, x, out.shape) for x in terms]
    return elementwise(b, "mul", out, *terms) if len(terms) == 2 else terms[0]


def _vector_axis(b: Builder, space: Shape, rank: int, factors: Sequence[Factor]) -> int | None:
    """Choose the axis along which vectors take the fewest cycles, counting gathers and sums of lanes."""
    usual = b.preferred_inner_axis(space[:rank], False)

    def cycles(axis: int | None) -> float:
        work = math.prod(space) * (1 + sum(x.cost for x, _ in factors if x.size == math.prod(space)) / 3)
        if axis is None:
            return work
        gathered = sum(
            x.size * x.strided_loads[own] for x, axes in factors if (own := axes[axis]) is not None
        )
        summed_across = math.prod(space[:rank]) if axis >= rank else 0
        # A result that is laid out unlike others of its shape is gathered by the next step that reads both.
        mismatched = math.prod(space[:rank]) if axis < rank and axis != usual else 0
        return work * b.vectors_per_element(space[axis]) + 2 * gathered + 6 * summed_across + mismatched

    return min([None, *(a for a in reversed(range(len(space))) if space[a] > 1)], key=cycles)


def _prepared(
    b: Builder, x: Array, axes: Sequence[int | None], space: Shape, axis: int | None, varying: bool
) -> Array:
    """Store an operand that is read many times, with the vectors' axis innermost."""
    inner, is_reused = None if axis is None else axes[axis], x.size < math.prod(space)
    if is_reused and inner is not None and (x.cost or x.strided_loads[inner]):
        return b.materialize(x, inner=inner)
    return b.materialize_if_costly(x) if is_reused or x.varying != varying else x


def _nesting(out: Value, axis: int | None, factors: Sequence[Factor]) -> list[int]:
    """Order the result's axes, outermost first. An operand too large for the cache is read in panels."""
    is_large = axis is not None and any(axes[axis] is not None and x.size > _CACHED for x, axes in factors)
    return sorted(range(len(out.shape)), key=lambda a: not (is_large and a == axis and len(factors) == 2))


def _tile(
    b: Builder, result: Buffer, axis: int | None, factors: Sequence[Factor], terms: Sequence[Array]
) -> dict[int, int]:
    """Choose a tile's size along each of two axes, so that each load serves several totals."""
    units = {a: -(-result.shape[a] // (b.machine.width if a == axis else 1)) for a in result.axes}
    free = [[a for a in units if axes[a] is None and units[a] > 1][-1:] for _, axes in factors]
    chosen = list(dict.fromkeys([*itertools.chain(*free), *reversed(units)]))[:2]
    count = b.lanes if result.varying else 1 if axis is None else b.machine.width
    registers = b.registers(result.dtype, count)
    most = max(1, min(b.machine.registers * 3 // 4 // registers, 32 // (1 + sum(x.cost for x in terms))))
    most = most if b.is_hot(terms[0].size) else 1

    def cycles(sizes: Sequence[int]) -> float:
        count = sum(math.prod(n for a, n in zip(chosen, sizes) if axes[a] is not None) for _, axes in factors)
        loads = count * b.machine.load_cost
        each = max(4 / registers, math.prod(sizes) / 2, loads / 2) + loads / 8 + 0.5
        tiles = math.prod(-(-units[a] // n) for a, n in zip(chosen, sizes))
        return each * tiles * (1 + math.prod(sizes) / 200)  # Of equal tiles, the smaller compiles sooner.

    def fits(sizes: Sequence[int]) -> bool:
        """Beside the totals, registers must hold one side's numbers, and two of the other's in turn."""
        totals = math.prod(sizes)
        return totals == 1 or (
            totals <= most and (totals + min(sizes) + 2) * registers <= b.machine.registers
        )

    options = itertools.product(*(range(1, min(units[a], 8) + 1) for a in chosen))
    return dict(zip(chosen, min((sizes for sizes in options if fits(sizes)), key=cycles)))


@dataclass
class _Fold:
    b: Builder
    name: str
    result: Buffer
    space: Shape
    terms: Sequence[Array]
    axis: int | None

    def fill(self, tile: dict[int, int], chosen: dict[int, Sequence[Index]]) -> None:
        """Compute the result by tiles. The last overlaps the one before, so that all share their code."""
        b, a = self.b, next((a for a in tile if a not in chosen), None)
        if a is None:
            # The tile's shorter side changes fastest, so that only its numbers have to stay in registers.
            axes = sorted(sorted(chosen), key=lambda a: -len(chosen[a]))
            tiled = itertools.product(*(chosen[a] for a in axes))
            positions = [[i for _, i in sorted(zip(axes, indices))] for indices in tiled]
            b.masked_store(
                *(
                    (self.result, position, total)
                    for position, total in zip(positions, self._totals(positions))
                )
            )
            return
        length, unit = self.space[a], self._unit(a)
        span = min(length, tile[a] * unit)

        def one(i: Index, _: Totals) -> None:
            start = b.overlapping_start(i, span, length)
            indices = [start + min(k, span - unit) + ramp(unit) for k in range(0, span, unit)]
            self.fill(tile, chosen | {a: indices})

        b.loop(-(-length // span), one)

    def _unit(self, a: int) -> int:
        return min(self.space[a], self.b.machine.width) if a == self.axis else 1

    def _totals(self, positions: Sequence[Position]) -> Totals:
        """Compute a tile. A small one keeps several totals for each element, so that additions overlap."""
        b, rank = self.b, len(self.result.shape)
        folded = [a for a in range(rank, len(self.space)) if self.space[a] != 1]
        axes = sorted(folded, key=lambda a: a == self.axis)
        count = b.lanes if self.result.varying else 1 if self.axis is None else self._unit(self.axis)
        steps = self.space[axes[-1]] // self._unit(axes[-1]) if axes else 1
        interleave = min(4 // len(positions), steps // 4, 12 // (1 + self._cost))
        interleave = max(interleave, b.interleave_count(self._cost, steps, count * len(positions)))
        positions = [[*position, *[0] * (len(self.space) - rank)] for position in positions]
        totals = self._over(axes, positions, [b.splat(self._identity, count)] * (interleave * len(positions)))
        n = len(positions)
        while len(totals) > n:
            totals = [*totals[n:-n], *self._merged(totals[:n], totals[-n:])]
        if self.axis not in axes:
            return totals
        return [b.reduce_vector(self.name, total, count, self._identity) for total in totals]

    def _over(self, axes: Sequence[int], positions: Sequence[Position], totals: Totals) -> Totals:
        """Combine the totals with every term along these axes, starting from the positions."""
        if not axes:
            return list(map(self._join, totals, positions, strict=False))
        b, a, n = self.b, axes[0], len(positions)

        def moved(i: Index) -> list[Position]:
            return [[*position[:a], i + ramp(unit), *position[a + 1 :]] for position in positions]

        unit, interleave = self._unit(a), len(totals) // n
        if len(axes) > 1:
            inner = math.prod(self.space[c] // self._unit(c) for c in axes[1:])
            return self._loop(self.space[a], inner, lambda i, t: self._over(axes[1:], moved(i), t), totals)
        iterations = self.space[a] // unit // interleave

        def iteration(i: Index, totals: Totals) -> Totals:
            with b.interleaved() if self._cost >= LONG_CHAIN else nullcontext():
                return self._over(
                    (), [p for k in range(interleave) for p in moved((i * interleave + k) * unit)], totals
                )

        totals = self._loop(iterations, 1, iteration, totals)
        for first in range(iterations * interleave * unit, self.space[a], unit):
            # The last vector overlaps the one before it, so its first lanes are left out.
            start = min(first, self.space[a] - unit)
            joined = self._over((), moved(start), totals[:n])
            if start < first:
                lane = b.emit_index(ramp(unit))
                is_new = apply(b, "ge", lane, constant(first - start, lane.dtype))
                joined = [select(b, is_new, new, old) for new, old in zip(joined, totals)]
            totals = [*totals[n:], *joined]
        return totals

    def _loop(
        self, count: int, terms: int, body: Callable[[Index, Totals], Totals], totals: Totals
    ) -> Totals:
        """Emit a loop that adds so many `terms` in each iteration, and cut it into runs if it is long."""
        b, run = self.b, max(1, _RUN // max(terms, 1))
        runs = count // run if count * terms > 2 * _RUN and self.name == "add" else 0

        def one_run(i: Index, totals: Totals) -> Totals:
            zeros = [b.splat(self._identity, total.count) for total in totals]
            return self._merged(totals, b.loop(run, lambda j, t: body(i * run + j, t), zeros))

        return b.loop(count - runs * run, lambda j, t: body(runs * run + j, t), b.loop(runs, one_run, totals))

    def _join(self, total: Number, position: Position) -> Number:
        b, is_float = self.b, total.dtype.kind == "f"
        numbers = [convert(b, b.at(x, position), total.dtype) for x in self.terms]
        if len(numbers) == 2 and is_float:
            return apply(b, "fmuladd", *numbers, total)
        return apply(b, self.name, total, apply(b, "mul", *numbers) if len(numbers) == 2 else numbers[0])

    def _merged(self, first: Totals, second: Totals) -> Totals:
        return [apply(self.b, self.name, x, y) for x, y in zip(first, second)]

    @property
    def _cost(self) -> int:
        return sum(x.cost for x in self.terms)

    @property
    def _identity(self) -> Number:
        low, high = extremes(self.result.dtype)
        return constant({"mul": 1, "and": -1, "max": low, "min": high}.get(self.name, 0), self.result.dtype)


def _reduction(name: str) -> Callable[..., Array]:
    def reduce(b: Builder, out: Value, x: Array, *, axes: Sequence[int]) -> Array:
        kept = [a for a in range(len(x.shape)) if a not in axes]
        return fold(b, name, out, tuple(x.shape[a] for a in sorted(axes)), [(x, [*kept, *sorted(axes)])])

    return reduce


def _dot(
    b: Builder, out: Value, x: Array, y: Array, *, dimension_numbers: DotDimensionNumbers,
    preferred_element_type: np.dtype | None = None,
) -> Array:  # fmt: skip
    summed, shared = dimension_numbers
    left = [a for a in range(len(x.shape)) if a not in (*summed[0], *shared[0])]
    right = [a for a in range(len(y.shape)) if a not in (*summed[1], *shared[1])]
    factors: list[Factor] = [
        (x, [*shared[0], *left, *[None] * len(right), *summed[0]]),
        (y, [*shared[1], *[None] * len(left), *right, *summed[1]]),
    ]
    return fold(b, "or" if out.dtype == bool else "add", out, tuple(x.shape[a] for a in summed[0]), factors)


REDUCTIONS: dict[str, Callable[..., Array]] = {
    "dot_general": _dot,
    "reduce_sum": _reduction("add"),
    "reduce_prod": _reduction("mul"),
    **{f"reduce_{name}": _reduction(name) for name in ("max", "min", "and", "or", "xor")},
}
