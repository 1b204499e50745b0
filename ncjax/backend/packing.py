"""One member in one kernel. It has no lanes to fill, so its matrices are packed to make their loops long.

LLVM vectorises only an innermost loop, and only a long one. So a matrix with short rows is turned on its
side, and elementwise work takes it as a vector. The traced program, a user's rule included, sees none of it.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from ncjax.backend import expansion, jaxprs, lanes, xla
from ncjax.backend.lanes import Value

Form = Callable[[], jax.Array]

_SHORTEST_JOINED_ROW = 48
"""An outer product with rows this long is computed within the update's loop, which saves a pass."""


class Matrix:
    """A matrix in three forms, each traced only if it is asked for. Those not given derive from the rest."""

    def __init__(
        self,
        shape: tuple[int, ...],
        plain: Form | None = None,
        rows: Form | None = None,
        flat: Form | None = None,
    ) -> None:
        self.shape, self.is_turned, self.is_flat = shape, _is_turned(shape), flat is not None
        # Not `cached_property`: on Python 3.11 all instances share its lock, and two threads would deadlock.
        self.plain: Form = cache(plain or (lambda: self._turn(self.rows())))
        self.rows: Form = cache(rows or self._derived_rows)
        """With the long axis last."""
        self.flat: Form = cache(flat or (lambda: _reshaped(self.rows(), (math.prod(shape),))))
        """The rows end to end."""

    def _derived_rows(self) -> jax.Array:
        return _reshaped(self.flat(), _upright(self.shape)) if self.is_flat else self._turn(self.plain())

    def _turn(self, array: jax.Array) -> jax.Array:
        return array.T if self.is_turned else array


def _is_turned(shape: tuple[int, ...]) -> bool:
    return shape[1] < min(shape[0], xla.SHORTEST_LOOP)


def _upright(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[::-1] if _is_turned(shape) else shape


def _reshaped(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """A reshape is free on its own. Fused into a loop, it costs a division for each element, and a copy."""
    if max(array.shape) == max(shape):
        return array.reshape(shape)
    return xla.materialized(xla.materialized(array).reshape(shape))


def _matrix(value: Any) -> Matrix:
    return value if isinstance(value, Matrix) else Matrix(value.shape, plain=lambda: value)


def _pack(value: Any) -> Any:
    """A matrix as a vector, and any other array as it is."""
    return _matrix(value).flat() if isinstance(value, Matrix) or jnp.ndim(value) == 2 else value


def _packed(array: jax.Array, shape: tuple[int, ...], plain: Form | None = None) -> Any:
    """The value of `shape` for which `_pack` gave `array`."""
    return Matrix(shape, plain, flat=lambda: array) if len(shape) == 2 else array


def _plain(value: Any) -> Any:
    return value.plain() if isinstance(value, Matrix) else value


def while_loop(
    go_on: Callable[..., Any], turn: Any, constants: Sequence[jax.Array], state: Sequence[jax.Array]
) -> list[jax.Array]:
    """`state` is a counter and then what the jaxpr `turn` returns, which it takes back as far as it needs."""
    shapes, packed_constants = list(map(jnp.shape, state)), list(map(_pack, constants))
    returned = set(map(id, turn.outvars))

    def apply(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        # What the loop carries is stored anyway, so later work may as well read it flat.
        return [
            _packed(_pack(a), a.shape) if id(variable) in returned else a
            for variable, a in zip(equation.outvars, _apply(equation, operands))
        ]

    def advance(state: list[jax.Array]) -> list[jax.Array]:
        fixed = [_packed(a, jnp.shape(c), partial(_plain, c)) for a, c in zip(packed_constants, constants)]
        carried = list(map(_packed, state, shapes))[: len(turn.invars)]
        return [state[0] + 1, *map(_pack, jaxprs.interpret(turn, fixed + carried, apply, _plain))]

    return list(map(_plain, map(_packed, lax.while_loop(go_on, advance, list(map(_pack, state))), shapes)))


def _apply(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
    name, shapes = equation.primitive.name, [each.shape for each in jaxprs.types(equation)]
    if name == "optimization_barrier":
        return list(map(_packed, xla.materialized(list(map(_pack, operands))), shapes))
    if name == "xla_metadata_value":
        return operands
    if axes := expansion.contracted(equation):
        return [_product(_matrix(operands[0]), _matrix(operands[1]), axes)]
    if name in xla.ELEMENTWISE and len(shapes[-1]) == 2:
        return [_elementwise(equation, [_spread(a, shapes[-1]) for a in operands])]
    if name == "broadcast_in_dim" and list(map(len, shapes)) == [0, 2]:
        return [_spread(operands[0], shapes[-1])]
    if name == "reduce_sum" and list(map(len, shapes)) == [2, 1]:
        matrix = _matrix(operands[0])
        return [expansion.total(matrix.rows(), equation.params["axes"][0] ^ matrix.is_turned)]
    return [a.array for a in lanes.apply(equation, [Value(_plain(a), False) for a in operands], 0)]


def _spread(value: Any, shape: tuple[int, ...]) -> Matrix:
    if not isinstance(value, Matrix) and not jnp.ndim(value):
        everywhere = partial(lax.broadcast, value)
        return Matrix(
            shape, rows=lambda: everywhere(_upright(shape)), flat=lambda: everywhere([math.prod(shape)])
        )
    return _matrix(value if value.shape == shape else jnp.broadcast_to(_plain(value), shape))


def _elementwise(equation: JaxprEqn, operands: list[Matrix]) -> Matrix:
    def rows() -> jax.Array:
        return jaxprs.bind(equation, *(a.rows() for a in operands))[0]

    def flat() -> jax.Array:
        return jaxprs.bind(equation, *(a.flat() for a in operands))[0]

    return Matrix(operands[0].shape, rows=rows, flat=flat if all(a.is_flat for a in operands) else None)


def _product(a: Matrix, b: Matrix, axes: tuple[int, int]) -> Any:
    shape, is_outer = (a.shape[1 - axes[0]], b.shape[1 - axes[1]]), a.shape[axes[0]] == 1
    factors = [(m.rows(), axis ^ m.is_turned) for m, axis in zip((a, b), axes)]
    (left, i), (right, j) = factors[::-1] if _is_turned(shape) else factors
    result = Matrix(shape, rows=lambda: expansion.product(left, right, (i, j), 0, [False, False]))
    return result if is_outer and max(shape) >= _SHORTEST_JOINED_ROW else _packed(result.flat(), shape)
