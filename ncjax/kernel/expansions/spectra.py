"""The eigenvalues of small symmetric matrices, and the singular values of any, with their vectors.

A vector's sign is free, and so is the choice of vectors for a repeated value. They may differ from LAPACK's.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ncjax.kernel.expansions.factorizations import geqrf, qr, reflected, reflection
from ncjax.kernel.expansions.matrices import (
    at,
    diagonal,
    for_each_matrix,
    loop,
    magnitude,
    positions,
    summed_rows,
    updated_rows,
    with_row,
)

_LARGEST, _LARGEST_SVD = 64, 24
_MOST_ITERATIONS = 40
"""Both methods need under ten. A matrix that has not converged after so many gives NaN, as in LAPACK."""


class _Tridiagonal(NamedTuple):
    """A symmetric tridiagonal T, and orthonormal rows Z, such that the original matrix is Zᵀ T Z."""

    on: Array
    beside: Array
    """`beside[i]` joins rows `i` and `i + 1`. The last is 0."""
    vectors: Array


@for_each_matrix(_LARGEST)
def eigh(a: Array, *, lower: bool, sort_eigenvalues: bool) -> tuple[Array, Array]:
    """Return the eigenvectors as columns and the rising eigenvalues, by QL steps on a tridiagonal form."""
    a = a if lower else a.T
    a = jnp.where(positions(len(a))[:, None] >= positions(len(a)), a, a.T)
    scale, tolerance = magnitude(a), float(jnp.finfo(a.dtype).eps)

    def isolate(k: Array, t: _Tridiagonal) -> _Tridiagonal:
        """Iterate until row `k` is no longer joined to the next, and so holds an eigenvalue."""
        return lax.while_loop(
            lambda carry: (jnp.abs(at(carry[0].beside, k)) > tolerance) & (carry[1] < _MOST_ITERATIONS),
            lambda carry: (_ql_step(carry[0], k, tolerance), carry[1] + 1),
            (t, np.int32(0)),
        )[0]

    t = _tridiagonal(a / scale)
    t = loop(len(a) - 1, isolate, t) if len(a) > 1 else t
    has_converged = (jnp.abs(t.beside) <= tolerance).all() & jnp.isfinite(scale)
    values, vectors = _sorted(t.on, t.vectors)
    return jnp.where(has_converged, vectors.T, jnp.nan), jnp.where(has_converged, scale * values, jnp.nan)


def _tridiagonal(a: Array) -> _Tridiagonal:
    """Reduce a symmetric matrix by Householder's reflections, applied from both sides.

    Only the lower triangle is kept right, which is all that is read at the end.
    """

    def reflect(k: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        a, vectors = carry
        v, tau, _ = reflection(at(a, k, axis=1), k + 1)
        p = tau * summed_rows(a, k + 1, lambda i, row: at(v, i) * row)
        w = p - tau / 2 * (p @ v) * v
        a = updated_rows(a, k + 1, lambda i, row: row - at(v, i) * w - at(w, i) * v)
        return a, reflected(vectors, k + 1, v, tau)

    a, vectors = loop(max(0, len(a) - 2), reflect, (a, jnp.eye(len(a), dtype=a.dtype)))
    return _Tridiagonal(diagonal(a), diagonal(a, offset=1), vectors)


def _ql_step(t: _Tridiagonal, top: Array, tolerance: float) -> _Tridiagonal:
    """Make one QL step with Wilkinson's shift on the rows from `top` down, by rotations from the last up.

    The shift is explicit, so the step passes through rows that are not joined. All members can therefore
    rotate the same rows, wherever their own matrices have split.
    """
    last, coupling = len(t.on) - 1, at(t.beside, top)
    gap = (at(t.on, top + 1) - at(t.on, top)) / (2 * coupling)
    shift = at(t.on, top) - coupling / (gap + jnp.copysign(jnp.sqrt(gap * gap + 1), gap))

    def rotate(
        step: Array, carry: tuple[_Tridiagonal, Array, Array, Array]
    ) -> tuple[_Tridiagonal, Array, Array, Array]:
        (on, beside, vectors), pivot, last_cos, last_sin = carry
        i = last - 1 - step
        above, joint = at(on, i) - shift, at(beside, i)
        is_split = jnp.abs(joint) <= tolerance
        joint = jnp.where(is_split, 0, joint)
        length = jnp.where(is_split, pivot, jnp.sqrt(pivot * pivot + joint * joint))
        cos, sin = jnp.where(is_split, 1, pivot / length), jnp.where(is_split, 0, joint / length)
        rotated_joint = last_cos * joint
        on = with_row(on, i + 1, shift + last_cos * pivot + sin * (cos * rotated_joint + sin * above))
        beside = with_row(beside, i + 1, last_sin * length)
        t = _Tridiagonal(on, beside, _rotated(vectors, i, i + 1, cos, sin))
        return t, cos * above - sin * rotated_joint, cos, sin

    one = jnp.ones_like(shift)
    t, pivot, cos, sin = loop(last - top, rotate, (t, t.on[last] - shift, one, 0 * one))
    return _Tridiagonal(
        with_row(t.on, top, shift + cos * pivot), with_row(t.beside, top, sin * pivot), t.vectors
    )


def _rotated(a: Array, i: Array, j: Array, cos: Array, sin: Array) -> Array:
    """Rotate two rows in their plane."""
    x, y = at(a, i), at(a, j)
    return with_row(with_row(a, i, cos * x - sin * y), j, sin * x + cos * y)


def _sorted(values: Array, rows: Array) -> tuple[Array, Array]:
    """Sort the values into rising order, and the rows with them."""
    index = positions(len(values))
    precedes = (values[:, None] < values) | ((values[:, None] == values) & (index[:, None] < index))
    goes_to = precedes.sum(0, jnp.int32) == index[:, None]
    return jnp.where(goes_to, values, 0).sum(1), goes_to.astype(rows.dtype) @ rows


@for_each_matrix(_LARGEST_SVD)
def svd(a: Array, *, full_matrices: bool, compute_uv: bool) -> tuple[Array, ...]:
    """Return the falling singular values, U and Vᵀ. Jacobi's rotations make the columns orthogonal."""
    if len(a) < a.shape[1]:
        values, *vectors = svd(a.T, full_matrices=full_matrices, compute_uv=compute_uv)
        return values, *(each.T for each in reversed(vectors))
    scale, width = magnitude(a), a.shape[1]
    a = a / scale
    # R has the singular values and the V of A, but fewer rows.
    columns, vt, has_converged = _orthogonalized(jnp.triu(geqrf(a)[0][:width]).T)
    values, vt = _sorted(-jnp.sqrt(jnp.square(columns).sum(1)), vt)
    results = [-scale * values]
    if compute_uv:
        # Dividing A V by the singular values would leave U undefined where they are 0.
        u, r = qr(a @ vt.T, full_matrices=full_matrices)
        results += u, jnp.where(diagonal(r[:width])[:, None] < 0, -vt, vt)
    return tuple(jnp.where(has_converged & jnp.isfinite(scale), each, jnp.nan) for each in results)


def _orthogonalized(rows: Array) -> tuple[Array, Array, Array]:
    """Rotate pairs of rows until all are orthogonal. Return them, the rotation, and whether it converged."""
    eps, identity = jnp.finfo(rows.dtype).eps, jnp.eye(len(rows), dtype=rows.dtype)
    pairs = jnp.array(np.stack(np.triu_indices(len(rows), 1), 1), jnp.int32)

    def rotate(carry: tuple[Array, Array, Array], pair: Array) -> tuple[tuple[Array, Array, Array], None]:
        (rows, rotation, has_moved), (i, j) = carry, pair
        x, y = at(rows, i), at(rows, j)
        xx, yy, xy = x @ x, y @ y, x @ y
        # A row that is only rounding noise would never settle.
        is_due = (jnp.abs(xy) > 2 * eps * jnp.sqrt(xx) * jnp.sqrt(yy)) & (jnp.minimum(xx, yy) > eps**4)
        gap = (yy - xx) / (2 * xy)
        is_due &= jnp.abs(gap) < eps**-2
        tan = jnp.where(is_due, 1 / (gap + jnp.copysign(jnp.sqrt(gap * gap + 1), gap)), 0)
        cos = 1 / jnp.sqrt(tan * tan + 1)
        rows, rotation = (_rotated(each, i, j, cos, cos * tan) for each in (rows, rotation))
        return (rows, rotation, has_moved | is_due), None

    def sweep(carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        rows, rotation, _, sweeps = carry
        return *lax.scan(rotate, (rows, rotation, jnp.bool_(False)), pairs)[0], sweeps + 1

    if len(rows) == 1:
        return rows, identity, jnp.bool_(True)
    start = rows, identity, jnp.bool_(True), jnp.int32(0)
    rows, rotation, has_moved, _ = lax.while_loop(lambda c: c[2] & (c[3] < _MOST_ITERATIONS), sweep, start)
    return rows, rotation, ~has_moved


TABLE: dict[str, Callable[..., object]] = {"eigh": eigh, "svd": svd}
