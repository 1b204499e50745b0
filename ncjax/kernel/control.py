"""Loops and branches. Their state is overwritten in place, and where members disagree, under a mask."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ncjax.kernel.arithmetic import any_lane, apply, clamp_index
from ncjax.kernel.arrays import Array, Buffer
from ncjax.kernel.builder import Builder
from ncjax.kernel.code import BOOL, Index, Number, constant
from ncjax.kernel.orientation import FULLY_GATHERED
from ncjax.kernel.program import (
    GUESSED_ITERATIONS,
    KernelProgram,
    Shape,
    Value,
    carry_of,
    in_place_operands,
    varying_in_loop,
    varying_outputs,
)
from ncjax.kernel.scope import Scope
from ncjax.kernel.views import along, view

_WORTH_TRANSPOSING = 2**16
"""A larger constant is transposed only if all of it is gathered, since each block makes its own copy."""
_WORTH_UNMASKING = 16


def overwrite(b: Builder, buffers: Sequence[Buffer], arrays: Sequence[Array]) -> None:
    """Give the buffers these values, all as if at once, though the arrays may read any of the buffers.

    Those of one shape are written in one pass, which reads an element of all before it writes any. An array
    that would read anything else that is overwritten by then is copied first.
    """
    passes: dict[tuple[Shape, bool], list[tuple[Buffer, Array]]] = defaultdict(list)
    for buffer, array in sorted(zip(buffers, arrays, strict=True), key=lambda pair: -pair[0].size):
        if array is not buffer:
            passes[buffer.shape, buffer.varying].append((buffer, array))
    written = set()
    for pairs in passes.values():
        targets = {buffer for buffer, _ in pairs}
        written |= {buffer.memory for buffer in targets}
        for k, (buffer, array) in enumerate(pairs):
            if any(memory in written and source not in targets for memory, source in array.reads):
                pairs[k] = buffer, b.materialize(array)
    for pairs in passes.values():
        b.assign(*pairs)


@contextmanager
def _only(b: Builder, members: Number, share: float = 1.0) -> Iterator[None]:
    """Run the enclosed code for these members alone, and skip it if there are none."""
    outer = b.mask
    with b.if_then(any_lane(b, members), share):
        b.mask = members if members.count > 1 else outer
        yield
    b.mask = outer


def _among_active(b: Builder, members: Number) -> Number:
    return apply(b, "and", members, b.mask) if b.mask and members.count > 1 else members


def _enter(scope: Scope) -> tuple[list[Array], list[Buffer], list[bool]]:
    """Return a loop's constants, its carry in writable memory, and which of its operands vary."""
    flags, span = varying_in_loop(scope.step, [x.varying for x in scope.operands]), carry_of(scope.step)
    carry = [_unmasked(scope.b, scope.writable_operand(k, flags[k])) for k in range(span.start, span.stop)]
    return [_loop_constant(scope.b, x) for x in scope.operands[: span.start]], carry, flags


def _unmasked(b: Builder, x: Buffer) -> Buffer:
    """Copy a small carry that holds inactive members' numbers, so that the loop's stores need no mask."""
    needs_mask = b.mask and x.varying and x.memory.mask is not b.mask
    return (
        b.materialize(x, True, x.axes[-1] if x.axes else -1)
        if needs_mask and x.size <= _WORTH_UNMASKING
        else x
    )


def _loop_constant(b: Builder, x: Array) -> Array:
    """Prepare a loop's constant for many reads: store it if it is costly, or transpose it if strided."""
    inner = b.preferred_inner_axis(x.shape, x.varying)
    is_fully_gathered = any(
        b.axis_penalties.get((x.shape, a)) == FULLY_GATHERED for a, f in enumerate(x.strided_loads) if not f
    )
    should_transpose = (
        inner >= 0 and x.strided_loads[inner] and (x.size <= _WORTH_TRANSPOSING or is_fully_gathered)
    )
    return b.materialize(x, inner=inner) if x.cost or (should_transpose and not b.open_loops) else x


def _rows(b: Builder, out: Value, varying: bool) -> Buffer:
    """Allocate a scan's stacked output, with each row laid out as a carry of its shape would be."""
    inner = b.preferred_inner_axis(out.shape[1:], varying)
    return b.new_buffer(out.shape, out.dtype, varying, inner + 1 if inner >= 0 else -1)


def _row(b: Builder, x: Array, i: Index) -> Array:
    return view(b, x, x.shape[1:], along(range(1, len(x.shape))), [i] + [0] * len(x.shape[1:]))


def scan(
    scope: Scope,
    outs: Sequence[Value],
    *,
    body: KernelProgram,
    fixed: int,
    carried: int,
    length: int,
    reverse: bool,
) -> list[Array]:
    b, (constants, carry, flags) = scope.b, _enter(scope)
    # Short rows that all members share are quicker to compute beforehand, in vectors.
    xs = [
        x if x.varying or x.size >= length * b.machine.width else b.materialize_if_costly(x)
        for x in scope.operands[fixed + carried :]
    ]
    ys = [_rows(b, out, flag) for out, flag in zip(outs[carried:], body.varying(flags)[carried:])]

    def iteration(i: Index, _: list[Number]) -> None:
        i = i * -1 + (length - 1) if reverse else i
        results = scope.run(body, [*constants, *carry, *(_row(b, x, i) for x in xs)], carry)
        overwrite(b, [*carry, *(b.sub_buffer(y, [i], y.shape[1:]) for y in ys)], results)

    b.loop(length, iteration)
    return [*carry, *ys]


def while_loop(
    scope: Scope, outs: Sequence[Value], *, test: KernelProgram, body: KernelProgram, fixed: int, carried: int
) -> list[Array]:
    """What members share, such as a counter, stays shared. Each keeps a copy from its own last iteration."""
    b, (constants, carry, flags) = scope.b, _enter(scope)
    diverges = test.varying(flags)[0]
    kept = [
        b.materialize(x, True) if diverges and not x.varying and scope.is_used(out) else x
        for x, out in zip(carry, outs)
    ]
    # A member that is inactive here never starts, since its carry may be anything.
    active = b.mask if diverges and b.mask else constant(True, BOOL)
    going = b.materialize(b.filled((), active, diverges))
    with b.loop_region(GUESSED_ITERATIONS) as again:
        members = apply(b, "and", b.at(going, ()), b.at(scope.run(test, [*constants, *carry])[0], ()))
        b.masked_store((going, (), members))
        with _only(b, members):
            overwrite(b, carry, scope.run(body, [*constants, *carry], carry))
            overwrite(b, kept, carry)
            b.line(f"br label %{again}, {b.loop_hint(1)}")
            b.emit_label(f"{again}.unreachable")
    return list(kept)


def cond(scope: Scope, outs: Sequence[Value], *, branches: Sequence[KernelProgram]) -> list[Array]:
    """Each branch runs for the members that take it, if there are any."""
    b, flags = scope.b, varying_outputs(scope.step, [x.varying for x in scope.operands])
    donated = _donated(scope, flags)
    results = [
        donated.get(k)
        or b.new_buffer(out.shape, out.dtype, flags[k], b.preferred_inner_axis(out.shape, flags[k]))
        for k, out in enumerate(outs)
    ]
    index, *operands = scope.operands
    which = b.emit_index(clamp_index(b, b.at(index, ()), len(branches) - 1)[0])
    for k, branch in enumerate(branches):
        members = _among_active(b, apply(b, "eq", which, constant(k, which.dtype)))
        with _only(b, members, 1 if members.count > 1 else 1 / len(branches)):
            overwrite(b, results, scope.run(branch, operands, list(donated.values())))
    return list(results)


def _donated(scope: Scope, flags: Sequence[bool]) -> dict[int, Buffer]:
    """Give result k the memory of an operand that some branch returns as it, updated in place or not."""
    donors = {
        k: source
        for k, source in in_place_operands(scope.step).items()
        if scope.operands[source].varying == flags[k]
    }
    return {k: scope.writable_operand(source, flags[k]) for k, source in donors.items()}
