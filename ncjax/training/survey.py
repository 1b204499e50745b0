"""One pass of a network over some patterns, for an update or for a check."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ncjax.backend.products import Products
from ncjax.network import passes
from ncjax.network.network import Network, Params
from ncjax.network.passes import Batch
from ncjax.training.batches import in_pieces


class Survey(NamedTuple):
    error: jax.Array
    largest_miss: jax.Array
    saturation: jax.Array
    """For each output, the patterns at its upper bound less those at its lower one. A count is far cheaper
    than a minimum and a maximum."""
    gradient: Params | None


def survey(
    net: Network, params: Params, batch: Batch, products: Products, with_gradient: bool = False
) -> Survey:
    """The compiler drops what goes unused."""

    def measure(piece: Batch) -> Survey:
        s, y = passes.forward(net, params, piece.x, products)
        gradient = passes.backprop(net, params, s, y, piece, products) if with_gradient else None
        saturation = products.total(piece.masked(net.units[-1].side(y[-1])))
        largest_miss = jnp.abs(piece.d - y[-1]).max()
        return Survey(passes.error(net, s[-1], piece, products), largest_miss, saturation, gradient)

    def combine(a: Survey, b: Survey) -> Survey:
        return jax.tree.map(jnp.add, a, b)._replace(largest_miss=jnp.maximum(a.largest_miss, b.largest_miss))

    return in_pieces(measure, batch, combine)
