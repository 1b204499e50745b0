"""A guess at XLA's time, so that the kernel is used only where it is faster."""

import math
from collections.abc import Sequence

from ncjax.kernel import arithmetic
from ncjax.kernel.program import KernelProgram, Step, Value, varying_in_loop, varying_outputs
from ncjax.kernel.reading import REFUSED

_LAUNCH = 250
"""The cycles to start one of XLA's own kernels."""
_BYTES = 16
"""What a core moves in a cycle."""
_ROUTINE = 10
"""The cycles for each number that comes from an operation without a rule."""
_WORTH_SHARING = 2e5
"""The cycles of an operation that XLA shares out over cores to any gain."""
_FREE = ("broadcast_in_dim", "transpose", "reshape", "squeeze", "slice", "rev", "iota", "windows")


def traffic(values: Sequence[Value], flags: Sequence[bool], members: int) -> float:
    """Estimate the cycles to read or write these arrays."""
    sizes = (v.size * v.dtype.itemsize * (members if flag else 1) for v, flag in zip(values, flags))
    return sum(sizes) / _BYTES


def xla_cycles(program: KernelProgram, flags: Sequence[bool], members: int, width: int, cores: int) -> float:
    def shared_out(cycles: float) -> float:
        return cycles / max(1, min(cores, cycles / _WORTH_SHARING))

    varying, total = {value for value, flag in zip(program.inputs, flags) if flag}, 0.0
    for step in program.steps:
        flags = [value in varying for value in step.inputs]
        found = varying_outputs(step, flags)
        varying.update(value for value, flag in zip(step.outputs, found) if flag)
        count = members if any(found) else 1
        if step.programs:
            flags = flags[1:] if step.name == "cond" else varying_in_loop(step, flags)
            moved = _LAUNCH * len(step.outputs) + shared_out(
                traffic(step.programs[-1].outputs, found, members)
            )
            total += step.iterations * (
                moved + sum(xla_cycles(p, flags, members, width, cores) for p in step.programs)
            )
        elif step.name == REFUSED:  # XLA's routines, such as an FFT, take one member after another.
            total += _LAUNCH + _ROUTINE * count * sum(v.size for v in step.outputs)
        elif step.name in arithmetic.NAMES:
            # XLA hashes keys in a loop of several passes.
            slowness = 12 if step.outputs[0].dtype == "uint64" else 1
            additions = arithmetic.cost(step.name, step.params) * count * step.outputs[0].size
            total += shared_out(slowness * additions / (2 * width))
        elif step.name not in _FREE:
            cycles = traffic(step.outputs, found, members) + count * _member_cycles(
                step, flags, members, width
            )
            total += _LAUNCH + shared_out(cycles)
    return total


def _member_cycles(step: Step, flags: Sequence[bool], members: int, width: int) -> float:
    """Estimate one member's cycles in a step. XLA's libraries reach their peak on long axes only."""
    x, out = step.inputs[0], step.outputs[0]
    if step.name == "dot_general":
        (summed, _), (shared, _) = step.params["dimension_numbers"]
        terms, batch = (math.prod(x.shape[a] for a in axes) for axes in (summed, shared))
        sides = [
            v.size / max(1, terms * batch) * (members if flag and not all(flags) else 1)
            for v, flag in zip(step.inputs, flags)
        ]
        slowness = min(2 * width, 1 + 64 / max(1, min(terms, *sides)))
        return out.size * terms / (2 * width) * slowness
    if step.name.startswith("reduce"):
        return x.size * x.dtype.itemsize / _BYTES + 8 * out.size
    adjacent = math.prod(step.params.get("slice_sizes", out.shape)[-1:])
    return 2.0 * out.size / max(1, adjacent // width)
