"""Which layout is quickest, on how many threads, and whether XLA would be quicker still."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import joblib

from ncjax.kernel.blocks import Grid, Layout
from ncjax.kernel.code import Machine
from ncjax.kernel.cpu import native
from ncjax.kernel.cpu.builder import BlockFunction, generate_block
from ncjax.kernel.cpu.xla_cost import traffic, xla_cycles
from ncjax.kernel.options import KernelOptions, log
from ncjax.kernel.program import KernelProgram, Shape

_CYCLES_TO_CALL, _CYCLES_TO_WAKE = 2000, 1e5
"""What XLA takes to call a kernel, and the least work that is worth another thread."""
_CYCLES_TO_WRITE = 500
"""For each character of a layout. Another one is not tried if the kernel is done sooner than that."""


class CpuPlan(NamedTuple):
    block: BlockFunction
    workers: int
    cycles: float


def plan(program: KernelProgram, grid: Grid, options: KernelOptions) -> CpuPlan | None:
    """Return the quickest kernel, or `None` if XLA is as quick."""
    machine, cores = native.host()._replace(width=options.width or native.host().width), joblib.cpu_count()
    best = _quickest(program, grid, machine, cores, options.lanes, options.calls)
    is_decided = options.strict or options.lanes or options.calls == 1
    if not (is_decided or _beats_xla(best, program, grid, machine, cores)):
        log.info("XLA does the work, since it is as fast on arrays this large, or on so little arithmetic.")
        return None
    lanes = best.block.layout.lanes
    holds = f"{lanes} members" if lanes > 1 else "neighbours along an axis"
    log.info("A kernel does the work for %d member(s), with %s in a vector.", math.prod(grid.sizes), holds)
    return best


def _quickest(
    program: KernelProgram, grid: Grid, machine: Machine, cores: int, lanes: int | None, calls: int
) -> CpuPlan:
    """Write out the promising layouts, and return the quickest. `lanes` overrides the choice."""
    all_axes = tuple(a for a, size in enumerate(grid.sizes) if size > 1 or lanes)
    is_open_ended = any(step.name == "while" for step in program.all_steps())

    def tried(lanes: int, axes: Sequence[int]) -> CpuPlan:
        layout = Layout(lanes, tuple(axes)) if lanes > 1 and axes else Layout(1)
        block = generate_block(program, grid, layout, machine, calls)
        wanted = cores if is_open_ended else block.count * block.cycles / _CYCLES_TO_WAKE
        workers = int(max(1, min(cores, block.count, wanted)))
        return CpuPlan(block, workers, -(-block.count // workers) * block.cycles * _cache_misses(block.arena))

    def quickest(*plans: CpuPlan) -> CpuPlan:
        return min(plans, key=lambda each: each.cycles)

    share = -(-math.prod(grid.sizes) // cores)
    width = min(machine.width, 1 << (share - 1).bit_length())
    if lanes or width == 1:
        return tried(lanes or 1, all_axes)
    best = quickest(*(tried(width, axes) for axes in _promising(grid, all_axes, width)))
    if not is_open_ended and best.cycles * calls < _CYCLES_TO_WRITE * len(best.block.text):
        return best
    if narrow := _short_axis(program, grid, all_axes, width):
        best = quickest(best, tried(*narrow))
    # Code that waits for its results has time for a second vector, and would wait as long for one member.
    if best.block.stall_share > 0.1 and share > width:
        best = quickest(best, tried(2 * width, best.block.layout.axes))
    return best if best.block.stall_share > 0.3 and share >= width else quickest(best, tried(1, ()))


def _promising(grid: Grid, all_axes: Shape, width: int) -> list[Shape]:
    """List the sets of axes to take a vector's members from. Along a single axis, they share more."""
    choices = dict.fromkeys([*((a,) for a in all_axes if 2 * grid.sizes[a] > width), all_axes])
    varying = {axes: {k for k, f in enumerate(grid.mapped) if any(f[a] for a in axes)} for axes in choices}
    sizes = {axes: math.prod(grid.sizes[a] for a in axes) for axes in choices}
    waste = {axes: -size % width / size for axes, size in sizes.items()}
    kept: list[Shape] = []
    for axes in sorted(choices, key=lambda axes: (waste[axes], len(varying[axes]))):
        if not any(varying[better] <= varying[axes] for better in kept):
            kept.append(axes)
    return kept


def _short_axis(program: KernelProgram, grid: Grid, all_axes: Shape, width: int) -> Layout | None:
    """Propose part-filled vectors along a short innermost axis, if its members can share random draws.

    A few settings of one seed then draw a stream's patterns once. Little else is worth the empty lanes.
    """
    *outer, inner = all_axes
    draws = any(times > 1 and s.outputs[0].dtype == "uint64" for s, times in program.steps_with_frequency())
    shares_more = any(not flags[inner] and any(flags[a] for a in outer) for flags in grid.mapped)
    is_promising = draws and shares_more and 2 < grid.sizes[inner] <= width / 2
    return Layout(1 << (grid.sizes[inner] - 1).bit_length(), (inner,)) if is_promising else None


def _cache_misses(arena: int) -> float:
    return 1 + 0.04 * math.log2(max(1, arena / 2**14)) + 0.25 * math.log2(max(1, arena / 2**20))


def _beats_xla(plan: CpuPlan, program: KernelProgram, grid: Grid, machine: Machine, cores: int) -> bool:
    flags, members = [any(each) for each in grid.mapped], math.prod(grid.sizes)
    moved = traffic([*program.inputs, *program.outputs], [*flags, *[True] * len(program.outputs)], members)
    alike = _cache_misses(min(plan.block.arena, 2**22))  # XLA misses the cache too, but blocks its products.
    ours = _CYCLES_TO_CALL + plan.cycles / alike + moved / plan.workers
    return ours < xla_cycles(program, flags, members, machine.width, cores) + moved / cores
