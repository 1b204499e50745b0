"""What a call over many members becomes: a kernel, or `jax.vmap` for XLA to compile."""

import functools
from collections.abc import Sequence

import jax

from ncjax.kernel.blocks import Grid
from ncjax.kernel.call import Call, as_bits, from_bits, over
from ncjax.kernel.cpu import ffi, sharing
from ncjax.kernel.cpu import planning as cpu_planning
from ncjax.kernel.cuda import launch as cuda_launch
from ncjax.kernel.cuda import planning as cuda_planning
from ncjax.kernel.jax_internals import mlir
from ncjax.kernel.options import leave_to_xla, log
from ncjax.kernel.program import Unsupported
from ncjax.kernel.reading import is_key
from ncjax.kernel.target import Launch, Target

TARGETS = {
    "cpu": Target(cpu_planning.plan, ffi.call),
    "cuda": Target(cuda_planning.plan, cuda_launch.call),
}


def lower(
    ctx: mlir.LoweringRuleContext, *operands: mlir.ir.Value, call: Call, grid: Grid
) -> Sequence[mlir.ir.Value]:
    launch = _launch(ctx.module_context, call, grid)
    function = functools.partial(_run, launch, call, grid) if launch else over(grid, call)
    return mlir.lower_fun(function, multiple_results=True)(ctx, *operands)


def _launch(module: mlir.ModuleContext, call: Call, grid: Grid) -> Launch | None:
    """Choose a kernel, or else XLA on shares of the members. `None` leaves all to the program around it."""
    target = None
    try:
        target = call.options.target or _target_of(module)
        if all(grid.sizes) and (plan := target.plan(call.program, grid, call.options)):
            return functools.partial(target.launch, plan)
    except Unsupported as reason:
        leave_to_xla(call.options, reason)
    if target is TARGETS["cpu"] and all(grid.sizes) and (count := sharing.shares(call, grid)) > 1:
        log.info("Threads run XLA's program on %d shares of the members.", count)
        return sharing.launch(call, grid, count)
    return None


def _target_of(module: mlir.ModuleContext) -> Target:
    if module.lowering_parameters.for_export:
        raise Unsupported("an exported program")
    if len(module.platforms) > 1 or module.platforms[0] not in TARGETS:
        raise Unsupported(f"the platform {' or '.join(module.platforms)}")
    if getattr(module.axis_context, "num_devices", 0) != 1:
        raise Unsupported("a program that is sharded over devices")
    return TARGETS[module.platforms[0]]


def _run(launch: Launch, call: Call, grid: Grid, *arrays: jax.Array) -> list[jax.Array]:
    """Keys cross into the kernel and back as their bits."""
    avals = call.jaxpr.out_avals
    types = [((*a.shape, 2), "uint32") if is_key(a) else (a.shape, a.dtype) for a in avals]
    shapes = [jax.ShapeDtypeStruct((*grid.sizes, *shape), dtype) for shape, dtype in types]
    return from_bits(launch(shapes, as_bits(arrays)), avals)
