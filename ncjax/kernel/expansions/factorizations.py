"""Cholesky, LU and QR factorizations of small matrices, and triangular solves, in LAPACK's conventions."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from ncjax.kernel.expansions.matrices import (
    at,
    diagonal,
    for_each_matrix,
    loop,
    positions,
    summed_rows,
    updated_rows,
    with_row,
)
from ncjax.kernel.program import Unsupported

_LARGEST = 64


@for_each_matrix(_LARGEST)
def cholesky(a: Array) -> Array:
    """Return L with A = L Lᵀ, from the lower triangle; or NaN, if A is not positive definite."""
    index = positions(len(a))

    def eliminate(k: Array, a: Array) -> Array:
        column = at(a, k, axis=1)
        column = jnp.where(index >= k, column / jnp.sqrt(at(column, k)), 0)
        return updated_rows(a, k, lambda i, row: with_row(row - at(column, i) * column, k, at(column, i)))

    factor = loop(len(a), eliminate, a)
    return jnp.where((diagonal(factor) > 0).all(), jnp.tril(factor), jnp.nan)


@for_each_matrix(_LARGEST)
def lu(a: Array) -> tuple[Array, Array, Array]:
    """Return L and U in one matrix, the row that each step swapped in, and the final order of the rows."""
    rows, columns = positions(len(a)), positions(a.shape[1])

    def eliminate(k: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        a, pivots, order = carry
        pivot = jnp.argmax(jnp.where(rows >= k, jnp.abs(at(a, k, axis=1)), -1)).astype(jnp.int32)
        top, displaced = summed_rows(a, k, lambda i, row: jnp.where(i == pivot, row, 0)), at(a, k)
        inverse, rest = 1 / jnp.where(at(top, k) == 0, 1, at(top, k)), jnp.where(columns > k, top, 0)

        def reduced(i: Array, row: Array) -> Array:
            row = jnp.where(i == pivot, displaced, row)
            multiple = at(row, k) * inverse
            return with_row(row - multiple * rest, k, multiple)

        a = updated_rows(with_row(a, k, top), k + 1, reduced)
        return a, with_row(pivots, k, pivot), _swapped(order, k, pivot)

    return loop(min(a.shape), eliminate, (a, positions(min(a.shape)), rows))


def _swapped(order: Array, k: Array, other: Array) -> Array:
    """Swap element `k`, which is the same for all members, with one of each member's own."""
    is_other = positions(len(order)) == other
    return with_row(jnp.where(is_other, at(order, k), order), k, jnp.where(is_other, order, 0).max())


def lu_pivots_to_permutation(pivots: Array, *, permutation_size: int) -> Array:
    """Return the order of the rows after these swaps."""

    def one(pivots: Array) -> Array:
        swap = lambda k, order: _swapped(order, k, at(pivots, k))  # noqa: E731
        return loop(len(pivots), swap, positions(permutation_size))

    return jnp.vectorize(one, signature="(k)->(m)")(pivots)


@for_each_matrix(_LARGEST)
def triangular_solve(
    a: Array,
    b: Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,
    unit_diagonal: bool,
) -> Array:
    """Solve A X = B, or X A = B, by substitution. The other triangle of A is never read."""
    if transpose_a == left_side:  # X A = B is Aᵀ Xᵀ = Bᵀ.
        a, lower = a.T, not lower
    rows = positions(len(a))[:, None]

    def substitute(step: Array, b: Array) -> Array:
        k = step if lower else len(a) - 1 - step
        column = at(a, k, axis=1)
        x = at(b, k) if unit_diagonal else at(b, k) / at(column, k)
        return with_row(jnp.where(rows > k if lower else rows < k, b - column[:, None] * x, b), k, x)

    x = loop(len(a), substitute, b if left_side else b.T)
    return x if left_side else x.T


def reflection(x: Array, k: Array) -> tuple[Array, Array, Array]:
    """Return v, τ and β such that I − τ v vᵀ takes `x[k:]` to (β, 0, …, 0), with `v[k]` = 1.

    As in LAPACK, β has the opposite sign to `x[k]`, unless there is nothing to do.
    """
    index, first = positions(len(x)), at(x, k)
    rest = jnp.where(index > k, x, 0)
    scale = jnp.maximum(jnp.abs(rest).max(), jnp.abs(first))
    is_done = (rest == 0).all()
    norm = scale * jnp.sqrt(jnp.square(first / scale) + jnp.square(rest / scale).sum())
    beta = jnp.where(is_done, first, -jnp.copysign(norm, first))
    v = jnp.where(index == k, 1, rest / jnp.where(is_done, 1, first - beta))
    return v, jnp.where(is_done, 0, (beta - first) / beta), beta


def reflected(a: Array, k: Array, v: Array, tau: Array) -> Array:
    """Return (I − τ v vᵀ) A, where `v[:k]` is 0. `tau` may have a factor for each column."""
    w = tau * summed_rows(a, k, lambda i, row: at(v, i) * row)
    return updated_rows(a, k, lambda i, row: row - at(v, i) * w)


@for_each_matrix(_LARGEST)
def geqrf(a: Array) -> tuple[Array, Array]:
    """Return R with the vectors of Householder's reflections below its diagonal, and their factors τ."""
    rows, columns = positions(len(a)), positions(a.shape[1])

    def reflect(k: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        a, taus = carry
        v, tau, beta = reflection(column := at(a, k, axis=1), k)
        column = jnp.where(rows > k, v, jnp.where(rows == k, beta, column))
        a = reflected(a, k, v, jnp.where(columns > k, tau, 0))
        return with_row(a, k, column, axis=1), with_row(taus, k, tau)

    return loop(min(a.shape), reflect, (a, jnp.zeros(min(a.shape), a.dtype)))


@for_each_matrix(_LARGEST)
def householder_product(a: Array, taus: Array) -> Array:
    """Return the first columns of the product of the reflections that `geqrf` left in `a`."""
    rows = positions(len(a))

    def reflect(step: Array, q: Array) -> Array:
        k = len(taus) - 1 - step
        return reflected(q, k, jnp.where(rows > k, at(a, k, axis=1), rows == k), at(taus, k))

    return loop(len(taus), reflect, jnp.eye(len(a), a.shape[1], dtype=a.dtype))


@for_each_matrix(_LARGEST)
def qr(a: Array, *, full_matrices: bool, pivoting: bool = False) -> tuple[Array, Array]:
    """Return an orthogonal Q and an upper triangular R, with A = Q R."""
    if pivoting:
        raise Unsupported("qr with pivoting")
    packed, taus = geqrf(a)
    width = len(a) if full_matrices else len(taus)
    vectors = jnp.pad(packed[:, : len(taus)], ((0, 0), (0, width - len(taus))))
    return householder_product(vectors, taus), jnp.triu(packed[:width])


TABLE: dict[str, Callable[..., object]] = {
    function.__name__: function
    for function in (cholesky, geqrf, householder_product, lu, lu_pivots_to_permutation, qr, triangular_solve)
}
