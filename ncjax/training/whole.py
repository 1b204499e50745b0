"""A whole run as one traced computation, for `train` inside a user's `jit`, `vmap` or `grad`."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from ncjax.learner import Form
from ncjax.training.checks import Reading
from ncjax.training.derivatives import differentiable, only_forward
from ncjax.training.job import Job
from ncjax.training.loop import Stretch, advance, begun, in_kernel
from ncjax.training.member import Member
from ncjax.training.resuming import as_member, as_run, held, like_history, replayed, revived, where_checks
from ncjax.training.run import Run
from ncjax.training.schedule import Schedule
from ncjax.trees import unwrap_keys, wrap_keys


def whole_run(job: Job, schedule: Schedule, form: Form, previous: Run | None) -> Run:
    member, noise = begun(job)
    stretch = Stretch.of(schedule, 0, schedule.epochs, schedule.checks)
    if previous is not None:
        member, old = as_member(previous, member, schedule, form)
        done = schedule.before(member.epochs)
        member = _reminded(job, revived(wrap_keys(member)), jnp.asarray(old.errors), done)
        stretch = stretch._replace(first=jnp.maximum(done - 1, 0))
    results = in_kernel(partial(_to_the_end, schedule), job, member, noise, stretch)
    ended, history = only_forward(results) if job.criteria else results
    if previous is not None:
        checks = jnp.arange(schedule.checks, dtype=jnp.int32)
        old = jax.tree.map(lambda rows: jnp.take(rows, checks, 0, mode="clip"), like_history(old, history, 1))
        is_new = (checks >= done) & member.is_running
        history = jax.tree.map(lambda new, old: where_checks(is_new, new, old), history, old)
    return as_run(ended, history, schedule, form)


def _to_the_end(schedule: Schedule, job: Job, *rest: Any) -> tuple[Member, Reading]:
    """A member that ends early repeats its last reading."""
    ended, history = unwrap_keys((advance if job.criteria else differentiable(schedule))(job, *rest))
    return ended, jax.tree.map(lambda rows: held(rows, schedule.before(ended.epochs)), history)


def _reminded(job: Job, member: Member, errors: jax.Array, checks: jax.Array) -> Member:
    """With criteria that remember the checks so far."""
    pairs = zip(job.criteria, member.trends)
    trends = tuple(t and replayed(t, c.strip, errors[0], errors[1], checks) for c, t in pairs)
    return member._replace(trends=trends)
