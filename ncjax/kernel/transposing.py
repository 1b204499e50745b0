"""Copies between a row for each member and a vector of members for each element, by shuffles."""

from ncjax.kernel.arithmetic import convert
from ncjax.kernel.arrays import Array, Buffer
from ncjax.kernel.builder import Builder
from ncjax.kernel.code import INT64, Index, Number, Position, index_of, ramp


def _has_rows(array: Array) -> bool:
    """Tell whether each member's elements are adjacent in memory, so that one load can fetch several."""
    return isinstance(array, Buffer) and array.varying and any(array.strides[a] == 1 for a in array.axes[-1:])


def copy(b: Builder, target: Buffer, source: Array) -> None:
    """Copy as `b.assign` does, but by shuffles if either side has a row for each member."""
    rows = target if _has_rows(target) else source
    if not (isinstance(rows, Buffer) and _has_rows(rows)) or rows.size < 3 or not b.is_hot(4 * rows.size):
        return b.assign((target, source))
    source = b.materialize_if_costly(source)  # A tile would repeat its code for every column.
    axis = rows.axes[-1]
    length = min(rows.shape[axis], b.lanes, 16)
    starts = [index_of(convert(b, number, INT64)) for number in b.scalars(b.emit_index(rows.origin))]

    def move(position: Position, first: Index) -> None:
        positions = [[*position[:axis], first + k, *position[axis + 1 :]] for k in range(length)]
        within = sum((i * stride for i, stride in zip(positions[0], rows.strides)), ramp(length))
        if rows is target:
            columns = [b.splat(b.at(source, each), b.lanes) for each in positions]
            for start, row in zip(starts, _transposed(b, columns)):
                b.store(rows.memory, start + within, row)
        else:
            loaded = [b.load(rows.memory, rows.dtype, start + within) for start in starts]
            for each, column in zip(positions, _transposed(b, loaded)):
                b.masked_store((target, each, column))

    def along(position: Position) -> None:
        """Move one row by tiles. The last overlaps the one before, so that all share their code."""

        def tile(i: Index, _: list[Number]) -> None:
            move(position, b.overlapping_start(i, length, rows.shape[axis]))

        b.loop(-(-rows.shape[axis] // length), tile)

    return b.for_each(rows.shape, rows.axes[:-1], False, along)


def _transposed(b: Builder, rows: list[Number]) -> list[Number]:
    height, width = len(rows), rows[0].count
    if height == 1:
        return b.scalars(rows[0])
    if width == 1:
        return [b.vector(rows)]
    tall, wide = (1 << (n - 1).bit_length() for n in (height, width))  # The filling is shuffled out again.
    rows = [b.shuffle(row, row, [k % width for k in range(wide)]) for row in rows]
    packed = _interleaved(b, [rows[k % height] for k in range(tall)], max(tall, wide))
    spots = [divmod(column * tall, packed[0].count) for column in range(width)]
    return [b.shuffle(packed[k], packed[k], range(first, first + height)) for k, first in spots]


def _interleaved(b: Builder, rows: list[Number], most: int) -> list[Number]:
    """Return the rows' elements, column after column, in vectors of at `most` that many."""
    if (half := len(rows) // 2) == 0:
        return rows
    found = []
    for x, y in zip(_interleaved(b, rows[:half], most), _interleaved(b, rows[half:], most)):
        picks = [
            side + first + k
            for first in range(0, x.count, half)
            for side in (0, x.count)
            for k in range(half)
        ]
        found += [b.shuffle(x, y, picks[first : first + most]) for first in range(0, len(picks), most)]
    return found
