"""Making batches from a whole set or from some of its rows, and measuring long ones in pieces."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from ncjax.data.sources import Source
from ncjax.kernel.vmap import kernelized
from ncjax.learner import Batch, Measure
from ncjax.noise import Noise, shuffled
from ncjax.training.job import Job

_PATTERNS, _KEYS = 2**31, 2**31 + 1
"""The branches of the noise for a stream's patterns, and for a learner's own draws."""
_CHECK_ORDER = 0x243F6A88, 0x85A308D3
"""Any fixed noise would do for the order of a check's batches. These are the first digits of π."""


def whole(job: Job, source: Source, noise: Noise, step: jax.Array) -> Batch:
    """Return a whole set as one batch. A stream draws it from the noise, as it is after `step` updates."""
    rows = jnp.arange(len(source), dtype=jnp.int32)
    return _batch(job, source.whole(noise.branch(_PATTERNS), step), rows, source.count, noise)


def chosen(job: Job, rows: jax.Array, real: ArrayLike | None, noise: Noise, step: jax.Array) -> Batch:
    """Return the training patterns in these rows. If only so many are `real`, the rest get no weight."""
    return _batch(job, job.train.rows(rows, noise.branch(_PATTERNS), step), rows, real, noise)


def _batch(job: Job, drawn: Batch, rows: jax.Array, real: ArrayLike | None, noise: Noise) -> Batch:
    weights = drawn.weights
    if real is not None:
        weights = drawn.weighted(jnp.arange(len(rows), dtype=jnp.int32) < real)
    keys = noise.branch(_KEYS).keys(rows) if job.trainee.draws else None
    return Batch(
        job.trainee.coded(drawn.patterns), None if weights is None else weights.astype(job.dtype), keys
    )


def over_full_batches(measure: Callable[[Batch], Measure], whole: Batch, batch_size: int | None) -> Measure:
    """Return the mean of `measure` over full batches of a set, in an order that is shuffled but fixed."""
    if batch_size is None or batch_size >= (size := whole.length):
        return measure(whole)
    count = -(-size // batch_size)
    positions = jnp.arange(count * batch_size, dtype=jnp.int32) % size
    order = shuffled(Noise(*map(jnp.uint32, _CHECK_ORDER)), positions, size).reshape(count, batch_size)

    def one(rows: jax.Array) -> Measure:
        return measure(
            jax.tree.map(lambda a: a.at[rows].get(mode="clip", wrap_negative_indices=False), whole)
        )

    total = _added_up(one, order)
    return total._replace(error=total.error / count)


def in_shares(measure: Callable[[Batch], Measure], batch: Batch, piece: int, shares: int) -> Measure:
    """Return `measure(batch)`. If there are several `shares`, they are the members of a kernel."""
    if shares == 1:
        return _in_pieces(measure, batch, piece)
    length = -(-batch.length // shares)
    one = kernelized(lambda first: _in_pieces(measure, _part(batch, first, length), piece))
    each = jax.vmap(one)(jnp.arange(0, batch.length, length, dtype=jnp.int32))
    largest = jax.tree.map(jnp.max, each.largest_miss)
    return jax.tree.map(lambda a: a.sum(0), each)._replace(largest_miss=largest)


def _in_pieces(measure: Callable[[Batch], Measure], batch: Batch, most: int) -> Measure:
    """Return `measure(batch)`, computed a piece at a time, which bounds the memory of the activities."""
    if (size := batch.length) <= 2 * most:
        return measure(batch)
    length = _piece_length(size, most)
    firsts = jnp.arange(0, size, length, dtype=jnp.int32)
    return _added_up(lambda first: measure(_part(batch, first, length)), firsts)


def _part(batch: Batch, first: jax.Array, length: int) -> Batch:
    """Return so many patterns from `first` on. The last part is filled with earlier ones, of weight 0."""
    start = jnp.minimum(first, batch.length - length)
    part = jax.tree.map(
        lambda a: lax.dynamic_slice_in_dim(a, start, length, allow_negative_indices=False), batch
    )
    if batch.length % length == 0:
        return part
    return part._replace(weights=part.weighted(start + jnp.arange(length, dtype=jnp.int32) >= first))


def _added_up(measure: Callable[[jax.Array], Measure], arguments: jax.Array) -> Measure:
    """Add up the measures for the rows of `arguments`. Of the largest misses, the largest is kept."""
    measure = jax.jit(measure)  # So that it is traced only once.

    def add(so_far: Measure, argument: jax.Array) -> tuple[Measure, None]:
        new = measure(argument)
        largest = jax.tree.map(jnp.maximum, so_far.largest_miss, new.largest_miss)
        return jax.tree.map(jnp.add, so_far, new)._replace(largest_miss=largest), None

    return lax.scan(add, jax.tree.map(jnp.zeros_like, jax.eval_shape(measure, arguments[0])), arguments)[0]


def _piece_length(size: int, most: int) -> int:
    """Return a round number, which fills vectors, or an even share, which leaves little to overlap."""
    even = -(-size // -(-size // most))
    return next((n for n in (most, most // 2) if size % n == 0), most if size > 10 * most else even)
