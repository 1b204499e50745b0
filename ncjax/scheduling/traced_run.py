"""A whole run as one traced computation, for `train` inside a user's `jit`, `vmap` or `grad`."""

from copy import replace
from functools import partial

import jax
import jax.numpy as jnp

from ncjax.learner import Form
from ncjax.noise import Noise
from ncjax.results.run import Run
from ncjax.scheduling.runs import (
    as_member,
    as_run,
    has_other_batches,
    held,
    like_history,
    not_past_the_end,
    revived,
    started_from,
    where_checks,
)
from ncjax.training.checks import Reading
from ncjax.training.derivatives import differentiable, only_forward
from ncjax.training.job import Job
from ncjax.training.loop import Chunk, advance, begun, in_kernel
from ncjax.training.member import Member
from ncjax.training.schedule import Schedule
from ncjax.trees import cast_like, is_traced, unwrap_keys, wrap_keys


def traced_run(job: Job, schedule: Schedule, form: Form, previous: Run | None, start: Run | None) -> Run:
    """Train one member in a single chunk. Each `vmap` around this adds members to the same kernel."""
    member, noise = begun(job)
    if start is not None:
        member = wrap_keys(started_from(start, member, form))
    chunk = Chunk.of(schedule, 0, schedule.length, schedule.checks)
    if previous is not None:
        # NumPy reads a run that the trace closes over, but arithmetic on its JAX arrays would make tracers.
        previous = jax.tree.map(lambda a: a if is_traced(a) else jax.device_get(a), previous)
        member, old = as_member(previous, member, schedule, form)
        if is_traced(previous.time) and previous.schedule.length > schedule.length:
            # The run may have stopped early enough, which only its values can tell, once they are known.
            check = partial(not_past_the_end, schedule)
            like = jax.ShapeDtypeStruct(member.time.shape, member.time.dtype)
            member = member._replace(
                time=jax.pure_callback(check, like, member.time, vmap_method="expand_dims")
            )
        done = schedule.before(member.time)
        member = _reminded(job, revived(wrap_keys(member)), old, jnp.asarray(done))
        # It goes on from its own time, in the interval that began with its last check.
        times = jnp.maximum(chunk.times, member.time)
        chunk = Chunk(times, jnp.maximum(done - 1, 0), chunk.stop, starts_with_check=done == 0)
    results = in_kernel(partial(_to_the_end, schedule), job, member, noise, chunk)
    ended, history = only_forward(results) if job.criteria else results
    if previous is not None:
        checks = jnp.arange(schedule.checks, dtype=jnp.int32)
        old = jax.tree.map(lambda rows: jnp.take(rows, checks, 0, mode="clip"), like_history(old, history, 1))
        is_new = (checks >= done) & member.is_running
        history = jax.tree.map(lambda new, old: where_checks(is_new, new, old), history, old)
    run = as_run(ended, history, schedule, form)
    if previous is not None and has_other_batches(job, previous):
        return replace(run, steps=None, best_step=None, steps_per_epoch=None)
    return run


def _to_the_end(
    schedule: Schedule, job: Job, member: Member, noise: Noise, chunk: Chunk
) -> tuple[Member, Reading]:
    """Run the loop, and fill the history of a member that ends early with its last reading."""
    loop = advance if job.criteria else differentiable(schedule)
    ended, history = unwrap_keys(loop(job, member, noise, chunk))
    return ended, jax.tree.map(lambda rows: held(rows, schedule.before(ended.time)), history)


def _reminded(job: Job, member: Member, history: Reading, checks: jax.Array) -> Member:
    """Return the member with criteria that remember the first `checks` of its history."""
    trends = tuple(
        trend and cast_like(criterion.replay(*history.errors, checks), trend)
        for criterion, trend in zip(job.criteria, member.trends)
    )
    return member._replace(trends=trends)
