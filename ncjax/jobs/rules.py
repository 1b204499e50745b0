"""A rule as a pytree whose leaves are its numbers, so that members with other numbers share a program."""

from dataclasses import dataclass, field
from functools import partial
from typing import cast

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from ncjax.jobs.data import pattern_of
from ncjax.jobs.examples import COUNT, NOISE, shaped, state_shapes
from ncjax.learner import Patterns, Shapes
from ncjax.network.trainee import NetworkTrainee
from ncjax.noise import Noise
from ncjax.rules import foreign
from ncjax.rules.rule import Rule, Supplied
from ncjax.tracing.functions import TracedFunction
from ncjax.training.epoch import first_batch
from ncjax.training.job import Job
from ncjax.training.update import BatchError
from ncjax.trees import STATIC, Tree


def is_rule(rule: object) -> bool:
    """Return whether this is an optax transform, and not a function that makes one."""
    return hasattr(rule, "init") and hasattr(rule, "update")


def as_rule(rule: object) -> Rule:
    """Return the rule, or raise if it is none."""
    if not is_rule(rule):
        raise TypeError(f"A rule is an optax transform, such as nc.momentum(0.1), not {rule!r}.")
    return cast(Rule, rule)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TracedRule:
    """A rule from optax or from the user. Its `step` takes a `value_fn` only if the rule calls that."""

    init: TracedFunction
    step: TracedFunction
    batch_positions: range = field(metadata=STATIC)
    """Where the batch and its weights stand among the leaves of `step`'s arguments."""

    @property
    def reads_patterns(self) -> bool:
        """Whether the rule goes through the batch itself, or has `value_fn` do so."""
        return self.step.reads(range(self.batch_positions.start, self.step.arity))

    def update(self, grads: Tree, state: Tree, params: Tree, **extra: Tree) -> Tree:
        """Return the changes and the new state, as an optax transform does."""
        value_fn = extra["value_fn"] if self.step.arity > self.batch_positions.stop else None
        return self.step(grads, state, params, extra["value"], extra["batch"], extra["weights"], value_fn)


class _WantsValueFn(Exception):
    """Ends the tracing of a rule that turns out to call `value_fn`."""


def traced_rule(job: Job, shapes: Shapes, rule: Rule) -> Rule | TracedRule:
    """Return the rule as a pytree. Ours are pytrees already, so only their schedules need tracing."""
    if _is_ours(rule.init) and _is_ours(rule.update):
        leaves, structure = jax.tree.flatten(rule, _is_schedule)
        return jax.tree.unflatten(
            structure, [TracedFunction.of(a, COUNT) if _is_schedule(a) else a for a in leaves]
        )
    (trained, carried), value = shapes.params, shaped((), job.dtype)
    batch = _batch_shapes(job)

    def absent(_: Tree) -> jax.Array:
        raise _WantsValueFn

    def step(state: Tree) -> TracedFunction:
        try:
            return TracedFunction.of(
                partial(foreign.step, rule, value_fn=absent), trained, state, trained, value, *batch
            )
        except _WantsValueFn:
            with jax.numpy_dtype_promotion("standard"):
                value_fn = jax.eval_shape(_value_fn, job, carried, NOISE)
                return TracedFunction.of(
                    partial(foreign.step, rule), trained, state, trained, value, *batch, value_fn
                )

    def init_as(like: Tree, params: Tree) -> Tree:
        def converted(a: Tree, t: Tree) -> Tree:
            return a if isinstance(a, Supplied) else jnp.broadcast_to(a, t.shape).astype(t.dtype)

        return jax.tree.map(
            converted, rule.init(params), like, is_leaf=lambda node: isinstance(node, Supplied)
        )

    init = TracedFunction.of(rule.init, trained)
    while True:  # A loop's state keeps its types, so the first is widened until an update keeps them.
        state = state_shapes(job, init.results)
        update = step(state)
        wider = foreign.widened(state, update.results[1])
        if jax.tree.leaves(wider) == jax.tree.leaves(state):
            first = len(jax.tree.leaves((trained, state, trained, value)))
            return TracedRule(init, update, range(first, first + len(jax.tree.leaves(batch))))
        init = TracedFunction.of(partial(init_as, wider), trained)


def _batch_shapes(job: Job) -> tuple[Patterns, jax.Array]:
    """Return the shapes of the `batch` and the `weights` that a rule is offered."""
    patterns = jax.tree.map(lambda a: shaped((job.batch_size, *a.shape), a.dtype), pattern_of(job.train))
    if isinstance(job.trainee, NetworkTrainee):
        patterns = jax.eval_shape(NetworkTrainee.coded, job.trainee, patterns)
    return patterns, shaped((job.batch_size,), job.dtype)


def _value_fn(job: Job, carried: list[jax.Array], noise: Noise) -> BatchError:
    """Return a `value_fn` like those that the rule will get."""
    return BatchError.of(job, first_batch(job, noise), jnp.int32(0), carried)


def _is_ours(function: object) -> bool:
    """Return whether this is the `init` or `update` of one of ncjax's own rules."""
    module = getattr(function.func, "__module__", None) if isinstance(function, Partial) else None
    return str(module).startswith("ncjax.rules.")


def _is_schedule(node: object) -> bool:
    return callable(node) and not _is_ours(node)
