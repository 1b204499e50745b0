"""The three products that forward and backward passes need. Activities are `(units, patterns)`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ncjax.backend.xla import materialized

Product = Callable[[jax.Array, jax.Array], jax.Array]


class Products(NamedTuple):
    forward: Product
    """weights × activities"""
    backward: Product
    """weightsᵀ × deltas"""
    outer: Product
    """deltas × activitiesᵀ"""
    total: Callable[[jax.Array], jax.Array]
    """The sum over patterns: the product with a column of ones."""
    hold: Callable[[Any], Any]
    """The identity. It tells the compiler to compute a value once, not again inside each of its uses."""


def _over(i: int, j: int) -> Product:
    """The product that sums over axis `i` of one matrix and axis `j` of the other."""
    # Accelerators round a float32 product coarsely unless it asks for full precision.
    return lambda a, b: lax.dot_general(a, b, (((i,), (j,)), ((), ())), precision="highest")


PLAIN = Products(_over(1, 0), _over(0, 0), _over(1, 1), total=lambda a: a.sum(1), hold=lambda a: a)

FUSED = PLAIN._replace(hold=materialized)
"""For a CPU, inside one kernel, which writes the products out."""


def _total(a: jax.Array) -> jax.Array:
    return materialized(materialized(a) @ materialized(jnp.ones(a.shape[1], a.dtype)))


def _forward(w: jax.Array, y: jax.Array) -> jax.Array:
    return (w.T * y).sum(0, keepdims=True) if len(w) == 1 else PLAIN.forward(w, y)


def _outer(delta: jax.Array, y: jax.Array) -> jax.Array:
    return _total(delta * y)[None] if len(delta) == 1 else PLAIN.outer(delta, y)


MATRIX = Products(_forward, lambda w, delta: PLAIN.forward(w.T, delta), _outer, _total, materialized)
"""For a CPU, through the matrix library. That passes over a layer of one unit, which gets sums instead."""
