"""The two programs that the host runs: one begins members, and one takes blocks of them through a stretch."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ncjax.backend.blocks import with_own_draws
from ncjax.backend.layout import Layout
from ncjax.backend.noise import Stream
from ncjax.backend.trees import take, wrap_keys
from ncjax.training.checks import Reading
from ncjax.training.job import Job, Own, vary
from ncjax.training.loop import Stretch, advance, reading_shapes
from ncjax.training.member import Member, start
from ncjax.training.run import Run


class Origins(NamedTuple):
    """What members start from, with members on the leading axis. `None` leaves it to the job."""

    seed: Any = None
    params: Any = None
    previous: Run | None = None


@jax.tree_util.register_static
class Form(NamedTuple):
    layout: Layout
    capacity: int
    """The checks whose readings one stretch can hold."""


def begin_members(job: Job, settings: Own, origins: Origins) -> tuple[Member, Stream, Reading]:
    """The readings are blank."""

    def one(settings: Own, origin: Origins) -> tuple[Member, Stream, Reading]:
        own = vary(job, settings)
        if origin.seed is not None:
            own = replace(own, key=with_own_draws(lambda: jax.random.fold_in(job.key, origin.seed), job.key))
        if origin.params is not None:
            own = replace(own, params=origin.params)
        member, order = start(own, wrap_keys(origin.previous))
        return member, order, jax.tree.map(jnp.zeros_like, reading_shapes(own, member))

    return jax.vmap(one, axis_size=1 if origins.seed is None else len(origins.seed))(settings, origins)


def advance_blocks(
    job: Job, form: Form, settings: Own, orders: Stream, members: Member, stretch: Stretch
) -> tuple[Member, Reading]:
    """The arrays lead with `(blocks, width)`, but `orders` with `(blocks,)` if each block shares one."""

    def one(settings: Own, order: Stream, member: Member) -> tuple[Member, Reading]:
        return advance(vary(job, settings), form.layout, member, order, stretch, form.capacity)

    def block(own: tuple[Own, Stream, Member]) -> tuple[Member, Reading]:
        if form.layout.width == 1:
            return take(one(*take(own, 0)), None)
        return jax.vmap(one, (0, 0 if orders.high.ndim == 2 else None, 0))(*own)

    return lax.map(block, (settings, orders, members))
