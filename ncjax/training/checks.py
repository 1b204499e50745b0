"""One check: measure the errors, keep the best weights, and decide whether to go on."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ncjax.batch_learner import BatchTrainee
from ncjax.learner import Batch, Measure
from ncjax.noise import Noise
from ncjax.rules.foreign import answer
from ncjax.stop import Check
from ncjax.training import batches
from ncjax.training.job import Job
from ncjax.training.member import Best, Member, Trends
from ncjax.training.status import Status
from ncjax.trees import Tree, select

_EXPLOSION = 1e6
_TRAINING, _VALIDATION = 2**31 + 2, 2**31 + 3
"""The branches of a member's noise for its checks. Those below 2³¹ are its epochs'."""


class Reading(NamedTuple):
    """What one check adds to the histories. With a leading axis of checks, it is the histories."""

    train_error: Any
    validation_error: Any
    records: Tree

    @property
    def errors(self) -> tuple[Any, Any]:
        """The training error, and the one that criteria watch: the validation error, if there is one."""
        return self.train_error, self.train_error if self.validation_error is None else self.validation_error


class Sets(NamedTuple):
    """What every check measures: the whole sets, with one fixed draw of all that is random in them."""

    train: Batch
    validation: Batch | None

    @classmethod
    def of(cls, job: Job, noise: Noise, step: jax.Array) -> Sets:
        """Return the sets after `step` updates, which matters only to a stream that drifts."""
        train = batches.whole(job, job.train, noise.branch(_TRAINING), step)
        if job.validation is None:
            return cls(train, None)
        return cls(train, batches.whole(job, job.validation, noise.branch(_VALIDATION), step))


def check(
    job: Job, sets: Sets, member: Member, now: jax.Array, with_gradient: bool, targets_differ: ArrayLike
) -> tuple[Member, Reading, Measure]:
    """Return the member after a check, the reading, and what the pass through the training set found."""
    seen, found = _measured(job, sets, member, now, with_gradient)
    train_error, watched = Reading(seen.train_error, seen.validation_error, None).errors
    first = jnp.where(now == 0, train_error, member.first_error)
    lowest = jnp.where(train_error < member.lowest_error, train_error, member.lowest_error)
    has_exploded = train_error > _EXPLOSION * jnp.maximum(jnp.abs(first), 1)
    diverged = ~jnp.isfinite(train_error + watched) | has_exploded
    is_stuck = targets_differ & job.trainee.is_saturated(found, sets.train)
    stalled = (now > 0) & ((lowest >= first) | is_stuck)
    trends = tuple(t and t.after(c.strip, train_error, watched) for c, t in zip(job.criteria, member.trends))
    is_best = ~diverged & (watched < member.best.error)
    best = Best(seen.params[0], member.carried if job.trainee.has_state else None, now, watched)
    member = member._replace(
        status=_status(job, seen, trends, now >= job.length, diverged, stalled),
        best=select(is_best, best, member.best),
        first_error=first,
        lowest_error=lowest,
        trends=trends,
    )
    errors = jax.tree.map(lambda e: jnp.where(diverged, jnp.inf, e), (train_error, seen.validation_error))
    return (
        member,
        Reading(errors[0], errors[1], job.record and jax.tree.map(jnp.asarray, job.record(seen))),
        found,
    )


def _measured(
    job: Job, sets: Sets, member: Member, now: jax.Array, with_gradient: bool
) -> tuple[Check, Measure]:
    """Measure both sets. The `Check` is in training's form, which a user's function was traced to convert."""
    params, step = answer(member.state, member.last_params), job.steps_at(now)
    trainee = job.trainee.at(step, member.carried)

    def measured(whole: Batch, with_gradient: bool) -> tuple[jax.Array, Measure]:
        """Return a set's error per pattern, and all that the pass found."""
        measure = partial(trainee.measure, params, with_gradient=with_gradient, checking=True)
        if isinstance(trainee, BatchTrainee):
            found = batches.over_full_batches(measure, whole, trainee.batch_size)
            return found.error, found
        found = batches.in_shares(measure, whole, job.piece, job.shares)
        return found.error / whole.total_weight, found

    train_error, found = measured(sets.train, with_gradient)
    errors = train_error, sets.validation and measured(sets.validation, False)[0], found.largest_miss
    return Check(
        trainee, (params, member.carried), member.state, job.epochs_at(now), *errors, *sets, step
    ), found


def _status(
    job: Job, seen: Check, trends: Trends, finished: jax.Array, diverged: jax.Array, stalled: jax.Array
) -> jax.Array:
    """Return the member's status. Each ending outranks those that are listed before it."""
    endings = [(Status.FINISHED, finished), (Status.STALLED, finished & stalled)]
    for criterion, trend in sorted(zip(job.criteria, trends), key=lambda pair: pair[0].converges):
        endings.append(
            (Status.CONVERGED if criterion.converges else Status.STOPPED, criterion.is_met(seen, trend))
        )
    status = jnp.int32(Status.RUNNING.value)
    for ending, holds in [*endings, (Status.DIVERGED, diverged)]:
        status = jnp.where(holds, ending.value, status)
    return status
