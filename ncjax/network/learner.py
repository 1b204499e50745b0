"""A network that finds its deltas in some other way than by backpropagation."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ncjax.learner import Batch, Learner
from ncjax.network import coding, passes
from ncjax.network.network import Network, Params, init


@jax.tree_util.register_static
class NetworkLearner(Learner):
    """Training takes its `net`, with `deltas_for(net)` in the place of backpropagation's deltas.

    That is a function of the network since a sweep's `hidden` setting changes it.
    """

    net: Network
    deltas_for: Callable[[Network], passes.Deltas]
    draws: bool

    def __init__(self, net: Network, deltas_for: Callable[[Network], passes.Deltas], draws: bool) -> None:
        def outputs(params: Params, x: Any) -> jax.Array:
            return passes.forward(net, params, jnp.asarray(x)[None])[1][-1][0]

        def error(params: Params, x: Any, d: Any) -> jax.Array:
            batch = _alone(net, x, d, None)
            return passes.errors(net, passes.forward(net, params, batch.patterns[0])[0][-1], batch).sum()

        def estimate(params: Params, x: Any, d: Any, key: jax.Array | None) -> Params:
            batch = _alone(net, x, d, key)
            s, y = passes.forward(net, params, batch.patterns[0])
            return passes.gradient(net, deltas_for(net)(net, params, s, y, batch), y)

        gradient = estimate if draws else lambda params, x, d: estimate(params, x, d, None)
        super().__init__(lambda key: init(key, net), error, gradient=gradient, outputs=outputs)
        vars(self).update(net=net, deltas_for=deltas_for, draws=draws)


def _alone(net: Network, x: Any, d: Any, key: jax.Array | None) -> Batch:
    """One pattern as a batch. Where there are several outputs, a single target is the number of a class."""
    x, d = jnp.asarray(x)[None], jnp.asarray(d)[None]
    d = coding.targets(net, d) if d.ndim == 1 and net.sizes[-1] > 1 else d.reshape(1, -1)
    return Batch((x, d), None, None if key is None else key[None])


def underlying(net: Any) -> Any:
    """The network of a learner that was made from one, and otherwise the model itself."""
    return net.net if isinstance(net, NetworkLearner) else net
