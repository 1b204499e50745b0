"""Small linear algebra in the kernel, by its residuals beside LAPACK's, on easy and hard matrices."""

import jax
import jax.numpy as jnp
import jax.scipy as jsp
import numpy as np
import pytest
from kernel_support import assert_agrees, in_kernel, on_the_cpu
from support import KEY

import ncjax as nc

QUICK = [("f4", (8, 8)), ("f8", (4, 1))]
TYPES_AND_LAYOUTS = pytest.mark.parametrize(("dtype", "chosen"), QUICK)


def sizes(quick, *others):
    return [quick, *(pytest.param(size, marks=pytest.mark.exhaustive) for size in others)]


def matrices(rows, columns, dtype, symmetric=False):
    """Random, ill-conditioned, singular, repeated, zero, tiny and huge matrices, then a NaN."""
    rng, k, limits = np.random.default_rng(rows), min(rows, columns), np.finfo(dtype)
    spectra = [rng.normal(size=k) for _ in range(6)]
    spectra += (
        np.geomspace(1, limits.eps, k),
        np.arange(k) % 2,
        np.ones(k),
        np.arange(k) // 2 - 1.0,
        np.eye(k)[0],
    )
    spectra += np.zeros(k), limits.tiny**0.7 * spectra[0], limits.max**0.7 * spectra[0], np.ones(k)
    found = [np.eye(rows, columns) * np.arange(columns), np.ones((rows, columns))]
    for spectrum in spectra:
        u, v = (np.linalg.qr(rng.normal(size=(n, k)))[0] for n in (rows, columns))
        found.append(u * spectrum @ (u if symmetric else v).T)
    found[-1][-1, 0] = np.nan
    return np.array(found, dtype)


def assert_residuals_like_lapacks(function, residuals, a, chosen):
    """Each residual, relative to the matrix, may be a few times LAPACK's or a few roundings for each row."""
    with jax.enable_x64():
        ours = in_kernel(function, [a], chosen=chosen)
        with on_the_cpu():
            theirs = jax.vmap(function)(a[:-1])
    assert np.isnan(jax.tree.leaves(ours)[0][-1]).any()
    for i, matrix in enumerate(a[:-1].astype(np.longdouble)):
        scale = np.abs(matrix).max() or 1
        own, lapacks = (
            [
                np.abs(r).max()
                for r in residuals(matrix / scale, scale, *(np.asarray(x[i], np.longdouble) for x in found))
            ]
            for found in (ours, theirs)
        )
        np.testing.assert_array_less(
            own, 4 * np.array(lapacks) + 3 * max(matrix.shape) * np.finfo(a.dtype).eps, f"{i}"
        )
    return jax.tree.map(lambda x: np.asarray(x[:-1]), ours), theirs


def off_identity(q):
    return q.T @ q - np.eye(q.shape[1])


@TYPES_AND_LAYOUTS
@pytest.mark.parametrize("n", sizes(7, 1, 2, 3, 16, 64))
def test_eigh(n, dtype, chosen):
    def residuals(a, scale, values, vectors):
        return a @ vectors - vectors * values / scale, off_identity(vectors)

    (values, _), _ = assert_residuals_like_lapacks(
        jnp.linalg.eigh, residuals, matrices(n, n, dtype, True), chosen
    )
    assert (np.diff(values) >= 0).all()


@TYPES_AND_LAYOUTS
@pytest.mark.parametrize("shape", sizes((7, 4), (1, 1), (3, 1), (2, 5), (24, 24), (40, 16)))
def test_svd(shape, dtype, chosen):
    def residuals(a, scale, u, values, vt):
        k = len(values)
        return a - u[:, :k] * (values / scale) @ vt[:k], off_identity(u), off_identity(vt.T)

    (_, values, _), _ = assert_residuals_like_lapacks(
        jnp.linalg.svd, residuals, matrices(*shape, dtype), chosen
    )
    assert (np.diff(values, append=0) <= 0).all()


@TYPES_AND_LAYOUTS
@pytest.mark.parametrize("shape", sizes((6, 4), (1, 1), (3, 7), (16, 16), (64, 64)))
def test_qr_has_lapacks_signs(shape, dtype, chosen):
    def residuals(a, scale, r, q):
        return a - q @ r / scale, off_identity(q), np.tril(r, -1)

    function = lambda a: jnp.linalg.qr(a, "complete")[::-1]  # noqa: E731
    (ours, _), (theirs, _) = assert_residuals_like_lapacks(
        function, residuals, matrices(*shape, dtype), chosen
    )
    np.testing.assert_allclose(ours[2:8], theirs[2:8], atol=1e-3)


@TYPES_AND_LAYOUTS
@pytest.mark.parametrize("shape", sizes((6, 6), (1, 1), (3, 7), (7, 3), (64, 64)))
def test_lu(shape, dtype, chosen):
    def residuals(a, scale, u, lower, p):
        return a - p @ lower @ u / scale, np.maximum(np.abs(lower) - 1, 0)

    assert_residuals_like_lapacks(
        lambda a: jsp.linalg.lu(a)[::-1], residuals, matrices(*shape, dtype), chosen
    )


RNG = np.random.default_rng(0)
GENERAL, B = (
    RNG.normal(size=(9, 5, 5)).astype("f4") + 3 * np.eye(5, dtype="f4"),
    RNG.normal(size=(5, 2)).astype("f4"),
)
DEFINITE = GENERAL @ GENERAL.mT + np.eye(5, dtype="f4")


def test_a_member_that_fails_gives_nan_and_leaves_the_others_alone():
    a = DEFINITE.copy()
    a[1], a[4], a[6, 2, 2] = -a[1], 0, np.nan
    assert_agrees(jnp.linalg.cholesky, a, tolerance=1e-5, layouts=[(8, 8), (4, 1)])
    is_finite = np.isfinite(in_kernel(lambda a: jnp.linalg.solve(a, B), [a])).all((1, 2))
    assert np.flatnonzero(~is_finite).tolist() == [4, 6]


def test_every_form_of_triangular_solve():
    def member(a):
        forms = ((left, lower, transposed) for left in (0, 1) for lower in (0, 1) for transposed in (0, 1))
        return [
            jax.lax.linalg.triangular_solve(
                a,
                B if left else B.T,
                left_side=bool(left),
                lower=bool(lower),
                transpose_a=bool(t),
                unit_diagonal=bool(left and lower),
            )
            for left, lower, t in forms
        ]

    assert_agrees(member, GENERAL, tolerance=1e-4, layouts=[(8, 8)])


BUILT_ON_THEM = {
    "solve": lambda a: jnp.linalg.solve(a, B),
    "inv": jnp.linalg.inv,
    "det and slogdet": lambda a: jnp.linalg.det(a) / 1e6 + jnp.linalg.slogdet(a)[1],
    "lstsq": lambda a: jnp.linalg.lstsq(a[:, :3], B)[0],
    "expm": lambda a: jsp.linalg.expm(-a / 9),
    "cg": lambda a: jsp.sparse.linalg.cg(a, B[:, 0], tol=1e-7)[0],
    "cho_solve": lambda a: jsp.linalg.solve(a, B, assume_a="pos"),
    "eigvalsh of a stack": lambda a: jnp.linalg.eigvalsh(jnp.stack([a, -a])) / 9,
    "qr": lambda a: jnp.linalg.qr(a)[0],
    "orthogonal": lambda a: a @ jax.nn.initializers.orthogonal()(KEY, (5, 3)) / 9,
}


@pytest.mark.parametrize("name", sizes("solve", *list(BUILT_ON_THEM)[1:]))
def test_what_is_built_on_them_and_its_gradient(name):
    def member(a):
        return jax.value_and_grad(lambda a: jnp.sin(BUILT_ON_THEM[name](a)).sum())(a)

    with jax.numpy_rank_promotion("allow"):
        assert_agrees(member, DEFINITE, tolerance=2e-3, layouts=[(8, 8)])


def test_a_gradient_from_outside_passes_through_a_solve():
    def total(vmap, a):
        return vmap(lambda a: jnp.linalg.solve(a, B).sum())(a).sum()

    ours, theirs = (
        jax.grad(total, 1)(vmap, GENERAL) for vmap in (lambda f: nc.vmap(f, strict=True), jax.vmap)
    )
    np.testing.assert_allclose(ours, theirs, 1e-3, 1e-4)


def test_a_large_matrix_is_left_to_lapack():
    with pytest.raises(NotImplementedError, match=r"eigh of a matrix of shape \(99, 99\)"):
        nc.vmap(jnp.linalg.eigvalsh, strict=True)(np.zeros((2, 99, 99), "f4"))
