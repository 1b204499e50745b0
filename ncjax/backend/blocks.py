"""Under `vmap`, take the members a block at a time, so that each block's arrays stay in the cache."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap

from ncjax.backend.jaxprs import evaluate
from ncjax.backend.layout import Layout
from ncjax.backend.trees import Tree, is_key

T = TypeVar("T")
Flat = Callable[..., list[jax.Array]]
Variant = Callable[[int], tuple[Flat, Layout]]
"""The function and the layout for a number of members."""


def in_blocks(function: Callable[[Layout], T], layout_for: Callable[[int], Layout], shuffles: bool) -> T:
    """Call `function`. However many `vmap`s enclose the call, their members run in a layout's blocks."""
    # The number of members is unknown until later, when nothing can be traced again: so trace for one, and
    # for many. That turns whatever the function closes over, a user's traced settings too, into arguments.
    few, many = layout_for(1), layout_for(sys.maxsize)
    traces = {
        each: jax.make_jaxpr(partial(function, each), return_shape=True)()
        for each in dict.fromkeys([few, many])
    }
    constants, structure = jax.tree.flatten([trace.consts for trace, _ in traces.values()])

    def variant(members: int) -> tuple[Flat, Layout]:
        layout = few if layout_for(members) == few else many
        jaxpr, place = traces[layout][0].jaxpr, list(traces).index(layout)
        return lambda *args: evaluate(jaxpr, jax.tree.unflatten(structure, args)[place]), layout

    results = _with_rule(variant(1)[0], partial(_over_members, variant, shuffles))(*constants)
    return jax.tree.unflatten(jax.tree.structure(traces[few][1]), results)


def one_at_a_time(function: Callable[[], T]) -> T:
    """Call `function`, which the members of any enclosing `vmap` take in turn."""
    return in_blocks(lambda _: function(), lambda _: Layout(1), shuffles=False)


def with_own_draws(function: Callable[[], T], keys: Tree) -> T:
    """Call `function`, which may draw from `keys`. Mapped `rbg` keys would all draw from the first one."""
    kinds = {str(jax.random.key_impl(key)) for key in jax.tree.leaves(keys) if is_key(key)}
    kinds.add(jax.config.jax_default_prng_impl)  # type: ignore[attr-defined]
    return one_at_a_time(function) if kinds & {"rbg", "unsafe_rbg"} else function()


def _with_rule(flat: Flat, under_vmap: Callable[[int, list[bool]], Flat]) -> Flat:
    def rule(members: int, mapped: list[bool], *args: jax.Array) -> tuple[list[jax.Array], list[bool]]:
        results = under_vmap(members, mapped)(*args)
        return results, [True] * len(results)

    function = custom_vmap(flat)
    function.def_vmap(rule)
    return function


def _over_members(variant: Variant, shuffles: bool, members: int, mapped: Sequence[bool]) -> Flat:
    """A function over the leading axis of the mapped arguments, ready for a further `vmap`."""
    flat, layout = variant(members)
    width = layout.width_for(members)

    def run(*args: jax.Array) -> list[jax.Array]:
        if width == 1:
            return _in_turn(flat, mapped, args)
        side_by_side = jax.vmap(flat, [0 if m else None for m in mapped])
        places = jnp.minimum(jnp.arange(-(-members // width) * width), members - 1).reshape(-1, width)
        results = _in_turn(side_by_side, mapped, [a[places] if m else a for a, m in zip(args, mapped)])
        return [a.reshape(places.size, *a.shape[2:])[:members] for a in results]

    def mapped_again(outer: int, also: list[bool]) -> Flat:
        # If the inner axis fills blocks, they are kept to it, since it may share one order of presentation.
        if shuffles and width > 7 and 4 * members >= 3 * width:
            return _over_members(lambda _: (run, Layout(1)), False, outer, also)

        def merged(*args: jax.Array) -> list[jax.Array]:
            either = [a or b for a, b in zip(also, mapped)]
            args = tuple(_merge(a, (outer, members), axes) for a, *axes in zip(args, also, mapped))
            results = _over_members(variant, shuffles, outer * members, either)(*args)
            return [a.reshape(outer, members, *a.shape[1:]) for a in results]

        return merged

    return _with_rule(run, mapped_again)


def _in_turn(flat: Flat, mapped: Sequence[bool], args: Sequence[jax.Array]) -> list[jax.Array]:
    def one(own: list[jax.Array | None]) -> list[jax.Array]:
        return flat(*(shared if a is None else a for a, shared in zip(own, args)))

    return lax.map(one, [a if m else None for a, m in zip(args, mapped)])


def _merge(array: jax.Array, sizes: tuple[int, int], present: Sequence[bool]) -> jax.Array:
    """Two mapped axes as one, where the array may have either, both or neither."""
    if not any(present):
        return array
    rest = array.shape[sum(present) :]
    array = array.reshape(*(size if p else 1 for size, p in zip(sizes, present)), *rest)
    return jnp.broadcast_to(array, (*sizes, *rest)).reshape(sizes[0] * sizes[1], *rest)
