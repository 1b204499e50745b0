"""Patterns in the shapes that the loop takes: the whole set, pieces of it, and an epoch's batches."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ncjax.backend.jaxprs import is_traced
from ncjax.backend.layout import PIECE, Layout
from ncjax.backend.loops import row
from ncjax.backend.xla import LANES, after
from ncjax.network.passes import Batch

T = TypeVar("T")


class Patterns(NamedTuple):
    """A set twice over: by rows, to draw batches from, and as one `Batch`."""

    x: Any
    d: Any
    whole: Batch

    @classmethod
    def of(cls, x: Any, d: Any) -> "Patterns":
        xp = jnp if is_traced((x, d)) else np
        x, d = xp.asarray(x), xp.asarray(d)
        # Whole registers are faster. A large set gets them from its pieces, without a further copy.
        size = -(-len(x) // LANES) * LANES if 2 * LANES < len(x) <= PIECE else len(x)
        return cls(x, d, widened(Batch(x.T, d.T), size))

    @property
    def size(self) -> int:
        return len(self.x)

    def filled(self, layout: Layout) -> "Patterns":
        """With the whole set in as many places as suit the layout."""
        return self._replace(whole=widened(self.whole, layout.places(min(self.size, PIECE))))

    def batch(self, rows: jax.Array, layout: Layout) -> Batch:
        """The patterns in these rows."""
        hold = layout.update_products.hold
        if not layout.fused_updates:  # The matrix library reads a transposed operand at no cost.
            return Batch(hold(_gather(self.x, rows)).T, hold(_gather(self.d, rows).T))
        x = hold(_gather(self.x, rows).T)
        return Batch(x, hold(_gather(self.d, after(x, rows)).T))


def widened(batch: Batch, size: int) -> Batch:
    """The batch with its last pattern repeated, and masked, until there are at least `size`."""
    xp, present = jnp if is_traced(batch) else np, batch.x.shape[1]
    if present >= size:
        return batch
    x, d = (xp.pad(a, ((0, 0), (0, size - present)), "edge") for a in (batch.x, batch.d))
    mask = xp.ones(present, x.dtype) if batch.mask is None else batch.mask
    return Batch(x, d, xp.pad(mask, (0, size - present)))


def _gather(table: Any, rows: jax.Array) -> jax.Array:
    if len(rows) == 1:
        return row(table, rows[0])[None]
    return jnp.asarray(table).at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)


def in_pieces(measure: Callable[[Batch], T], batch: Batch, combine: Callable[[T, T], T]) -> T:
    """`measure(batch)`, taken a piece at a time and combined from zero, if the batch is large."""
    size = batch.x.shape[1]
    if size <= PIECE:
        return measure(batch)
    length = -(-size // (-(-size // PIECE) * LANES)) * LANES

    def one(first: jax.Array) -> T:
        start = jnp.minimum(first, size - length)  # The last piece overlaps the one before.
        piece = jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, length, -1), batch)
        if size % length == 0:
            return measure(piece)
        fresh = (start + jnp.arange(length, dtype=jnp.int32) >= first).astype(batch.x.dtype)
        return measure(piece._replace(mask=fresh if piece.mask is None else fresh * piece.mask))

    firsts = jnp.arange(0, size, length, dtype=jnp.int32)
    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(one, firsts[0]))
    return lax.scan(lambda so_far, first: (combine(so_far, one(first)), None), zero, firsts)[0]
