"""What a call over many members becomes: a kernel, or `jax.vmap` for XLA to compile."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import joblib

from ncjax.kernel import ffi, native, planning
from ncjax.kernel.blocks import Grid
from ncjax.kernel.program import Program, Unsupported
from ncjax.kernel.reading import is_key, read

Flat = Callable[..., Sequence[jax.Array]]
log = logging.getLogger("ncjax")


class Options(NamedTuple):
    """`width` and `lanes` override the host's vectors and the choice of layout, so that tests reach them all."""

    plain: bool = False
    strict: bool = False
    width: int | None = None
    lanes: int | None = None
    calls: int = 10
    """How often the kernel is thought to run, which decides where long code is worth compiling."""


@dataclass(eq=False, repr=False)
class Call:
    """A function for one member. If it gives another's tangents, it knows that one, and of which arguments."""

    jaxpr: Any
    options: Options
    primal: "tuple[Call, Sequence[int]] | None" = None
    _program: Program | None = None

    def __call__(self, *arrays: Any) -> list[jax.Array]:
        return jax.core.eval_jaxpr(self.jaxpr.jaxpr, self.jaxpr.consts, *arrays)

    def __repr__(self) -> str:
        return str(self.jaxpr)

    @property
    def program(self) -> Program:
        self._program = self._program or read(self.jaxpr)
        return self._program


def over(grid: Grid, function: Flat) -> Flat:
    for a in reversed(range(len(grid.sizes))):
        function = jax.vmap(
            function, [0 if flags[a] else None for flags in grid.mapped], axis_size=grid.sizes[a]
        )
    return function


def leave_to_xla(options: Options, *reason: str) -> None:
    if options.strict:
        raise Unsupported(
            f"nc.vmap has no kernel for {' '.join(reason)}. Without strict=True, XLA does the work."
        )
    log.info("XLA does the work, since there is no kernel for %s.", " ".join(reason))


def lowered(call: Call, grid: Grid) -> Flat:
    options, cores = call.options, joblib.cpu_count()
    machine = native.host()._replace(width=options.width or native.host().width)
    try:
        plan = planning.plan(call.program, grid, machine, cores, options.lanes, options.calls)
    except Unsupported as reason:
        leave_to_xla(options, *reason.args)
        return over(grid, call)
    if not (options.strict or options.lanes or planning.beats_xla(plan, call.program, grid, machine, cores)):
        log.info("XLA does the work, since it is as fast on arrays this large, or on so little arithmetic.")
        return over(grid, call)
    lanes = plan.block.layout.lanes
    holds = f"{lanes} members" if lanes > 1 else "neighbours along an axis"
    log.info("A kernel does the work for %d member(s), with %s in a vector.", math.prod(grid.sizes), holds)

    def run(*arrays: Any) -> list[jax.Array]:
        avals = call.jaxpr.out_avals
        types = [((*a.shape, 2), "uint32") if is_key(a) else (a.shape, a.dtype) for a in avals]
        shapes = [jax.ShapeDtypeStruct((*grid.sizes, *shape), dtype) for shape, dtype in types]
        results = ffi.call(plan, shapes, [jax.random.key_data(a) if is_key(a) else a for a in arrays])
        return [
            jax.random.wrap_key_data(r, impl="threefry2x32") if is_key(a) else r
            for r, a in zip(results, avals)
        ]

    return run
