"""A job's functions, replaced by what they compute now. A compiled program is found by the result."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import Partial

from ncjax.backend.blocks import with_own_draws
from ncjax.backend.products import PLAIN
from ncjax.backend.trees import Tree, map_nodes, nodes, take
from ncjax.network.network import Layer, Network, Params
from ncjax.network.passes import Batch
from ncjax.rules import foreign
from ncjax.rules.foreign import ValueFn
from ncjax.rules.rule import Rule, Supplied
from ncjax.runtime.lifting import Lifted, Pinned
from ncjax.stop import Check
from ncjax.training.job import Job, Own, is_rule, vary
from ncjax.training.survey import survey

_shape: Callable[..., Tree] = jax.ShapeDtypeStruct
_COUNT = _shape((), jnp.int32)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SealedRule:
    """Someone else's rule. Its `step` is pinned if it calls `value_fn`, which differs with the layout."""

    init: Lifted
    step: Lifted | Pinned

    def update(
        self, grads: Params, state: Tree, params: Params, *, value: jax.Array, value_fn: ValueFn, **_: Tree
    ) -> tuple[Params, Tree]:
        args = grads, state, params, value, *[value_fn] * isinstance(self.step, Pinned)
        return with_own_draws(lambda: self.step(*args), (self, state))


def sealed(job: Job, own: Own) -> Job:
    """`own` has the settings of the job's members. A `job.rule` that takes them is sealed already."""
    job = replace(job, rule=sealed_rule(job, job.rule) if is_rule(job.rule) else job.rule)
    if job.record is not None or any(callable(each.limit) for each in job.criteria):
        check = _check(job, own)
        criteria = [
            replace(c, limit=Lifted.of(c.limit, check)) if callable(c.limit) else c for c in job.criteria
        ]
        job = replace(job, criteria=tuple(criteria), record=job.record and Lifted.of(job.record, check))
    return replace(job, net=_sealed_network(job))


def sealed_rule(job: Job, rule: Rule | SealedRule) -> Rule | SealedRule:
    if isinstance(rule, SealedRule):
        return rule
    is_ours = _is_ours(rule.init) and _is_ours(rule.update)
    return _with_lifted_schedules(rule) if is_ours else _sealed(job, rule)


def _is_ours(function: object) -> bool:
    module = getattr(function.func, "__module__", None) if isinstance(function, Partial) else None
    return str(module).startswith("ncjax.rules.")


def _with_lifted_schedules(rule: Rule) -> Rule:
    """ncjax's rules are pytrees of numbers already, and cost no tracing."""

    def is_schedule(node: object) -> bool:
        return callable(node) and not _is_ours(node)

    def lift(node: Tree) -> Tree:
        return Lifted.of(node, _COUNT) if is_schedule(node) and not isinstance(node, Lifted) else node

    return jax.tree.map(lift, rule, is_leaf=is_schedule)


def _sealed(job: Job, rule: Rule) -> SealedRule:
    params, value, calls_value_fn = _weights(job), _shape((), job.dtype), False

    def value_fn(params: Params) -> jax.Array:
        nonlocal calls_value_fn
        calls_value_fn = True
        return optax.tree.vdot(params, params)

    def start(like: Tree, params: Params) -> Tree:
        def cast(a: Tree, t: Tree) -> Tree:
            return a if isinstance(a, Supplied) else jnp.broadcast_to(a, t.shape).astype(t.dtype)

        return jax.tree.map(cast, rule.init(params), like, is_leaf=lambda node: isinstance(node, Supplied))

    init, step = Lifted.of(rule.init, params), partial(foreign.step, rule)
    while True:  # Until the state can hold what an update makes of it.
        state = _supplied(job, init.results)
        sample = Lifted.of(partial(step, value_fn=value_fn), params, state, params, value)
        if jax.tree.leaves(wider := foreign.widened(state, sample.results[1])) == jax.tree.leaves(state):
            return SealedRule(init, Pinned(step, sample) if calls_value_fn else sample)
        init = Lifted.of(partial(start, wider), params)


def _sealed_network(job: Job) -> Network:
    net = job.net
    given = [name for name in ("activation", "output", "loss") if not isinstance(getattr(net, name), str)]
    if not given:
        return net

    def measure(params: Params, batch: Batch) -> Tree:
        found = [survey(replace(net, slope=1.0), params, batch, PLAIN, with_gradient=True)]
        if nodes(job.rule, Pinned):  # Such a rule may differentiate E, by derivatives that only this shows.
            with suppress(ValueError, NotImplementedError):
                found.append(jax.grad(lambda w: survey(net, w, batch, PLAIN).error)(params))
        return found

    def pinned(f: Tree) -> Tree:
        return replace(f, function=Pinned(f.function, sample), derivative=Pinned(f.derivative, sample))

    batch = Batch(*(_shape((n, 2), job.dtype) for n in (net.sizes[0], net.sizes[-1])))
    sample = Lifted.of(measure, _weights(job), batch)
    return replace(net, **{name: pinned(getattr(net, name)) for name in given})


def _weights(job: Job) -> Params:
    return tuple(Layer(*(_shape(s, job.dtype) for s in (shape, shape[:1]))) for shape in job.net.shapes)


def state_shapes(job: Job, own: Own) -> Tree:
    """Those of the rule's state, as training holds it."""
    return _supplied(job, jax.eval_shape(lambda o, w: vary(job, o).rule.init(w), take(own, 0), _weights(job)))


def _supplied(job: Job, state: Tree) -> Tree:
    filled = map_nodes(lambda _: Supplied(job.key, _COUNT), state, Supplied)
    return jax.tree.map(lambda a: _shape(a.shape, a.dtype), filled)


def _check(job: Job, own: Own) -> Check:
    error = _shape((), job.dtype)
    net, held_out = jax.tree.map(lambda _: error, job.net), job.validation and error
    return Check(net, _weights(job), state_shapes(job, own), _COUNT, error, held_out, error)
