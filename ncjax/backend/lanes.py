"""`vmap` that keeps the members on the trailing axis of every array, one to each vector lane.

A small network has no axis long enough to fill a vector register, but a block of networks does. `jax.vmap`
moves the mapped axis to the front at every broadcast, so this maps a traced program one operation at a time.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from ncjax.backend import expansion, jaxprs, xla


class Value(NamedTuple):
    """An array that all members share, or one with a trailing axis of members."""

    array: Any
    mapped: bool

    def spread(self, shape: tuple[int, ...], members: int) -> jax.Array:
        """The array as `shape` for each of the members."""
        rank = jnp.ndim(self.array) - self.mapped
        axes = [*range(rank), len(shape)] if self.mapped else [*range(rank)]
        return lax.broadcast_in_dim(self.array, (*shape, members), axes)


def evaluate(jaxpr: Any, inputs: Sequence[Value], members: int) -> list[Value]:
    """Run `jaxpr`, written for one member, on all of them. `inputs` start with its constants."""
    return jaxprs.interpret(jaxpr, inputs, partial(apply, members=members), partial(Value, mapped=False))


def apply(equation: JaxprEqn, operands: list[Value], members: int) -> list[Value]:
    name, arrays, mapped = equation.primitive.name, [a.array for a in operands], [a.mapped for a in operands]
    if name == "optimization_barrier":
        return list(map(Value, xla.materialized(arrays), mapped))
    if (result := _summing(equation, arrays, mapped, members)) is not None:
        return [Value(result, any(mapped))]
    if not any(mapped):
        return [Value(a, False) for a in jaxprs.bind(equation, *arrays)]
    if (result := _reshaping(equation, operands, members)) is not None:
        return [Value(result, True)]
    in_axes = [-1 if m else None for m in mapped]
    return [Value(a, True) for a in jax.vmap(lambda *a: jaxprs.bind(equation, *a), in_axes, -1)(*arrays)]


def _summing(equation: JaxprEqn, arrays: list[Any], mapped: list[bool], members: int) -> jax.Array | None:
    """Products and reductions, in forms that one kernel can hold; `None` for any other operation."""
    name, params, types = equation.primitive.name, equation.params, jaxprs.types(equation)
    if (axes := expansion.contracted(equation)) is not None:
        return expansion.product(arrays[0], arrays[1], axes, members, mapped)
    if name in xla.REDUCERS and jnp.issubdtype(types[0].dtype, jnp.floating) and types[0].size:
        if name == "reduce_sum" and len(params["axes"]) == 1:
            return expansion.total(arrays[0], *params["axes"])
        return xla.disguised_reduction(name, arrays[0], params["axes"])
    return None


def _reshaping(equation: JaxprEqn, operands: list[Value], members: int) -> jax.Array | None:
    """The operations for which `vmap` would move the members to the front; `None` for any other."""
    name, params, shapes = equation.primitive.name, equation.params, [t.shape for t in jaxprs.types(equation)]
    first, shape, rank = operands[0].array, shapes[-1], len(shapes[0])

    def for_all(count: int) -> list[jax.Array]:
        return [a.spread(own, members) for a, own in zip(operands[:count], shapes)]

    if name in xla.ELEMENTWISE:
        return jaxprs.bind(equation, *(a.spread(shape, members) for a in operands))[0]
    if name == "broadcast_in_dim":
        return lax.broadcast_in_dim(first, (*shape, members), (*params["broadcast_dimensions"], len(shape)))
    if name == "squeeze" or (name == "reshape" and not params["dimensions"]):
        return first.reshape(*shape, members)
    if name == "transpose":
        return first.transpose(*params["permutation"], rank)
    if name == "concatenate":
        return lax.concatenate(for_all(len(operands)), params["dimension"])
    if name in ("dynamic_slice", "dynamic_update_slice") and not any(a.mapped for a in operands[-rank:]):
        start = [*(a.array for a in operands[-rank:]), jnp.zeros_like(operands[-1].array)]
        if name == "dynamic_slice":
            return lax.dynamic_slice(first, start, (*shape, members), allow_negative_indices=False)
        table, patch = for_all(2)
        return lax.dynamic_update_slice(table, patch, start, allow_negative_indices=False)
    return None
