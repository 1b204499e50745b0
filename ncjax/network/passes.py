"""The equations: the forward pass, the error and backpropagation. Every array here is `(patterns, units)`."""

from functools import partial

import jax
import jax.numpy as jnp

from ncjax.learner import Batch
from ncjax.network.activations import LINEAR, SOFTMAX, Activation
from ncjax.network.losses import SQUARED, Loss, cross_entropy, cross_entropy_delta, over_patterns
from ncjax.network.network import Layer, Network, Params

Layers = list[jax.Array]
dot = partial(jnp.matmul, precision="highest")  # Accelerators round a float32 product coarsely unless told.


def times_slope(net: Network, f: Activation, array: jax.Array) -> jax.Array:
    return array if f is LINEAR else jnp.asarray(net.slope, array.dtype) * array


def activity(net: Network, f: Activation, s: jax.Array) -> jax.Array:
    """y = f(λs)"""
    return f.function(times_slope(net, f, s))


def sums(layer: Layer, x: jax.Array) -> jax.Array:
    """s = Wx − θ"""
    s = dot(x, layer.weights.T)
    return s if layer.thresholds is None else s - layer.thresholds[None]


def forward(net: Network, params: Params, x: jax.Array) -> tuple[Layers, Layers]:
    """Every layer's sums, and its activities, of which the inputs are the first."""
    s, y = [], [x]
    for f, layer in zip(net.units, params):
        s.append(sums(layer, y[-1]))
        y.append(activity(net, f, s[-1]))
    return s, y


def errors(net: Network, s: jax.Array, batch: Batch) -> jax.Array:
    """Each pattern's and output unit's part of E, from the output layer's sums."""
    f, d = net.units[-1], batch.patterns[1]
    if net.loss == "cross_entropy":
        return batch.weighted(cross_entropy(f, times_slope(net, f, s), d))
    return batch.weighted(_loss(net).function(activity(net, f, s), d))


def deltas(net: Network, params: Params, s: Layers, y: Layers, batch: Batch) -> Layers:
    """Every layer's δ = −∂E/∂s: f′(s)(d − y) at the output, and δⱼ = f′(sⱼ) Σₖ wₖⱼ δₖ below it."""

    def through(layer: int, blame: jax.Array) -> jax.Array:
        f, out = net.units[layer], y[layer + 1]
        if f is SOFTMAX:
            blame = blame - (out * blame).sum(1, keepdims=True)
        return times_slope(net, f, f.derivative(times_slope(net, f, s[layer]), out) * blame)

    top, d = len(params) - 1, batch.patterns[1]
    if net.loss == "cross_entropy":
        delta = times_slope(net, net.units[top], cross_entropy_delta(net.units[top], y[-1], d))
    else:
        delta = through(top, -_loss(net).derivative(y[-1], d))
    found = [batch.weighted(delta)]
    for layer in reversed(range(top)):
        found.insert(0, through(layer, dot(found[0], params[layer + 1].weights)))
    return found


def backprop(net: Network, params: Params, s: Layers, y: Layers, batch: Batch) -> Params:
    """The gradient: ∂E/∂w = −δx, and ∂E/∂θ = δ, since a threshold's input is −1."""
    pairs = zip(deltas(net, params, s, y, batch), y)
    return tuple(Layer(dot(-delta.T, x), delta.sum(0) if net.thresholds else None) for delta, x in pairs)


def _loss(net: Network) -> Loss:
    return over_patterns(net.loss) if isinstance(net.loss, Loss) else SQUARED
