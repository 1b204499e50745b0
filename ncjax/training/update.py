"""One update: where a learner meets a rule."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, override

import jax
import jax.numpy as jnp
import optax

from ncjax.kernel.jax_internals import trace, without_dead_code
from ncjax.learner import Batch, Measure, Trainee
from ncjax.noise import Noise
from ncjax.rules.annealing import is_annealer
from ncjax.rules.objective import Evaluator, Objective
from ncjax.training.batches import in_shares, whole
from ncjax.training.job import Job
from ncjax.trees import STATIC, Tree, cast_like


class Learned(NamedTuple):
    """What an update changes: the weights, the carried arrays if they hold a state, and the rule's state."""

    params: Tree
    carried: list[jax.Array]
    state: Tree


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BatchError(Objective):
    """The error on one batch, as a function of the weights. It is the `value_fn` that a rule gets."""

    trainee: Trainee
    batch: Batch
    share: jax.Array
    """The batch's fraction of the training set."""
    scale: jax.Array | None
    noise: Noise | None
    piece: int = field(metadata=STATIC)
    shares: int = field(metadata=STATIC)

    @classmethod
    def of(cls, job: Job, batch: Batch, step: jax.Array, carried: list[jax.Array]) -> BatchError:
        """Return the error of the batch that follows `step` others."""
        share = jnp.minimum(job.batch_size / jnp.asarray(job.train.size, job.dtype), 1)
        is_divided = job.reduction == "mean" and not job.trainee.takes_batches
        scale = jnp.asarray(1 / _divisor(job, batch), job.dtype) if is_divided else None
        noise = job.rule_noise and job.rule_noise.branch(step)
        return cls(job.trainee.at(step, carried), batch, share, scale, noise, job.piece, job.shares)

    def measure(self, params: Tree, with_gradient: bool = False) -> Measure:
        """Return the batch's error before any reduction, and its gradient if that is asked for."""
        measure = partial(self.trainee.measure, params, with_gradient=with_gradient)
        if self.trainee.takes_batches:
            return measure(self.batch)
        return in_shares(measure, self.batch, self.piece, self.shares)

    @override
    def unscaled(self, params: Tree) -> jax.Array:
        return self.measure(params).error

    @override
    def in_own_units(self, summed: jax.Array) -> jax.Array:
        return summed / self.batch.length if self.trainee.takes_batches else self.scaled(summed)

    @property
    def saturating(self) -> Any:  # type: ignore[override]
        return self.trainee.saturating

    @override
    def evaluator(self, params: Tree) -> Evaluator:
        return (self.trainee.evaluator(self.batch) or super().evaluator)(params)


def _divisor(job: Job, batch: Batch) -> jax.Array | int:
    """Return what a mean divides by. A batch's own total would cancel the weight of a lone pattern."""
    if job.train.weights is None:
        return batch.total_weight
    everything = whole(job, job.train, Noise.of(job.key), jnp.int32(0))
    return batch.evenly.total_weight * everything.total_weight / everything.evenly.total_weight  # type: ignore[return-value]


def update(
    job: Job, learned: Learned, step: jax.Array, batch: Batch, known: Measure | None = None
) -> Learned:
    """Learn from the batch that follows `step` others. A check may have measured it already.

    What the rule ignores is not computed.
    """
    params, carried, state = learned
    value_fn = BatchError.of(job, batch, step, carried)
    # Annealing must also work on a function that JAX cannot differentiate.
    found = known or value_fn.measure(params, with_gradient=not is_annealer(job.rule))
    value, grads = value_fn.scaled((found.error, found.gradient))
    weights = jnp.ones(batch.length, job.dtype) if batch.weights is None else batch.weights

    def apply(grads: Tree) -> Learned:
        offered = dict(value=value, grad=grads, value_fn=value_fn, batch=batch.patterns, weights=weights)
        changes, new_state = job.rule.update(grads, state, params, **offered)
        new_carried = carried if found.carried is None else found.carried
        return Learned(optax.apply_updates(params, changes), new_carried, cast_like(new_state, state))

    if not job.trainee.has_gradient and _reads_argument(apply, grads):
        raise ValueError("step units have no gradient for this rule to follow: train them with nc.anneal().")
    return apply(grads)


def _reads_argument(function: Callable[[Tree], Tree], argument: Tree) -> bool:
    """Return whether the function's result depends on its argument."""
    _, is_read = without_dead_code(trace(function, [argument]), inputs=False)
    return any(is_read)
