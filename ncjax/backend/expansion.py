"""Products and sums written out as elementwise arithmetic, for use inside one kernel.

A kernel cannot call the matrix library, and XLA's own reductions there are mostly scalar code. A sum of
slices always vectorises along the trailing axis, whether that holds members, patterns or units. A product
that sums over that very axis is taken a vector at a time.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from ncjax.backend import jaxprs
from ncjax.backend.xla import LANES, disguised_reduction, materialized, matrix_times_vector

_WRITTEN_OUT, _PER_TURN = 32, 8


def contracted(equation: JaxprEqn) -> tuple[int, int] | None:
    """If the operation is a plain product of two matrices, the axis of each that it sums over."""
    kinds = {(each.ndim, each.dtype) for each in jaxprs.types(equation)}
    if equation.primitive.name == "dot_general" and [rank for rank, _ in kinds] == [2]:
        match equation.params["dimension_numbers"]:
            case ((i,), (j,)), ((), ()):
                return i, j
    return None


def product(a: jax.Array, b: jax.Array, axes: tuple[int, int], members: int, mapped: list[bool]) -> jax.Array:
    """`tensordot(a, b, axes)` of two matrices, of which the `mapped` have a trailing axis of members."""
    (i, j), length = axes, a.shape[axes[0]]
    shape = (a.shape[1 - i], b.shape[1 - j], *[members] * any(mapped))
    if not any(mapped) and length > 4 and (j == 1 or shape[1] == 1):
        vectors, matrix = materialized(a if i else a.T), b if j else b.T
        if len(vectors) == 1:
            return matrix_times_vector(matrix, vectors[0])[None]
        return lax.map(functools.partial(matrix_times_vector, matrix), vectors)

    def term(k: Any) -> jax.Array:
        left = lax.broadcast_in_dim(_entry(a, k, i), shape, [0, 2][: 1 + mapped[0]])
        return left * lax.broadcast_in_dim(_entry(b, k, j), shape, [1, 2][: 1 + mapped[1]])

    return _added(term, length)


def total(array: jax.Array, axis: int) -> jax.Array:
    """`array.sum(axis)`"""
    length = array.shape[axis]
    array = materialized(array) if length > 4 else array
    if axis == array.ndim - 1 and length >= LANES:
        return _along_rows(array)
    return _added(lambda k: _entry(array, k, axis), length)


def _along_rows(array: jax.Array) -> jax.Array:
    """A sum along the trailing axis, in a register's worth of running totals."""
    length = array.shape[-1]

    def cut(start: Any, size: int) -> jax.Array:
        return lax.dynamic_slice_in_dim(array, start, size, -1, allow_negative_indices=False)

    def across(array: jax.Array) -> jax.Array:
        return disguised_reduction("reduce_sum", array, [array.ndim - 1])

    if length <= 2 * LANES:
        return materialized(across(array))
    width = LANES if length < 16 * LANES else 2 * LANES
    whole, rest = divmod(length, width)
    totals = across(materialized(_added(lambda k: cut(k * width, width), whole)))
    return materialized(totals + across(cut(whole * width, rest)) if rest else totals)


def _added(term: Callable[[Any], jax.Array], count: int) -> jax.Array:
    """Σ term(k). A long sum is a loop, which bounds the time to compile it."""

    def written_out(first: Any, terms: int) -> jax.Array:
        return functools.reduce(operator.add, (term(first + k) for k in range(terms)))

    if count == 1:
        return term(0)
    if count <= _WRITTEN_OUT:
        return materialized(written_out(0, count))
    head = count % _PER_TURN or _PER_TURN

    def turn(i: jax.Array, so_far: jax.Array) -> jax.Array:
        return so_far + written_out(head + i * _PER_TURN, _PER_TURN)

    return lax.fori_loop(0, (count - head) // _PER_TURN, turn, written_out(0, head))


def _entry(array: jax.Array, k: Any, axis: int) -> jax.Array:
    if isinstance(k, int):
        return lax.index_in_dim(array, k, axis, keepdims=False)
    return lax.dynamic_index_in_dim(array, k, axis, keepdims=False, allow_negative_indices=False)
