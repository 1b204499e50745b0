"""The passes as users call them: on checked data, with one pattern to a row."""

from typing import Any

import jax
import jax.numpy as jnp

from ncjax.backend.products import PLAIN
from ncjax.data import tables
from ncjax.data.dataset import Data, as_dataset
from ncjax.network import coding, passes
from ncjax.network.network import Network, Params, as_params
from ncjax.network.passes import Batch


def forward(net: Network, params: Params, x: Any) -> jax.Array:
    """The outputs, `(patterns, outputs)`, for inputs `(patterns, inputs)`; or `(outputs,)` for one pattern.

    >>> params = (nc.Layer(jnp.array([[1.0, 1.0]]), jnp.array([1.5])),)
    >>> nc.forward(nc.Network((2, 1), output="step"), params, [[0, 1], [1, 1]]).tolist()
    [[0.0], [1.0]]
    """
    params, x = as_params(net, params), tables.numeric(x, "x")
    if x.shape == net.sizes[:1]:
        return forward(net, params, x[None])[0]
    x = coding.inputs(net, tables.inputs(x), params[0].weights.dtype, "x")
    return passes.forward(net, params, x.T, PLAIN)[1][-1].T


def error(net: Network, params: Params, data: Data) -> jax.Array:
    """The error E, summed over outputs and patterns: ½ Σ (d − y)² for the squared loss."""
    params, batch = _checked(net, params, data)
    return passes.error(net, passes.forward(net, params, batch.x, PLAIN)[0][-1], batch, PLAIN)


def accuracy(net: Network, params: Params, data: Data) -> jax.Array:
    """The share of patterns put in the right class: by the largest output, or by the midpoint for one.

    Classes go by their place in `data.classes`, since weights know no labels; `Model.score` goes by label.
    """
    params, batch = _checked(net, params, data := as_dataset(data))
    if data.classes is None:
        coding.require_class_targets(net, data.d)
    y = passes.forward(net, params, batch.x, PLAIN)[1][-1].T
    right = (coding.class_of(net, y) == coding.class_of(net, batch.d.T)) & ~jnp.isnan(y).any(1)
    return right.sum().astype(y.dtype) / len(y)


def deltas(net: Network, params: Params, data: Data) -> tuple[jax.Array, ...]:
    """Each layer's δ = −∂E/∂s, `(patterns, units)`."""
    params, batch = _checked(net, params, data)
    s, y = passes.forward(net, params, batch.x, PLAIN)
    return tuple(delta.T for delta in passes.deltas(net, params, s, y, batch, PLAIN))


def backprop(net: Network, params: Params, data: Data) -> Params:
    """∂E/∂params from the deltas, with no automatic differentiation.

    >>> net, data = nc.Network((2, 3, 1)), ([[0.0, 1.0]], [1.0])
    >>> params = nc.init(jax.random.key(0), net)
    >>> ours, theirs = nc.backprop(net, params, data), jax.grad(nc.error, 1)(net, params, data)
    >>> np.allclose(ours[0].weights, theirs[0].weights)
    True
    """
    params, batch = _checked(net, params, data)
    return passes.backprop(net, params, *passes.forward(net, params, batch.x, PLAIN), batch, PLAIN)


def _checked(net: Network, params: Params, data: Data) -> tuple[Params, Batch]:
    params = as_params(net, params)
    x, d = coding.patterns(net, as_dataset(data), params[0].weights.dtype)
    return params, Batch(jnp.asarray(x.T), jnp.asarray(d.T))
