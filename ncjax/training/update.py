"""One update: where a network meets a rule."""

from functools import partial
from typing import Any

import jax
import optax

from ncjax.backend.jaxprs import reads_argument
from ncjax.backend.layout import Layout
from ncjax.backend.trees import cast_like, unwrap_keys, wrap_keys
from ncjax.backend.xla import LANES, SHORTEST_LOOP
from ncjax.network import incremental
from ncjax.network.activations import SOFTMAX, STEP
from ncjax.network.network import Params, index_ranges
from ncjax.network.passes import Batch
from ncjax.rules.objective import Evaluator, Objective, Trial
from ncjax.training.batches import widened
from ncjax.training.job import Job
from ncjax.training.survey import Survey, survey

Learner = tuple[Params, Any]
"""The weights, and the rule's state."""


def update(
    job: Job, layout: Layout, learner: Learner, batch: Batch, size: Any, known: Survey | None = None
) -> Learner:
    """Learn from a batch of `size` patterns, which a check may have surveyed already."""
    params, state = learner
    objective = _objective(job, layout, batch, size)
    found = known or survey(job.net, params, batch, layout.update_products, with_gradient=True)
    value, grads = jax.tree.map(lambda a: objective.scale * a, (found.error, found.gradient))

    def apply(grads: Params) -> Learner:
        changes, new = job.rule.update(
            grads, wrap_keys(state), params, value=value, grad=grads, value_fn=objective
        )
        return optax.apply_updates(params, changes), cast_like(unwrap_keys(new), state)

    if STEP in job.net.units and reads_argument(apply, grads):
        raise ValueError("step units have no gradient for this rule to follow: train them with nc.anneal().")
    return apply(grads)


def _objective(job: Job, layout: Layout, batch: Batch, size: Any) -> Objective:
    net, products = job.net, layout.update_products
    scale = 1 / size if job.reduction == "mean" else 1

    def error(params: Params) -> jax.Array:
        return scale * survey(net, params, batch, products).error

    def evaluator(params: Params) -> Evaluator:
        wide = widened(batch, SHORTEST_LOOP) if batch.x.shape[1] >= LANES else batch

        def attempt(layer: int, *args: Any) -> Trial:
            weight, energy, settle = incremental.attempt(net, wide, layer, *args)
            return Trial(weight, scale * energy, settle)

        attempts = {indices: partial(attempt, layer) for layer, indices in enumerate(index_ranges(net))}
        return Evaluator(
            incremental.start(net, params, wide, products), attempts, lambda cache: cache.weights
        )

    return Objective(
        error,
        share=job.batch_size / job.train.size,
        scale=scale,
        saturating=[r for r, f in zip(index_ranges(net), net.units) if f.saturates and f is not SOFTMAX],
        incremental=evaluator if layout.incremental else None,
        fused=layout.incremental or layout.fused_updates,
    )
