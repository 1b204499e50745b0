"""The error after a change to one weight, from cached sums: only its unit and what lies above are redone."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from ncjax.backend.loops import row, when, with_row
from ncjax.backend.products import FUSED, Products
from ncjax.backend.xla import materialized
from ncjax.network import passes
from ncjax.network.activations import SOFTMAX
from ncjax.network.losses import Loss
from ncjax.network.network import Network, Params, index_ranges, unravel
from ncjax.network.passes import Batch


class Cache(NamedTuple):
    weights: jax.Array
    """The vector of all weights."""
    x: list[jax.Array]
    """Each layer's inputs, of which the last is the threshold's −1."""
    s: list[jax.Array]
    errors: jax.Array
    """Each output unit's part of E."""


Keep = Callable[[Cache], Cache]


def start(net: Network, params: Params, batch: Batch, products: Products) -> Cache:
    """Every update starts from a fresh forward pass, so rounding cannot build up in the sums."""
    s, y = passes.forward(net, params, batch.x, products)
    x = [jnp.concatenate([below, -jnp.ones_like(below[:1])]) for below in y[:-1]]
    return Cache(ravel_pytree(params)[0], x, s, passes.errors(net, s[-1], batch, products))


def attempt(
    net: Network, batch: Batch, layer: int, cache: Cache, index: jax.Array, change: jax.Array
) -> tuple[jax.Array, jax.Array, Callable[[jax.Array], Cache]]:
    """Try a change to a weight of `layer`: its old value, the new E, and a function to keep or drop it."""
    unit, source = map(materialized, _locate(net, layer, index))
    weight = materialized(row(cache.weights, index))
    s = materialized(row(cache.s[layer], unit) + change * row(cache.x[layer], source))
    spread = _at_output if layer == len(cache.s) - 1 else partial(_from_hidden, layer)
    errors, keep_above = spread(net, batch, cache, unit, s)

    def keep(cache: Cache) -> Cache:
        x, sums = keep_above(cache)[1:3]
        sums = [with_row(old, unit, s) if i == layer else old for i, old in enumerate(sums)]
        return Cache(with_row(cache.weights, index, weight + change), x, sums, errors)

    return weight, materialized(errors.sum()), lambda kept: when(kept, keep, cache)


def _at_output(
    net: Network, batch: Batch, cache: Cache, unit: jax.Array, s: jax.Array
) -> tuple[jax.Array, Keep]:
    """Only this unit's error changes, but softmax couples the units, and a user's loss tells them apart."""
    chosen = jnp.arange(net.sizes[-1], dtype=unit.dtype) == unit
    if net.units[-1] is SOFTMAX or isinstance(net.loss, Loss):
        errors = passes.errors(
            net, materialized(jnp.where(chosen[:, None], s[None], cache.s[-1])), batch, FUSED
        )
    else:
        own = batch._replace(d=materialized(row(batch.d, unit))[None])
        errors = jnp.where(chosen, materialized(passes.errors(net, s[None], own, FUSED)), cache.errors)
    return materialized(errors), lambda cache: cache


def _from_hidden(
    layer: int, net: Network, batch: Batch, cache: Cache, unit: jax.Array, s: jax.Array
) -> tuple[jax.Array, Keep]:
    """The next layer's sums move by the unit's outgoing weights times its change. Any higher are redone."""
    params, y = unravel(net, cache.weights), materialized(passes.activity(net, net.units[layer], s))
    fan_out = materialized(row(params[layer + 1].weights, unit, axis=1))
    rise = materialized(y - row(cache.x[layer + 1], unit))
    sums, inputs = [materialized(cache.s[layer + 1] + fan_out[:, None] * rise[None])], []
    for f, (weights, thresholds) in zip(net.units[layer + 1 :], params[layer + 2 :]):
        inputs.append(materialized(passes.activity(net, f, sums[-1])))
        sums.append(materialized(FUSED.forward(materialized(weights), inputs[-1]) - thresholds[:, None]))

    def keep(cache: Cache) -> Cache:
        above = [lax.dynamic_update_slice(old, new, (0, 0)) for old, new in zip(cache.x[layer + 2 :], inputs)]
        x = [*cache.x[: layer + 1], with_row(cache.x[layer + 1], unit, y), *above]
        return cache._replace(x=x, s=[*cache.s[: layer + 1], *sums])

    return materialized(passes.errors(net, sums[-1], batch, FUSED)), keep


def _locate(net: Network, layer: int, index: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The unit that a weight leads into, and the input that it comes from."""
    units, fan_in = net.shapes[layer]
    place = (index - index_ranges(net)[layer].start).astype(jnp.uint32)
    is_threshold = place >= units * fan_in
    unit = jnp.where(is_threshold, place - units * fan_in, place // fan_in)
    return unit, jnp.where(is_threshold, fan_in, place % fan_in)
