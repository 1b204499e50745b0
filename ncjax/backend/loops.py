"""A counted loop, written for one member, that stays one loop with one counter under `vmap`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap

from ncjax.backend import jaxprs, lanes, packing, xla
from ncjax.backend.lanes import Value

Carry = TypeVar("Carry")

_within_fused = ContextVar("within_fused", default=False)


def repeat(
    body: Callable[[jax.Array, Carry], Carry],
    start: Any,
    stop: Any,
    carry: Carry,
    *,
    fused: bool = False,
    wanted: Callable[[jax.Array, Carry], jax.Array] | None = None,
    quorum: Any = 0.0,
) -> Carry:
    """`lax.fori_loop`, which also ends once the share of members that want to go on is `quorum` or less.

    Mapped members go round together, from the first `start` to the last `stop`, so `body` must leave alone
    a member whose turn it is not. In return the counter is not mapped, and nor is anything drawn from it.
    A `fused` loop puts the members in vector lanes and is compiled as one kernel.
    """
    leaves, structure = jax.tree.flatten(carry)

    def votes(i: jax.Array, carry: Carry) -> list[jax.Array]:
        return [wanted(i, carry)] if wanted else []

    def turn(i: jax.Array, *leaves: jax.Array) -> list[jax.Array]:
        carry = body(i, jax.tree.unflatten(structure, leaves))
        return [*jax.tree.leaves(carry), *votes(i + 1, carry)]

    bounds = jnp.asarray(start, jnp.int32), jnp.asarray(stop, jnp.int32), jnp.asarray(quorum, jnp.float32)
    with _tracing(fused) as outermost:
        traced = jax.make_jaxpr(turn)(bounds[0], *leaves)
    loop = _Loop(traced.jaxpr, len(leaves), fused, outermost)
    mappable = custom_vmap(lambda *args: loop.run(0, [False] * len(args), args))
    mappable.def_vmap(lambda members, mapped, *args: (loop.run(members, mapped, args), [True] * len(leaves)))
    return jax.tree.unflatten(structure, mappable(*bounds, *traced.consts, *leaves, *votes(bounds[0], carry)))


@contextlib.contextmanager
def _tracing(fused: bool) -> Iterator[bool]:
    """Yield whether this is a fused loop inside no other: that one is the kernel."""
    within = _within_fused.get()
    token = _within_fused.set(fused or within)
    try:
        yield fused and not within
    finally:
        _within_fused.reset(token)


class _Loop(NamedTuple):
    turn: Any
    """A jaxpr from its constants, the counter and the carry to the next carry, and perhaps a vote."""
    carried: int
    fused: bool
    is_kernel: bool

    def run(self, members: int, mapped: Sequence[bool], args: Sequence[jax.Array]) -> list[jax.Array]:
        """The `mapped` arguments lead with an axis of `members`, which is 0 outside `vmap`."""
        start, stop, quorum = args[:3]
        if any(mapped[:3]):
            start, stop, quorum = jnp.min(start), jnp.max(stop), jnp.min(quorum)
        axis, count = -1 if self.fused else 0, len(self.turn.constvars)
        values = [Value(jnp.moveaxis(a, 0, axis) if m else a, m) for a, m in zip(args[3:], mapped[3:])]
        evaluate = lanes.evaluate if self.fused else _evaluate_members_first

        def for_each_member(value: Value) -> jax.Array:
            if value.mapped or not members:
                return value.array
            return (
                value.spread(jnp.shape(value.array), members)
                if self.fused
                else lax.broadcast(value.array, [members])
            )

        def go_on(state: list[jax.Array]) -> jax.Array:
            i, votes = state[0], state[1 + self.carried :]
            if not votes:
                return i < stop
            if not members:
                return (i < stop) & votes[0]
            return (i < stop) & (
                xla.disguised_reduction("reduce_sum", jnp.float32(votes[0]), [0]) > quorum * members
            )

        def advance(state: list[jax.Array]) -> list[jax.Array]:
            i, carry = state[0], [Value(a, members > 0) for a in state[1 : 1 + self.carried]]
            results = evaluate(self.turn, [*values[:count], Value(i, False), *carry], members)
            return [i + 1, *map(for_each_member, results)]

        def whole(*state: jax.Array) -> list[jax.Array]:
            if members or not self.fused or _writes_rows(self.turn):
                return lax.while_loop(go_on, advance, list(state))[1 : 1 + self.carried]
            return packing.while_loop(go_on, self.turn, args[3 : 3 + count], state)[1 : 1 + self.carried]

        state = [start, *map(for_each_member, values[count:])]
        results = xla.one_kernel(whole, *state) if self.is_kernel else whole(*state)
        return [jnp.moveaxis(a, axis, 0) if members else a for a in results]


def _writes_rows(turn: Any) -> bool:
    """Such a loop updates a matrix in place, which it could not if the matrix were packed."""
    return any(
        e.primitive.name == "dynamic_update_slice" and jaxprs.types(e)[0].ndim == 2
        for e in jaxprs.equations(turn)
    )


def _evaluate_members_first(jaxpr: Any, inputs: list[Value], members: int) -> list[Value]:
    def one(*arrays: jax.Array) -> list[jax.Array]:
        return jaxprs.evaluate(jaxpr, arrays)

    each = jax.vmap(one, [0 if a.mapped else None for a in inputs]) if members else one
    return [Value(a, members > 0) for a in each(*(a.array for a in inputs))]


def when(condition: jax.Array, change: Callable[[Carry], Carry], carry: Carry) -> Carry:
    """`change(carry)` if the condition holds, for one member in a fused loop.

    It is a loop of one turn or none, since XLA updates a loop's arrays in place but copies a conditional's.
    """
    return repeat(lambda _, carry: change(carry), 0, condition, carry, fused=True)


def row(array: jax.Array, index: jax.Array, axis: int = 0) -> jax.Array:
    """`array[index]` for an index in range, as a slice: indexing would make a gather."""
    return lax.dynamic_index_in_dim(array, index, axis, keepdims=False, allow_negative_indices=False)


def with_row(array: jax.Array, index: jax.Array, value: jax.Array) -> jax.Array:
    """`array.at[index].set(value)`, without the scatter."""
    return lax.dynamic_update_index_in_dim(array, value, index, 0, allow_negative_indices=False)
