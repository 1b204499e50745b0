"""The equations: the forward pass, the error and backpropagation, for one network.

Every array here is `(units, patterns)`. Layouts differ only in how they form the three `products`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ncjax.backend.products import Products
from ncjax.network.activations import LINEAR, SOFTMAX, Activation
from ncjax.network.losses import SQUARED, Loss, cross_entropy, cross_entropy_delta, over_patterns
from ncjax.network.network import Layer, Network, Params


class Batch(NamedTuple):
    """Inputs and targets. Where patterns are repeated to fill a shape, `mask` is 0 on the repeats."""

    x: jax.Array
    d: jax.Array
    mask: jax.Array | None = None

    def masked(self, array: jax.Array) -> jax.Array:
        return array if self.mask is None else array * self.mask[None]


def times_slope(net: Network, f: Activation, array: jax.Array) -> jax.Array:
    return array if f is LINEAR else jnp.asarray(net.slope, array.dtype) * array


def activity(net: Network, f: Activation, s: jax.Array) -> jax.Array:
    """y = f(λs)"""
    return f.function(times_slope(net, f, s))


def forward(net: Network, params: Params, x: jax.Array, products: Products) -> tuple[list, list]:
    """Every layer's sums s = Wx − θ, and the activities y = f(λs), of which the inputs are the first."""
    s, y = [], [x]
    for f, (weights, thresholds) in zip(net.units, params):
        s.append(products.forward(weights, y[-1]) - thresholds[:, None])
        y.append(products.hold(activity(net, f, s[-1])))
    return s, y


def errors(net: Network, s: jax.Array, batch: Batch, products: Products) -> jax.Array:
    """Each output unit's part of E, summed over the patterns, from the output layer's sums."""
    f = net.units[-1]
    if net.loss == "cross_entropy":
        each = cross_entropy(f, times_slope(net, f, s), batch.d)
    else:
        each = _loss(net).function(activity(net, f, s), batch.d)
    return products.total(batch.masked(each))


def error(net: Network, s: jax.Array, batch: Batch, products: Products) -> jax.Array:
    return errors(net, s, batch, products).sum()


def deltas(net: Network, params: Params, s: list, y: list, batch: Batch, products: Products) -> list:
    """Every layer's δ = −∂E/∂s: f′(s)(d − y) at the output, and δⱼ = f′(sⱼ) Σₖ wₖⱼ δₖ below it."""

    def through(layer: int, blame: jax.Array) -> jax.Array:
        f, out = net.units[layer], y[layer + 1]
        if f is SOFTMAX:
            blame = blame - (out * blame).sum(0, keepdims=True)
        return times_slope(net, f, f.derivative(times_slope(net, f, s[layer]), out) * blame)

    top = len(params) - 1
    if net.loss == "cross_entropy":
        delta = times_slope(net, net.units[top], cross_entropy_delta(net.units[top], y[-1], batch.d))
    else:
        delta = through(top, -_loss(net).derivative(y[-1], batch.d))
    found = [products.hold(batch.masked(delta))]
    for layer in reversed(range(top)):
        blame = products.backward(params[layer + 1].weights, found[0])
        found.insert(0, products.hold(through(layer, blame)))
    # Held together, they all precede any update, which can then overwrite the weights that they read.
    return products.hold(found)


def backprop(net: Network, params: Params, s: list, y: list, batch: Batch, products: Products) -> Params:
    """The gradient: ∂E/∂w = −δx, and ∂E/∂θ = δ, since a threshold's input is −1."""
    pairs = zip(deltas(net, params, s, y, batch, products), y)
    return tuple(Layer(-products.outer(delta, x), products.total(delta)) for delta, x in pairs)


def _loss(net: Network) -> Loss:
    return over_patterns(net.loss) if isinstance(net.loss, Loss) else SQUARED
