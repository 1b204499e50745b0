"""One check: measure the errors, keep the best weights, and decide whether to go on."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ncjax.backend.layout import Layout
from ncjax.backend.trees import select, unwrap_keys, wrap_keys
from ncjax.stop import Check
from ncjax.training.job import Job
from ncjax.training.member import Member
from ncjax.training.status import Status
from ncjax.training.survey import Survey, survey

Flag = jax.Array | bool
_EXPLOSION = 1e6
_RISING_RANK = (Status.FINISHED, Status.STALLED, Status.STOPPED, Status.CONVERGED, Status.DIVERGED)


class Reading(NamedTuple):
    """What one check adds to the histories. With a leading axis of checks, it is the histories."""

    train_error: Any
    validation_error: Any
    records: Any


def check(job: Job, layout: Layout, member: Member, training: Survey) -> tuple[Member, Reading]:
    train_error, validation_error = training.error / job.train.size, None
    if job.validation is not None:
        held_out = survey(job.net, member.params, job.validation.whole, layout.check_products)
        validation_error = held_out.error / job.validation.size
    watched = train_error if validation_error is None else validation_error
    state = wrap_keys(member.state)
    seen = Check(
        job.net, member.params, state, member.epochs, train_error, validation_error, training.largest_miss
    )

    first_error = jnp.where(member.epochs == 0, train_error, member.first_error)
    finite = jnp.isfinite(train_error) & jnp.isfinite(watched)
    diverged = ~finite | (train_error > _EXPLOSION * jnp.maximum(first_error, 1))
    trends = tuple(
        each.observe(trend, train_error, watched) for each, trend in zip(job.criteria, member.trends)
    )
    member = member._replace(
        status=_status(job, seen, trends, diverged, _is_saturated(job, training)),
        first_error=first_error,
        trends=trends,
    )
    best = member._replace(best_params=member.params, best_epoch=member.epochs, best_error=watched)

    errors: tuple[Any, Any] = jax.tree.map(
        lambda error: jnp.where(diverged, jnp.inf, error), (train_error, validation_error)
    )
    records = job.record and unwrap_keys(jax.tree.map(jnp.asarray, job.record(seen)))
    return select(~diverged & (watched < member.best_error), best, member), Reading(*errors, records)


def _is_saturated(job: Job, training: Survey) -> Flag:
    """Whether every output stays at one of its bounds for all patterns."""
    if not any(map(math.isfinite, job.net.units[-1].bounds)):
        return False
    return jnp.abs(training.saturation).min() >= job.train.size


def _status(
    job: Job, seen: Check, trends: tuple[Any, ...], diverged: jax.Array, saturated: Flag
) -> jax.Array:
    """Saturation is only a suspicion of `STALLED`, which `history.as_run` settles."""
    finished = seen.epoch >= job.epochs
    endings = [
        (Status.FINISHED, finished),
        (Status.STALLED, finished & saturated),
        (Status.DIVERGED, diverged),
    ]
    for criterion, trend in zip(job.criteria, trends):
        endings.append(
            (Status.CONVERGED if criterion.converges else Status.STOPPED, criterion.is_met(seen, trend))
        )
    status = jnp.int32(Status.RUNNING.value)
    for ending, holds in sorted(endings, key=lambda pair: _RISING_RANK.index(pair[0])):
        status = jnp.where(holds, ending.value, status)
    return status
