"""Reading and writing at indices that come from data. Every such index is clamped, whatever the mode."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jax.lax import GatherScatterMode as Mode

from ncjax.kernel import transposing
from ncjax.kernel.arithmetic import all_of, clamped, compute, select
from ncjax.kernel.arrays import Array, Buffer, elsewhere
from ncjax.kernel.builder import Builder
from ncjax.kernel.code import Index, Number, Place, constant
from ncjax.kernel.program import Program, Shape, Value
from ncjax.kernel.views import along, view

if TYPE_CHECKING:
    from ncjax.kernel.scope import Scope


def _starts(b: Builder, shape: Shape, sizes: Shape, starts: Sequence[Array]) -> Place:
    return [clamped(b, b.at(start, ()), n - size)[0] for start, n, size in zip(starts, shape, sizes)]


def dynamic_slice(b: Builder, out: Value, x: Array, *starts: Array, slice_sizes: Shape) -> Array:
    piece = view(b, x, out.shape, along(range(len(out.shape))), _starts(b, x.shape, out.shape, starts))
    if not any(start.varying for start in starts):
        return piece
    result = b.buffer(out.shape, out.dtype, True)  # Members read different places, which is worth doing once.
    transposing.copy(b, result, piece)
    return result


def dynamic_update_slice(scope: "Scope", outs: Sequence[Value]) -> list[Array]:
    b, x = scope.b, scope.claim(0, any(operand.varying for operand in scope.operands))
    part, *starts = scope.operands[1:]
    b.assign((b.part(x, _starts(b, x.shape, part.shape, starts), part.shape), part))
    return [x]


class _Windows:
    """The windows of an array that a gather or scatter pairs with a batch of indices, by StableHLO's rules."""

    def __init__(
        self, b: Builder, shape: Shape, indices: Array, numbers: Sequence[Shape], other: Shape
    ) -> None:
        self.window_axes, dropped, self._indexed, self._batched, self._batching = numbers
        self.batch_axes = [a for a in range(len(other)) if a not in self.window_axes]
        self.axes = [a for a in range(len(shape)) if a not in (*dropped, *self._batched)]
        self.shape, self.batch = (
            tuple(other[a] for a in axes) for axes in (self.window_axes, self.batch_axes)
        )
        self._room = [n - dict(zip(self.axes, self.shape)).get(a, 1) for a, n in enumerate(shape)]
        self._b, self._indices = b, indices

    def locate(self, batch: Place) -> tuple[list[Index], Number]:
        """Where the window begins, and whether it was in range without clamping."""
        b, flags = self._b, []
        starts: list[Index] = [0] * len(self._room)
        for k, axis in enumerate(self._indexed):
            starts[axis], inside = clamped(b, b.at(self._indices, [*batch, k]), self._room[axis])
            flags.append(inside)
        for axis, source in zip(self._batched, self._batching):
            starts[axis] = batch[source]
        return starts, all_of(b, flags)

    def of(self, x: Array, starts: Place) -> Any:
        return view(self._b, x, self.shape, along(self.axes), starts)

    def beside(self, other: Array, batch: Place) -> Any:
        """The piece of the gather's result, or of the scatter's updates, that belongs to one window."""
        starts = [dict(zip(self.batch_axes, batch)).get(a, 0) for a in range(len(other.shape))]
        return view(self._b, other, self.shape, along(self.window_axes), starts)

    def each(self, body: Any) -> None:
        self._b.each(
            self.batch, range(len(self.batch)), False, lambda batch: body(batch, *self.locate(batch))
        )


def gather(
    b: Builder,
    out: Value,
    x: Array,
    indices: Array,
    *,
    dimension_numbers: Any,
    slice_sizes: Shape,
    mode: Mode,
    fill_value: Any = 0,
) -> Array:
    x, indices = b.cheap(x) if 2 * out.size > x.size else x, b.cheap(indices, 3 * (out.size == indices.size))
    windows, varying = (
        _Windows(b, x.shape, indices, dimension_numbers, out.shape),
        x.varying or indices.varying,
    )

    def filled(window: Array, inside: Number, place: Place) -> Number:
        number = b.at(window, place)
        return (
            select(b, inside, number, constant(fill_value, out.dtype))
            if mode == Mode.FILL_OR_DROP
            else number
        )

    def element(place: Place) -> Number:
        starts, inside = windows.locate([place[a] for a in windows.batch_axes])
        return filled(windows.of(x, starts), inside, [place[a] for a in windows.window_axes])

    def copy(batch: Place, starts: Place, inside: Number) -> None:
        transposing.copy(b, target := windows.beside(result, batch), windows.of(x, starts))
        if mode == Mode.FILL_OR_DROP:
            b.assign(
                (target, Array(target.shape, out.dtype, True, lambda place: filled(target, inside, place)))
            )

    if indices.varying and not x.varying:  # Each member's own rows of a shared table.
        result = b.buffer(out.shape, out.dtype, True)
        windows.each(copy)
        return result
    sources = dict(zip(windows.window_axes, windows.axes))
    friction = [x.friction[sources[a]] if a in sources else 1 for a in range(len(out.shape))]
    cost, depth = x.cost + indices.cost + (20 if indices.varying else 2), 2 + max(x.depth, indices.depth)
    return Array(out.shape, out.dtype, varying, element, cost, depth, elsewhere(x, indices), friction)


def scatter(
    scope: "Scope",
    outs: Sequence[Value],
    *,
    dimension_numbers: Any,
    mode: Mode,
    update_jaxpr: Program | None = None,
) -> list[Array]:
    """One window after another, so that the last of equal indices wins, as it does in XLA on a CPU."""
    b, x = scope.b, scope.claim(0, any(operand.varying for operand in scope.operands))
    indices, updates = scope.operands[1:]
    windows = _Windows(b, x.shape, indices, dimension_numbers, updates.shape)
    updates = b.cheap(updates, 2) if windows.batch and not updates.varying else updates

    def update(batch: Place, starts: Place, inside: Number) -> None:
        target: Buffer = windows.of(x, starts)
        given = windows.beside(updates, batch)

        def element(place: Place) -> Number:
            old, new = b.at(target, place), b.at(given, place)
            new = compute(b, old, new, body=update_jaxpr) if update_jaxpr else new
            return new if mode == Mode.CLIP else select(b, inside, new, old)

        b.assign((target, Array(target.shape, x.dtype, x.varying, element)))

    if updates.size:
        windows.each(update)
    return [x]
