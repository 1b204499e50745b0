"""A function for one member, the JAX primitive that runs it over a grid, and XLA's way to do that."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import compress
from typing import NamedTuple

import jax

from ncjax.kernel.blocks import Grid
from ncjax.kernel.jax_internals import (
    Jaxpr,
    Primitive,
    ShapedArray,
    evaluate,
    trace,
    with_constants_as_inputs,
    without_dead_code,
)
from ncjax.kernel.options import KernelOptions
from ncjax.kernel.program import KernelProgram
from ncjax.kernel.reading import Aval, is_key, read
from ncjax.kernel.rewrites import REWRITES, enable_x64_if, has_64_bit_types

type Arrays = Sequence[jax.Array]
type Flat = Callable[..., Arrays]
"""A function from arrays to a sequence of arrays."""


class Primal(NamedTuple):
    """What a tangent call is the derivative of. The two calls' results correspond one to one.

    The tangent call's last arguments are this call's arguments, followed by the tangents of those at the
    positions `differentiated`.
    """

    call: Call
    differentiated: Sequence[int]


@dataclass(eq=False, repr=False)
class Call:
    """A traced function for one member. If it has a `primal`, it is a tangent call."""

    jaxpr: Jaxpr
    options: KernelOptions
    primal: Primal | None = None

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        with self.precision():
            return evaluate(self.jaxpr, *arrays)

    def __repr__(self) -> str:
        return str(self.jaxpr)

    @cached_property
    def program(self) -> KernelProgram:
        return read(self.jaxpr)

    def precision(self) -> AbstractContextManager[object]:
        """Enable 64-bit types within a block if the function has them, as it may have enabled them itself."""
        return enable_x64_if(self._has_64_bit_types)

    @cached_property
    def _has_64_bit_types(self) -> bool:
        return has_64_bit_types(self.jaxpr.eqns, self.jaxpr.in_avals + self.jaxpr.out_avals)

    def keeping(self, results: Sequence[bool]) -> Call:
        """Return a call with the same arguments that computes only the flagged results."""
        primal = self.primal and self.primal._replace(call=self.primal.call.keeping(results))
        return Call(without_dead_code(self.jaxpr, results)[0], self.options, primal)

    def pruned(self, results: Sequence[bool]) -> tuple[Call, list[bool]]:
        """As `keeping`, but drop the arguments that are no longer needed. Also return which remain."""
        if not self.primal:
            jaxpr, needed = without_dead_code(self.jaxpr, results, inputs=False)
            return Call(jaxpr, self.options), needed
        # Only tangents can go, since the transpose evaluates the primal call on the other arguments.
        source, differentiated = self.primal
        others = len(self.jaxpr.invars) - len(differentiated)
        jaxpr, needed = without_dead_code(
            self.jaxpr, results, [True] * others + [False] * len(differentiated)
        )
        primal = Primal(source.keeping(results), list(compress(differentiated, needed[others:])))
        return Call(jaxpr, self.options, primal), needed


kernel_p = Primitive("ncjax_kernel")
kernel_p.multiple_results = True
# Inside another kernel, the members become ordinary axes.
REWRITES[kernel_p.name] = lambda equation: over(equation.params["grid"], equation.params["call"])


@kernel_p.def_abstract_eval
def _result_types(*avals: ShapedArray, call: Call, grid: Grid) -> list[ShapedArray]:
    return [ShapedArray((*grid.sizes, *a.shape), a.dtype, a.weak_type) for a in call.jaxpr.out_avals]


def bind(
    function: Flat, grid: Grid, arrays: Arrays, options: KernelOptions, primal: Primal | None = None
) -> Arrays:
    """Trace the function for one member, and run it over the grid."""
    types = [
        jax.ShapeDtypeStruct(aval.shape[sum(flags) :], aval.dtype, weak_type=aval.weak_type)
        for aval, flags in zip(map(jax.typeof, arrays), grid.mapped)
    ]
    jaxpr = trace(function, types)
    # A custom derivative may close over a tracer, so constants become arguments that all members share.
    shared = ((False,) * len(grid.sizes),) * len(jaxpr.consts)
    call = Call(with_constants_as_inputs(jaxpr), options, primal)
    with call.precision():
        return kernel_p.bind(*jaxpr.consts, *arrays, call=call, grid=Grid(grid.sizes, shared + grid.mapped))


def for_operands(grid: Grid, kept: Sequence[bool]) -> Grid:
    """Return the grid of a call that has kept only the flagged operands."""
    return Grid(grid.sizes, tuple(compress(grid.mapped, kept)))


def as_bits(arrays: Arrays) -> list[jax.Array]:
    """Replace keys by their bits, in which form they leave an XLA program."""
    return [jax.random.key_data(a) if is_key(a) else a for a in arrays]


def from_bits(arrays: Arrays, avals: Sequence[Aval]) -> list[jax.Array]:
    """Undo `as_bits`, given the types that the arrays had."""
    return [
        jax.random.wrap_key_data(a, impl="threefry2x32") if is_key(aval) else a
        for a, aval in zip(arrays, avals)
    ]


def over(grid: Grid, function: Flat) -> Flat:
    """Map a function for one member over the grid with `jax.vmap`."""
    for axis in reversed(range(len(grid.sizes))):
        in_axes = [0 if flags[axis] else None for flags in grid.mapped]
        if grid.sizes[axis] == 1:
            function = partial(_for_one_member, function, in_axes)
        else:
            function = jax.vmap(function, in_axes, axis_size=grid.sizes[axis])
    return function


def _for_one_member(function: Flat, in_axes: Sequence[int | None], *arrays: jax.Array) -> Arrays:
    """Map over an axis of length 1 without `jax.vmap`, which would run both sides of every branch."""
    results = function(*(a if axis is None else a[0] for a, axis in zip(arrays, in_axes)))
    return [jax.lax.expand_dims(result, [0]) for result in results]
