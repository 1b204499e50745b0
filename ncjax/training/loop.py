"""The training loop, for one member. `train` and `sweep` both run it, and `vmap` makes blocks of it."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ncjax.backend.layout import Layout
from ncjax.backend.loops import repeat, with_row
from ncjax.backend.noise import Stream
from ncjax.backend.trees import select
from ncjax.rules.foreign import answer, probes
from ncjax.training.checks import Reading, check
from ncjax.training.epoch import epoch
from ncjax.training.job import Job
from ncjax.training.member import Member
from ncjax.training.run import Status
from ncjax.training.survey import Survey, survey


class Stretch(NamedTuple):
    """Epochs `begin` to `end`. It ends at a check if `quorum` or less of the members are running."""

    begin: Any
    end: Any
    quorum: Any


def advance(
    job: Job, layout: Layout, member: Member, order: Stream, stretch: Stretch, capacity: int, skip: Any = 0
) -> tuple[Member, Reading]:
    """Check and train through a stretch. The readings start with the check at or before its beginning.

    A member acts only when the loop is at its own epoch, so one that is ahead of its block waits for it.
    Intervals between checks before number `skip` are passed over.
    """
    job = replace(job, train=job.train.filled(layout))
    every, first = job.check_every, stretch.begin // job.check_every
    # Then the check's forward pass serves the update too.
    one_pass = every == 1 and job.batches == 1 and not probes(member.state)

    def learn(now: jax.Array, member: Member, known: Survey | None = None) -> Member:
        params, state = epoch(job, layout, (member.params, member.state), order.branch(now), known)
        trained = member._replace(params=params, state=state, epochs=member.epochs + 1)
        return select(_is_at(now, member), trained, member)

    def interval(i: jax.Array, carry: tuple[Member, Reading]) -> tuple[Member, Reading]:
        (member, history), now = carry, jnp.minimum(i * every, job.epochs)
        judged = member._replace(params=answer(member.state, member.params))
        training = survey(
            job.net, judged.params, job.train.whole, layout.check_products, with_gradient=one_pass
        )
        checked, reading = check(job, layout, judged, training)
        is_due = now >= stretch.begin  # Otherwise the stretch before this one made the check.
        member = select(is_due & _is_at(now, member), checked._replace(params=member.params), member)
        history = jax.tree.map(lambda rows, value: with_row(rows, i - first, value), history, reading)
        if one_pass:
            return learn(now, member, training), history
        epochs = jnp.maximum(now, stretch.begin), now + jnp.minimum(every, stretch.end - now)
        return repeat(learn, *epochs, member, fused=layout.fused_checks), history

    def wanted(i: jax.Array, carry: tuple[Member, Reading]) -> jax.Array:
        return _running(carry[0]) | (i * every < stretch.begin)

    history = jax.tree.map(lambda a: jnp.zeros((capacity, *a.shape), a.dtype), reading_shapes(job, member))
    stop = job.checks_before(stretch.end) + jnp.int32(stretch.end == job.epochs)
    early_exit = dict(wanted=wanted, quorum=stretch.quorum)
    return repeat(
        interval, jnp.maximum(first, skip), stop, (member, history), fused=layout.fused_checks, **early_exit
    )


def _running(member: Member) -> jax.Array:
    return member.status == Status.RUNNING.value


def _is_at(now: jax.Array, member: Member) -> jax.Array:
    return _running(member) & (member.epochs == now)


def reading_shapes(job: Job, member: Member) -> Reading:
    plain = Layout(1)
    return jax.eval_shape(
        lambda: check(
            job, plain, member, survey(job.net, member.params, job.train.whole, plain.check_products)
        )[1]
    )
