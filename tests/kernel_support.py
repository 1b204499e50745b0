"""Running a function in a chosen layout of the kernel, beside XLA."""

import jax
import numpy as np
from support import arrays

import ncjax as nc
from ncjax.kernel.vmap import Options, options

# (width, lanes): vectors of neighbours, and then vectors of members.
LAYOUTS = [(1, 1), (4, 1), (8, 1), (16, 1), (4, 4), (8, 8), (16, 16)]


def layout(width, lanes, hot=None):
    """Tiles, unrolling and transposing are kept for hot code. By default, all code at width 4 is hot."""
    hot = width == 4 if hot is None else hot
    return options(Options(width=width, lanes=lanes, calls=10**9 if hot else 1))


def in_kernel(fun, args, in_axes=0, chosen=(None, None)):
    """It fails unless the whole of `fun` is one kernel."""
    with layout(*chosen):
        lowered = jax.jit(nc.vmap(fun, in_axes, strict=True)).lower(*args)
    assert lowered.as_text().count("custom_call @ncjax_kernel") == 1
    return lowered.compile()(*args)


def assert_same(actual, expected, tolerance=0.0, note=""):
    """Whole numbers must be equal. With no tolerance, so must the signs of zeros."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(expected)]
    assert paths
    for path, a, b in zip(paths, arrays(actual), arrays(expected), strict=True):
        if a.dtype.kind == "f" and tolerance:
            scale = tolerance * (1 if a.dtype == np.float32 else 1e-8)
            np.testing.assert_allclose(a, b, scale, scale, strict=True, err_msg=f"{path} {note}")
            continue
        np.testing.assert_array_equal(a, b, strict=True, err_msg=f"{path} {note}")
        if a.dtype.kind == "f":
            np.testing.assert_array_equal(
                np.signbit(a) & (a == a), np.signbit(b) & (b == b), f"{path} {note}"
            )


def assert_agrees(fun, *args, in_axes=0, tolerance=0.0, layouts=LAYOUTS):
    expected = jax.jit(jax.vmap(fun, in_axes))(*args)
    for chosen in layouts:
        assert_same(in_kernel(fun, args, in_axes, chosen), expected, tolerance, f"in layout {chosen}")


def insisting():
    """Training fails unless a kernel does it."""
    return options(options.value._replace(strict=True))
