"""Which layout is quickest, on how many threads, and whether XLA would be quicker still."""

import math
from typing import NamedTuple

from ncjax.kernel.blocks import Block, Grid, Layout, generate
from ncjax.kernel.code import Machine
from ncjax.kernel.program import Program

_CYCLES_TO_WAKE = 2e5


class Plan(NamedTuple):
    block: Block
    workers: int
    cycles: float


def plan(program: Program, grid: Grid, machine: Machine, cores: int, lanes: int | None) -> Plan:
    """`lanes` overrides the choice."""
    everyone = tuple(range(len(grid.sizes)))

    def tried(layout: Layout) -> Plan:
        block = generate(program, grid, layout, machine)
        workers = int(max(1, min(cores, block.count, block.count * block.cycles / _CYCLES_TO_WAKE)))
        return Plan(block, workers, -(-block.count // workers) * block.cycles)

    if lanes:
        return tried(Layout(lanes, everyone if lanes > 1 else ()) if everyone else Layout(1))
    members = math.prod(grid.sizes)
    layouts = [Layout(1)] + [Layout(machine.width, everyone)] * (members > 1)
    return min(map(tried, layouts), key=lambda each: each.cycles)
