"""Passes over a program's steps, which remove waste and fix where numbers are rounded."""

from collections import Counter
from collections.abc import Sequence

from ncjax.kernel.program import Step, Value

# A sum's name, with a product as its first operand and as its second.
_FUSED = {
    "add": ("fmuladd", "fmuladd"),
    "add_any": ("fmuladd", "fmuladd"),
    "sub": ("multiply_subtract", "subtract_multiply"),
}


def simplified(steps: Sequence[Step], outputs: Sequence[Value]) -> list[Step]:
    return _needed(_fused(_needed(steps, outputs), outputs), outputs)


def _needed(steps: Sequence[Step], outputs: Sequence[Value]) -> list[Step]:
    live, kept = set(outputs), []
    for step in reversed(steps):
        if not live.isdisjoint(step.outputs):
            live.update(step.inputs)
            kept.append(step)
    return kept[::-1]


def _fused(steps: Sequence[Step], outputs: Sequence[Value]) -> list[Step]:
    """With products joined to their sums. Left to LLVM, an array computed twice might be rounded two ways."""
    uses = Counter([*outputs, *(value for step in steps for value in step.inputs)])
    products = {s.outputs[0]: s.inputs for s in steps if s.name == "mul" and uses[s.outputs[0]] == 1}

    def joined(step: Step) -> Step:
        out = step.outputs[0]
        if step.name in _FUSED and out.dtype.kind == "f":
            for side in (1, 0):
                term, other = step.inputs[side], step.inputs[1 - side]
                if term in products and term.shape == out.shape:
                    return Step(_FUSED[step.name][side], [*products[term], other], step.outputs, {})
        return step

    return list(map(joined, steps))
