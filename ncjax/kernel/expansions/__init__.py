"""Composite operations, written in JAX in terms of simpler ones. To add one, add a function to a table."""

from collections.abc import Callable

from ncjax.kernel.expansions import keys, reductions, shapes, sorting, windows

EXPANSIONS: dict[str, Callable[..., object]] = {
    **keys.TABLE,
    **reductions.TABLE,
    **shapes.TABLE,
    **sorting.TABLE,
    **windows.TABLE,
}
