"""Rprop: a step size for each weight, adapted from the sign of its gradient alone."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ncjax.arguments import number
from ncjax.rules.rule import Rule, make_rule, unzip, zeros_like
from ncjax.storage import stored


@stored
class RpropState(NamedTuple):
    step: Any
    gradient: Any
    """The last gradient, or zero after a step that was taken back."""


class _Settings(NamedTuple):
    initial_step: Any
    eta_plus: Any
    eta_minus: Any
    min_step: Any
    max_step: Any


def rprop(
    initial_step: Any = 0.1,
    eta_plus: Any = 1.2,
    eta_minus: Any = 0.5,
    min_step: Any = 1e-6,
    max_step: Any = 50.0,
) -> Rule:
    """Riedmiller and Braun's resilient propagation with weight backtracking, for epoch learning.

    Each weight moves downhill by its own step. The step grows by `eta_plus` while the gradient keeps its
    sign. When the sign flips, the last move is taken back and the step shrinks by `eta_minus`.

    >>> rule = nc.rprop(initial_step=0.25)
    >>> float(rule.update(jnp.array(300.0), rule.init(jnp.array(0.0)))[0])
    -0.25
    """
    given = _Settings(initial_step, eta_plus, eta_minus, min_step, max_step)._asdict()
    checked = {name: number(name, value, positive=name != "min_step") for name, value in given.items()}
    return make_rule(_init, _update, _Settings(**checked))


def _init(settings: _Settings, params: Any) -> RpropState:
    return RpropState(
        jax.tree.map(lambda w: jnp.full_like(w, settings.initial_step), params), zeros_like(params)
    )


def _update(
    settings: _Settings, grads: Any, state: RpropState, params: Any = None, **_: Any
) -> tuple[Any, RpropState]:
    def one(g: jax.Array, step: jax.Array, last: jax.Array) -> tuple[jax.Array, ...]:
        _, eta_plus, eta_minus, min_step, max_step = (jnp.asarray(a, g.dtype) for a in settings)
        uphill = jnp.sign(g)
        agreement = uphill * last  # The product of two small gradients would underflow.
        grown = jnp.where(agreement > 0, jnp.minimum(step * eta_plus, max_step), step)
        flipped, shrunk = agreement < 0, jnp.maximum(step * eta_minus, min_step)
        # After a flip, the old step downhill is the last move taken back.
        return -uphill * grown, jnp.where(flipped, shrunk, grown), jnp.where(flipped, 0, g)

    change, step, gradient = unzip(one, grads, state.step, state.gradient)
    return change, RpropState(step, gradient)
