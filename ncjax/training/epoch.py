"""One epoch: every pattern once, a batch at a time."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from ncjax.data.sources import Table
from ncjax.learner import Batch
from ncjax.noise import Noise, shuffled
from ncjax.training import batches
from ncjax.training.job import Job
from ncjax.training.update import Progress, update
from ncjax.trees import take

_SPAN, _STREAM_SPAN = 2**12, 2**6
"""The most patterns whose order is drawn at once, or that are themselves, so that memory is bounded."""


def epoch(job: Job, progress: Progress, now: jax.Array, noise: Noise) -> Progress:
    if job.learns_by_epoch:
        return update(job, progress, now, batches.whole(job, job.train, noise))
    span = max(_SPAN if isinstance(job.train, Table) else _STREAM_SPAN, job.batch_size)
    most_batches = -(-len(job.train) // job.batch_size)
    spans = -(-most_batches // (span // job.batch_size))
    present = partial(_present, job, now, noise, -(-most_batches // spans))
    # In reverse mode, every loop copies what those inside it keep.
    return present(0, progress) if spans == 1 else lax.fori_loop(0, spans, present, progress)


def _present(
    job: Job, now: jax.Array, noise: Noise, length: int, span: ArrayLike, progress: Progress
) -> Progress:
    """Learn from `length` batches. A short one is filled up with repeats of its last pattern."""
    first, size = jnp.int32(span) * length, job.train.size
    rows = jnp.minimum(
        first * job.batch_size + jnp.arange(length * job.batch_size, dtype=jnp.int32), size - 1
    )
    if isinstance(job.train, Table):
        order = shuffled(noise, rows, size) if job.shuffle else rows
        batch = lambda i: _batch(job, order.reshape(length, -1)[i], first + i, noise)  # noqa: E731
    else:  # Drawn together, they fill vectors.
        numbers = first + jnp.arange(length, dtype=jnp.int32)
        batch = partial(take, jax.vmap(partial(_batch, job, noise=noise))(rows.reshape(length, -1), numbers))

    def learn(i: jax.Array, progress: Progress) -> Progress:
        return update(job, progress, now * job.batches + first + i, batch(i))

    def learn_if_any(i: jax.Array, progress: Progress) -> Progress:
        return lax.cond(first + i < job.batches, partial(learn, i), lambda same: same, progress)

    if job.train.count is not None:
        return lax.fori_loop(0, jnp.minimum(length, job.batches - first), learn, progress)
    # Only a loop of a fixed length has a reverse pass.
    return lax.fori_loop(0, length, learn_if_any if job.batches % length else learn, progress)


def first_batch(job: Job, noise: Noise) -> Batch:
    """One in the form of all the job's batches."""
    if job.learns_by_epoch:
        return batches.whole(job, job.train, noise)
    return _batch(job, jnp.arange(job.batch_size, dtype=jnp.int32), 0, noise)


def _batch(job: Job, rows: jax.Array, number: ArrayLike, noise: Noise) -> Batch:
    is_full = job.batch_size == 1 or (job.train.count is None and len(job.train) % job.batch_size == 0)
    return batches.chosen(job, rows, None if is_full else job.train.size - number * job.batch_size, noise)
