"""All that changes during a run, and how it begins."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ncjax.arguments import random_key
from ncjax.backend.blocks import with_own_draws
from ncjax.backend.noise import Stream
from ncjax.backend.trees import cast_like, map_nodes, select, unwrap_keys
from ncjax.network.network import Params, as_params, init
from ncjax.rules.rule import Supplied
from ncjax.training.job import Job
from ncjax.training.run import Run, Status

_ORDER = 2**31
"""Folded into the key for the order of presentation, and the numbers after it for rules' noise. Small numbers
would repeat the draws that made the starting weights."""


class Member(NamedTuple):
    """A network in training. While it is `RUNNING`, any check that is due at `epochs` is still to come."""

    params: Params
    state: Any
    """The rule's state, with its keys unwrapped."""
    epochs: Any
    status: Any
    best_params: Params
    best_epoch: Any
    best_error: Any
    first_error: Any
    trends: tuple[Any, ...]


def start(job: Job, previous: Run | None) -> tuple[Member, Stream]:
    """The member before its first check, and the source of its orders of presentation."""
    member, order = with_own_draws(lambda: _fresh(job, previous), (job.key, job.rule))
    return member if previous is None else _resumed(job, member, previous), order


def _fresh(job: Job, previous: Run | None) -> tuple[Member, Stream]:
    params = job.params if previous is None else as_params(job.net, previous.last_params)
    params = init(job.key, job.net, job.init_scale) if params is None else params
    state = unwrap_keys(_supply(job, job.rule.init(params)))
    zero, infinity = jnp.zeros((), jnp.int32), jnp.full((), jnp.inf, job.dtype)
    trends = tuple(criterion.start(job.dtype) for criterion in job.criteria)
    member = Member(
        params, state, zero, zero + Status.RUNNING.value, params, zero, infinity, infinity, trends
    )
    order = Stream.of(jax.random.fold_in(job.key, np.uint32(_ORDER)) if job.shuffles else job.key)
    return cast_like(member, member), order  # A weak type would change in the loop.


def _supply(job: Job, state: Any) -> Any:
    tags = itertools.count(_ORDER + 1)
    updates = jnp.minimum(job.epochs, np.iinfo(np.int32).max // job.batches) * job.batches

    def fill(node: Supplied) -> Supplied:
        key = jax.random.fold_in(job.key, np.uint32(next(tags)))
        if node.key is not None:
            key = jax.random.fold_in(key, Stream.of(random_key(node.key)).bits(0))
        return Supplied(key, updates)

    return map_nodes(fill, state, Supplied)


def _resumed(job: Job, fresh: Member, run: Run) -> Member:
    # By its leaves, since the state of a run from a file may have lost its types.
    leaves, structure = jax.tree.flatten(fresh.state)
    state = jax.tree.leaves(unwrap_keys(run.state))
    if list(map(jnp.shape, state)) != list(map(jnp.shape, leaves)) or _kinds(run.state) != _kinds(
        fresh.state
    ):
        raise ValueError("The run to resume was made by another rule. To change rule, pass params= instead.")
    member = Member(
        fresh.params,
        jax.tree.unflatten(structure, state),
        run.epochs,
        jnp.where(run.status_code == Status.DIVERGED.value, run.status_code, fresh.status),
        run.params,
        run.best_epoch,
        run.best_error,
        run.train_error[0],
        _replay(job, fresh.trends, run),
    )
    return cast_like(member, fresh)


def _kinds(state: Any) -> set[type]:
    """The types of ncjax's own rule states in `state`."""
    own = jax.tree.leaves(state, is_leaf=lambda node: type(node).__module__.startswith("ncjax.rules"))
    return {type(node) for node in own if type(node).__module__.startswith("ncjax.rules")}


def _replay(job: Job, trends: tuple[Any, ...], run: Run) -> tuple[Any, ...]:
    """What the criteria would remember had they been there from the start."""
    watched = run.train_error if run.validation_error is None else run.validation_error

    def observe(trends: tuple[Any, ...], check: Any) -> tuple[Any, None]:
        number, *errors = check
        seen = tuple(criterion.observe(trend, *errors) for criterion, trend in zip(job.criteria, trends))
        return select(number < job.checks_before(run.epochs), seen, trends), None

    return lax.scan(observe, trends, (jnp.arange(len(watched), dtype=jnp.int32), run.train_error, watched))[0]
