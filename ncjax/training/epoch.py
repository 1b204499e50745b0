"""One epoch: every pattern once, a batch at a time."""

import jax
import jax.numpy as jnp

from ncjax.backend.layout import Layout
from ncjax.backend.loops import repeat, row
from ncjax.backend.noise import Stream, shuffled
from ncjax.training.job import Job
from ncjax.training.survey import Survey
from ncjax.training.update import Learner, update

_SPAN = 2**12
"""The most patterns whose order is drawn at once, so that its memory does not grow with the data."""


def epoch(job: Job, layout: Layout, learner: Learner, order: Stream, known: Survey | None) -> Learner:
    """Present the patterns in the stream's order. `known` may be a survey of the whole set."""
    if job.batches == 1:
        return update(job, layout, learner, job.train.whole, job.train.size, known)
    length = -(-job.batches // -(-job.train.size // _SPAN))
    if length == job.batches:
        return _present(job, layout, learner, order, jnp.int32(0), length)

    def span(i: jax.Array, learner: Learner) -> Learner:
        return _present(job, layout, learner, order, i * length, length)

    return repeat(span, 0, -(-job.batches // length), learner, fused=layout.fused_checks)


def _present(
    job: Job, layout: Layout, learner: Learner, order: Stream, first: jax.Array, length: int
) -> Learner:
    """Learn from `length` of the epoch's batches, from number `first` on."""
    patterns, size = job.train.size, job.batch_size
    places = layout.places(size)
    # A batch is filled up with repeats of its last pattern, which a mask cancels.
    rows = jnp.minimum(first * size + jnp.arange(length * size, dtype=jnp.int32), patterns - 1)
    rows = (shuffled(order, rows, patterns, layout.tuned) if job.shuffle else rows).reshape(length, size)
    rows = jnp.pad(rows, ((0, 0), (0, places - size)), "edge")

    def learn(i: jax.Array, learner: Learner) -> Learner:
        batch = job.train.batch(row(rows, i), layout)
        if patterns % size == 0 and places == size:
            return update(job, layout, learner, batch, size)
        present = jnp.minimum(size, patterns - (first + i) * size).astype(job.dtype)
        mask = (jnp.arange(places, dtype=job.dtype) < present).astype(job.dtype)
        return update(job, layout, learner, batch._replace(mask=mask), present)

    return repeat(learn, 0, jnp.minimum(length, job.batches - first), learner, fused=layout.fused_updates)
