"""A user's functions, replaced by what they compute now. A compiled program is found by the result."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from ncjax.learner import Form, Learner, OwnTrainee, Patterns, key_parameter, with_key
from ncjax.network import passes
from ncjax.network.activations import Activation
from ncjax.network.learner import NetworkLearner
from ncjax.network.losses import Loss
from ncjax.network.network import Network
from ncjax.network.trainee import NetworkTrainee
from ncjax.noise import Noise
from ncjax.rules import foreign
from ncjax.rules.rule import Rule, Supplied
from ncjax.runtime.lifting import Lifted
from ncjax.stop import Check
from ncjax.training.epoch import first_batch
from ncjax.training.job import Job
from ncjax.training.update import BatchError
from ncjax.trees import Tree, cast_like, is_array, is_real, map_nodes, shapes

_shape: Callable[..., Tree] = jax.ShapeDtypeStruct
_COUNT = _shape((), jnp.int32)


def key_shape() -> Tree:
    """That of the keys that streams and learners get."""
    return jax.eval_shape(_a_key)


def _a_key() -> jax.Array:
    return jax.random.key(0, impl="threefry2x32")


def sealed_network(net: Network, made: Network | Learner, dtype: Any, has_labels: bool) -> NetworkTrainee:
    """`net`, to learn as `made` does. A user's units are traced on one number, and a loss on one pattern."""
    one, outputs = _shape((), dtype), _shape(net.sizes[-1:], dtype)
    functions: dict[str, dict[str, Callable[..., jax.Array]]] = {}
    bare = {"slope": 1.0, "init": None}
    for name, part in vars(net).items():
        if isinstance(part, Loss):
            pair = Lifted.of(part.function, outputs, outputs), Lifted.of(part.derivative, outputs, outputs)
            functions[name] = dict(zip(("function", "derivative"), pair))
        elif isinstance(part, Activation):
            pair = Lifted.of(part.function, one), Lifted.of(part.derivative, one, one)
            functions[name] = {k: Partial(_everywhere, f) for k, f in zip(("function", "derivative"), pair)}
        if name in functions:
            bare[name] = replace(part, function=None, derivative=None)
    deltas = made.deltas_for(net) if isinstance(made, NetworkLearner) else Partial(passes.deltas)
    shape = Network.restored(**vars(net) | bare)
    return NetworkTrainee(
        net.slope, functions, deltas, shape, dtype, has_labels, getattr(made, "draws", False)
    )


def _everywhere(function: Lifted, *arrays: jax.Array) -> jax.Array:
    return jnp.vectorize(lambda *numbers: function(*numbers).reshape(()))(*arrays)


def sealed_learner(learner: Learner, form: Form, params: Tree, pattern: Patterns, dtype: Any) -> OwnTrainee:
    """`params` has the shapes of the trained arrays, and then of the carried ones."""
    draws = bool(key_parameter(learner.error) or key_parameter(learner.gradient))
    arguments = *params, pattern, key_shape() if draws else None
    is_quiet = getattr(key_parameter(learner.error), "default", ...) is None

    def error(trained: Tree, carried: list[Any], pattern: Patterns, key: jax.Array | None) -> jax.Array:
        value = with_key(learner.error, form.join(trained, carried), pattern, key)
        if not (is_array(value) or isinstance(value, float)) or jnp.size(value) != 1:
            raise ValueError(
                f"A Learner's error must return one number for one pattern, not {shapes(value)}: sum it."
            )
        return jnp.asarray(value, dtype).reshape(())

    def gradient(trained: Tree, carried: list[Any], pattern: Patterns, key: jax.Array | None) -> Tree:
        found = with_key(learner.gradient, form.join(trained, carried), pattern, key)
        found, (wanted, structure) = list(filter(is_real, jax.tree.leaves(found))), jax.tree.flatten(trained)
        if [a.shape for a in found] != [a.shape for a in wanted]:
            raise ValueError(
                f"A Learner's gradient must have the parameters' shapes, {[a.shape for a in wanted]}, "
                f"not {[a.shape for a in found]}."
            )
        return cast_like(jax.tree.unflatten(structure, found), trained)

    def miss(trained: Tree, carried: list[Any], pattern: Patterns) -> jax.Array | None:
        if learner.outputs is None or len(pattern) != 2:
            return None
        return _largest_miss(learner.outputs(form.join(trained, carried), pattern[0]), pattern[1], dtype)

    sealed_miss = Lifted.of(miss, *params, pattern)
    return OwnTrainee(
        Lifted.of(error, *arguments),
        Lifted.of(lambda w, c, pattern, _: error(w, c, pattern, None), *arguments) if is_quiet else None,
        None if learner.differentiates else Lifted.of(gradient, *arguments),
        None if sealed_miss.results is None else sealed_miss,
        None,
        draws,
    )


def _largest_miss(y: Any, d: jax.Array, dtype: Any) -> jax.Array | None:
    """|d − y| at its largest, if they compare. Logits and the number of a class do, as probabilities."""
    if not is_array(y):
        return None
    if not is_real(d) and y.shape[:-1] == d.shape and y.size > d.size:
        y, d = jax.nn.softmax(y), jax.nn.one_hot(d, y.shape[-1], dtype=y.dtype)
    return jnp.abs(d.astype(y.dtype).ravel() - y.ravel()).max().astype(dtype) if y.size == d.size else None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SealedRule:
    """Someone else's rule. Its `step` was traced with the real `value_fn` only if it calls that."""

    init: Lifted
    step: Lifted

    def update(self, grads: Tree, state: Tree, params: Tree, **extra: Tree) -> Tree:
        value, value_fn = extra["value"], extra["value_fn"]
        is_wanted = self.step.arity > len(jax.tree.leaves((grads, state, params, value)))
        return self.step(grads, state, params, value, value_fn if is_wanted else None)


class _WantsValueFn(Exception):
    pass


def sealed_rule(job: Job, params: Tree, rule: Rule) -> Rule | SealedRule:
    if _is_ours(rule.init) and _is_ours(rule.update):  # These are pytrees of numbers already.
        return jax.tree.map(
            lambda a: Lifted.of(a, _COUNT) if _is_schedule(a) else a, rule, is_leaf=_is_schedule
        )
    trained, value, init = params[0], _shape((), job.dtype), Lifted.of(rule.init, params[0])

    def absent(_: Tree) -> jax.Array:
        raise _WantsValueFn

    def step(state: Tree) -> Lifted:
        try:
            return Lifted.of(partial(foreign.step, rule, value_fn=absent), trained, state, trained, value)
        except _WantsValueFn:
            with jax.numpy_dtype_promotion("standard"):
                value_fn = jax.eval_shape(_value_fn, job, params[1])
                return Lifted.of(partial(foreign.step, rule), trained, state, trained, value, value_fn)

    def start(like: Tree, params: Tree) -> Tree:
        def cast(a: Tree, t: Tree) -> Tree:
            return a if isinstance(a, Supplied) else jnp.broadcast_to(a, t.shape).astype(t.dtype)

        return jax.tree.map(cast, rule.init(params), like, is_leaf=lambda node: isinstance(node, Supplied))

    while True:  # Until the state can hold what an update makes of it.
        sample = step(state := _supplied(job, init.results))
        if jax.tree.leaves(wider := foreign.widened(state, sample.results[1])) == jax.tree.leaves(state):
            return SealedRule(init, sample)
        init = Lifted.of(partial(start, wider), trained)


def _value_fn(job: Job, carried: list[jax.Array]) -> BatchError:
    job = replace(job, learner=job.learner.carrying(carried))
    return BatchError.of(job, first_batch(job, Noise(jnp.uint32(0), jnp.uint32(0))))


def _is_ours(function: object) -> bool:
    module = getattr(function.func, "__module__", None) if isinstance(function, Partial) else None
    return str(module).startswith("ncjax.rules.")


def _is_schedule(node: object) -> bool:
    return callable(node) and not _is_ours(node)


def _supplied(job: Job, state: Tree) -> Tree:
    """The shapes of a rule's state, as training holds it."""
    return shapes(map_nodes(lambda _: Supplied(job.key, _COUNT), state, Supplied))


def with_sealed_watchers(job: Job, form: Form, params: Tree, net: Any) -> Job:
    """With `record` and the user's own criteria sealed. They see the model as the user does."""
    if job.record is None and not any(callable(each.limit) for each in job.criteria):
        return job
    state = _supplied(job, jax.eval_shape(lambda rule, w: rule.init(w), job.rule, params[0]))
    error, has_miss = _shape((), job.dtype), getattr(job.learner, "miss", True)
    errors = error, None if job.validation is None else error, error if has_miss else None
    check = Check(job.learner.carrying(params[1]), params, state, _COUNT, *errors)

    def sealed(watcher: Callable[[Check], Tree]) -> Lifted:
        return Lifted.of(
            lambda c: watcher(c._replace(net=c.net.net or net, params=form.join(*c.params))), check
        )

    criteria = tuple(replace(c, limit=sealed(c.limit)) if callable(c.limit) else c for c in job.criteria)
    return replace(job, criteria=criteria, record=job.record and sealed(job.record))
