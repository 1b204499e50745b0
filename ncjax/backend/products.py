"""The three products that forward and backward passes need. Activities are `(units, patterns)`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap

from ncjax.backend.xla import LANES, materialized, matrix_times_vector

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


def _by_library(i: int, j: int) -> Product:
    def product(a: jax.Array, b: jax.Array) -> jax.Array:
        # With a vector, the highest precision gets slow code. The default is as exact, on a CPU.
        precision = "default" if a.shape[1 - i] == 1 else "highest"
        return lax.dot_general(a, b, (((i,), (j,)), ((), ())), precision=precision)

    return product


def _unshared_outer(delta: jax.Array, y: jax.Array) -> jax.Array:
    """The library transposes its second factor, which for a few long rows takes longer than the product."""
    if 1 < len(delta) <= min(LANES, len(y) // 4) and y.shape[1] >= 512:
        return materialized(materialized(_by_library(1, 1)(y, delta)).T)
    return _by_library(1, 1)(delta, y)


_outer = custom_vmap(_unshared_outer)


@_outer.def_vmap
def _outer_of_block(
    members: int, mapped: list[bool], delta: jax.Array, y: jax.Array
) -> tuple[jax.Array, bool]:
    if mapped[1]:
        return jax.vmap(_unshared_outer, (0 if mapped[0] else None, 0))(delta, y), True
    # Members that share their inputs make one product, of all their rows.
    return _unshared_outer(delta.reshape(-1, delta.shape[-1]), y).reshape(members, -1, len(y)), True


MATRIX = Products(
    forward=_by_library(1, 0),
    backward=lambda w, delta: _by_library(1, 0)(w.T, delta),
    outer=_outer,
    total=lambda a: matrix_times_vector(a, jnp.ones(a.shape[1], a.dtype)),
    hold=materialized,
)
"""For a CPU, through the matrix library."""
