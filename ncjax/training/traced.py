"""A whole run as one traced computation, for `train` inside a user's `jit` or `vmap`."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from ncjax.backend.blocks import in_blocks
from ncjax.backend.layout import choose, is_tuned
from ncjax.training.checks import Reading
from ncjax.training.history import as_run, history_of, where_checks
from ncjax.training.job import Job
from ncjax.training.loop import Stretch, advance
from ncjax.training.member import Member, start
from ncjax.training.planning import shape_of
from ncjax.training.run import Run, Status
from ncjax.training.sealing import sealed_rule


def traced_run(job: Job, previous: Run | None) -> Run:
    job = replace(job, rule=sealed_rule(job, job.rule))
    fresh, order = start(job, previous)
    skip = 0 if previous is None else fresh.epochs // job.check_every

    def through(tuned: bool) -> tuple[Member, Reading]:
        shape, whole = shape_of(job, fresh), Stretch(0, jnp.asarray(job.epochs), 0.0)
        return in_blocks(
            lambda layout: advance(job, layout, fresh, order, whole, job.checks, skip),
            lambda members: choose(shape, members, 2**30 if tuned else 2**62, tuned, traced=True),
            job.shuffles,
        )

    # The platform is unknown until lowering, which keeps just one of the two.
    member, history = lax.platform_dependent(
        cpu=partial(through, is_tuned("cpu")), default=partial(through, False)
    )
    checks, last = jnp.arange(job.checks, dtype=jnp.int32), job.checks_before(member.epochs)
    if previous is not None:
        made = (checks >= job.checks_before(fresh.epochs)) & (fresh.status == Status.RUNNING.value)
        old = jax.tree.map(lambda rows: jnp.take(rows, checks, 0, mode="clip"), history_of(previous, history))
        history = jax.tree.map(partial(where_checks, jnp, made), history, old)
    history = jax.tree.map(lambda rows: where_checks(jnp, checks <= last, rows, rows[last][None]), history)
    return as_run(job, member, history)
