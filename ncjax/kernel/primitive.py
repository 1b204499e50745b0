"""The JAX operation "this function, over this grid of members", and how each transformation changes it."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from ncjax.kernel.blocks import Grid
from ncjax.kernel.expansions import EXPANSIONS
from ncjax.kernel.lowering import Call, Flat, Options, leave_to_xla, log, lowered, over
from ncjax.kernel.program import Unsupported
from ncjax.kernel.reading import read

kernel_p = core.Primitive("ncjax_kernel")
kernel_p.multiple_results = True
EXPANSIONS[kernel_p.name] = lambda *arrays, call, grid: over(grid, call)(*arrays)


def in_kernel(function: Callable[[], Any], options: Options) -> Any:
    """`function()` as one member. Each `jax.vmap` around this adds an axis of members to the same kernel."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)()

    def flat(*closed_over: Any) -> list[jax.Array]:
        return jax.core.eval_jaxpr(traced.jaxpr, closed_over)

    names = {equation.primitive.name for equation in traced.eqns}
    if traced.effects:
        leave_to_xla(options, "a function with side effects")
    if traced.effects or (kernel_p.name in names and not names & {"scan", "while"}):
        results = flat(*traced.consts)  # A kernel inside takes on the members.
    else:
        results = _bind(flat, Grid((), ((),) * len(traced.consts)), traced.consts, options)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _member_types(grid: Grid, arrays: Sequence[Any]) -> list[Any]:
    avals = map(jax.typeof, arrays)
    return [
        jax.ShapeDtypeStruct(a.shape[sum(flags) :], a.dtype, weak_type=a.weak_type)
        for a, flags in zip(avals, grid.mapped)
    ]


def _bind(
    function: Flat, grid: Grid, arrays: Sequence[Any], options: Options, primal: Any = None
) -> list[jax.Array]:
    jaxpr = jax.make_jaxpr(lambda *a: function(*a))(*_member_types(grid, arrays))
    return kernel_p.bind(*arrays, call=Call(jaxpr, options, primal), grid=grid)


@kernel_p.def_abstract_eval
def _types(*avals: Any, call: Call, grid: Grid) -> list[Any]:
    return [jax.core.ShapedArray((*grid.sizes, *a.shape), a.dtype, a.weak_type) for a in call.jaxpr.out_avals]


@dataclass(frozen=True)
class _Traced:
    """An eager call is found again by what it computes, so that it is neither stale nor compiled twice."""

    identity: tuple[Any, ...]
    call: Call = field(compare=False)


@functools.lru_cache(32)
def _jitted(traced: _Traced, grid: Grid) -> Flat:
    return jax.jit(lambda *arrays: kernel_p.bind(*arrays, call=traced.call, grid=grid))


@kernel_p.def_impl
def _eagerly(*arrays: Any, call: Call, grid: Grid) -> Sequence[jax.Array]:
    try:
        identity = repr(call.program), call.options, *call.jaxpr.in_avals, *call.jaxpr.out_avals
    except Unsupported as reason:
        leave_to_xla(call.options, *reason.args)
        return over(grid, call)(*arrays)
    return _jitted(_Traced(identity, call), grid)(*arrays)


def _lowering(ctx: Any, *operands: Any, call: Call, grid: Grid) -> Any:
    module, obstacle = ctx.module_context, None
    if module.lowering_parameters.for_export:
        obstacle = "an exported program"
    elif tuple(module.platforms) != ("cpu",):
        obstacle = f"the platform {module.platforms[0]}"
    elif getattr(module.axis_context, "num_devices", 0) != 1:
        obstacle = "a program that is sharded over devices"
    if obstacle:
        leave_to_xla(call.options, obstacle)
    function = lowered(call, grid) if math.prod(grid.sizes) and not obstacle else over(grid, call)
    return mlir.lower_fun(function, multiple_results=True)(ctx, *operands)


def _batched(arrays: Sequence[Any], axes: Sequence[int | None], *, call: Call, grid: Grid) -> Any:
    size = next(a.shape[axis] for a, axis in zip(arrays, axes) if axis is not None)
    arrays = [a if axis is None else jnp.moveaxis(a, axis, 0) for a, axis in zip(arrays, axes)]
    flags = [axis is not None for axis in axes]
    wider = Grid((size, *grid.sizes), tuple((flag, *own) for flag, own in zip(flags, grid.mapped)))
    results = kernel_p.bind(*arrays, call=call, grid=wider)
    differ = _differing(call, flags) if size else [True] * len(results)
    return [r if flag else r[0] for r, flag in zip(results, differ)], [0 if flag else None for flag in differ]


def _differing(call: Call, flags: Sequence[bool]) -> Sequence[bool]:
    """`out_axes=None` needs to know. A custom derivative may differ between members though its value does not."""
    everything = [True] * len(call.jaxpr.out_avals)
    try:
        return (
            everything
            if call.primal or all(call.program.varying(flags))
            else read(call.jaxpr, True).varying(flags)
        )
    except Unsupported:
        return everything


def _is_real(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)


def _of(call: Flat, arrays: Sequence[Any], chosen: Sequence[int]) -> Flat:
    """The call's real results, as a function of the `chosen` arguments."""

    def function(*values: Any) -> list[jax.Array]:
        return list(
            filter(_is_real, call(*(dict(zip(chosen, values)).get(k, a) for k, a in enumerate(arrays))))
        )

    return function


def _jvp(arrays: Sequence[Any], tangents: Sequence[Any], *, call: Call, grid: Grid) -> Any:
    """The tangents get a call of their own, which is linear in them, and so can be transposed."""
    results, n = kernel_p.bind(*arrays, call=call, grid=grid), len(arrays)
    moving = [
        k for k, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero) and _is_real(tangent)
    ]

    def forward(*a: Any) -> list[jax.Array]:
        return jax.jvp(_of(call, a[:n], moving), tuple(a[k] for k in moving), a[n:])[1]

    both = grid._replace(mapped=(*grid.mapped, *(grid.mapped[k] for k in moving)))
    found = iter(
        _bind(forward, both, [*arrays, *(tangents[k] for k in moving)], call.options, (call, moving))
    )
    return results, [
        next(found) if _is_real(r) else ad.Zero(jax.typeof(r).to_tangent_aval()) for r in results
    ]


def _transposed(cotangents: Sequence[Any], *arrays: Any, call: Call, grid: Grid) -> list[Any]:
    """One kernel goes forward again and then back, so that no member's intermediate results leave it."""
    linear = [k for k, a in enumerate(arrays) if ad.is_undefined_primal(a)]
    primal, chosen = call, linear
    if call.primal and linear[0] >= (n := len(arrays) - len(call.primal[1])):
        primal, chosen = call.primal[0], [call.primal[1][k - n] for k in linear]
    n = len(primal.jaxpr.in_avals)
    point = [jnp.zeros(a.aval.shape, a.aval.dtype) if k in linear else a for k, a in enumerate(arrays[:n])]
    cotangents = [
        ad.instantiate_zeros(c) for c, aval in zip(cotangents, call.jaxpr.out_avals) if _is_real(aval)
    ]

    def backward(*a: Any) -> list[jax.Array]:
        return list(jax.vjp(_of(primal, a[:n], chosen), *(a[k] for k in chosen))[1](list(a[n:])))

    shared = [[a for a, flag in enumerate(grid.mapped[k]) if not flag] for k in chosen]
    if _sums_too_much(primal, [k for k, axes in zip(chosen, shared) if axes]):
        whole = over(Grid(grid.sizes, grid.mapped[:n]), primal)
        found = jax.vjp(_of(whole, point, chosen), *(point[k] for k in chosen))[1](cotangents)
    else:
        both = Grid(grid.sizes, (*grid.mapped[:n], *[(True,) * len(grid.sizes)] * len(cotangents)))
        found = [
            each.sum(axes)
            for each, axes in zip(_bind(backward, both, [*point, *cotangents], call.options), shared)
        ]
    return [dict(zip(linear, found)).get(k) for k in range(len(arrays))]


def _sums_too_much(call: Call, shared: Sequence[int]) -> bool:
    """A kernel finds each member's gradient of what they share. XLA sums them within its products."""
    size = sum(call.jaxpr.in_avals[k].size for k in shared)
    has_loop = any(equation.primitive.name == "scan" for equation in call.jaxpr.eqns)
    if too_much := size > (2048 if has_loop else 128) and not call.options.strict:
        log.info(
            "XLA does the work of the gradient, since it is faster for %d numbers that members share.", size
        )
    return too_much


def _pruned(used: Sequence[bool], *context: Any) -> Any:
    """Results that nothing reads are not computed."""
    equation = context[-1]
    call, needed = equation.params["call"], [any(used)] * len(equation.invars)
    if all(used) or not any(used) or call.primal:
        return needed, equation if any(used) else None
    jaxpr = jax.make_jaxpr(lambda *a: [r for r, flag in zip(call(*a), used) if flag])(*call.jaxpr.in_avals)
    outputs = [variable for variable, flag in zip(equation.outvars, used) if flag]
    return needed, equation.replace(
        outvars=outputs, params={**equation.params, "call": Call(jaxpr, call.options)}
    )


mlir.register_lowering(kernel_p, _lowering)
batching.primitive_batchers[kernel_p] = _batched
ad.primitive_jvps[kernel_p] = _jvp
ad.primitive_transposes[kernel_p] = _transposed
pe.dce_rules[kernel_p] = _pruned
