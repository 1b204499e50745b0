"""Sorting, by a network whose comparisons are the same for every member."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from ncjax.kernel.program import Unsupported

_LONGEST = 2**13
"""Beyond this length, a sorting network is slow."""


def _ordered(x: Array) -> Array:
    """Integers in the order of x's bits: −NaN, −∞, …, −0, 0, …, ∞, NaN."""
    if x.dtype.kind != "f":
        return x
    bits = lax.bitcast_convert_type(x, f"i{x.dtype.itemsize}")
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)


def _masks(length: int) -> Array:
    """At each stage of a bitonic network, place i meets i ^ mask. All ascend, so any length will do."""
    masks = []
    for k in range(1, (length - 1).bit_length() + 1):
        masks += [2**k - 1, *(2**j for j in reversed(range(k - 1)))]
    return jnp.array(masks, jnp.int32)


def _order(keys: Sequence[Array], axis: int) -> Array:
    """An argsort, which is stable since the places are the last key."""
    if (length := keys[0].shape[axis]) > _LONGEST:
        raise Unsupported(f"sorting {length} numbers")
    rows = [jnp.moveaxis(x, axis, 0) for x in (*keys, lax.broadcasted_iota(jnp.int32, keys[0].shape, axis))]

    def stage(rows: list[Array], mask: Array) -> tuple[list[Array], None]:
        own = lax.iota(jnp.int32, length)
        partner = jnp.where(own ^ mask < length, own ^ mask, own)
        others = [x.at[partner].get(mode="clip", wrap_negative_indices=False) for x in rows]
        precedes = others[-1] < rows[-1]
        for x, other in zip(rows[-2::-1], others[-2::-1]):
            precedes = (other < x) | ((other == x) & precedes)
        swaps = precedes == lax.expand_dims(own < partner, range(1, precedes.ndim))
        return [jnp.where(swaps, other, x) for x, other in zip(rows, others)], None

    if length:
        rows, _ = lax.scan(stage, rows, _masks(length))
    return jnp.moveaxis(rows[-1], 0, axis)


def _canonical(x: Array) -> Array:
    """`sort` knows one NaN and one zero."""
    return jnp.where(x != x, jnp.nan, jnp.where(x == 0, 0, x)) if x.dtype.kind == "f" else x


def _sort(*arrays: Array, dimension: int, is_stable: bool, num_keys: int) -> list[Array]:
    order = _order([_ordered(_canonical(x)) for x in arrays[:num_keys]], dimension)
    return [jnp.take_along_axis(x, order, dimension, mode="clip") for x in arrays]


def _top_k(x: Array, *, k: int, axis: int, is_stable: bool = True) -> tuple[Array, Array]:
    order = lax.slice_in_dim(_order([~_ordered(x)], axis), 0, k, axis=axis)
    return jnp.take_along_axis(x, order, axis, mode="clip"), order


TABLE: dict[str, Callable[..., object]] = {
    "sort": _sort,
    "top_k": _top_k,
    "eq_to": lambda x, y: lax.eq(_ordered(x), _ordered(y)),
    "le_to": lambda x, y: lax.le(_ordered(x), _ordered(y)),
    "lt_to": lambda x, y: lax.lt(_ordered(x), _ordered(y)),
}
