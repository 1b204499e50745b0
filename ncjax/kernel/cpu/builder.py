"""The code of a CPU kernel: vector loads and stores, a stack and an arena, and the function's entry."""

from typing import NamedTuple, override

import numpy as np

from ncjax.kernel.arithmetic import apply
from ncjax.kernel.arrays import Memory, arena_offsets
from ncjax.kernel.blocks import Grid, Layout, generate
from ncjax.kernel.builder import GATHER_CYCLES, Builder
from ncjax.kernel.code import BOOL, Affine, Index, Machine, Number, constant, index_of, ramp, type_of
from ncjax.kernel.program import KernelProgram

_SMALL, _STACK_BYTES = 16, 2**16
"""Buffers of so few elements go on the stack, whence LLVM moves them to registers, up to so many bytes."""
_NEAR = 4
"""Numbers that lie no further apart are picked out of one long load."""


class BlockFunction(NamedTuple):
    """The function `@run`, which does the work of any one of `count` blocks of members."""

    layout: Layout
    count: int  # type: ignore[assignment]
    text: str
    tables: list[np.ndarray]
    arena: int
    """The bytes of working memory that it needs."""
    cycles: float
    stall_share: float
    """The share of the cycles that wider vectors would not add to."""


def generate_block(
    program: KernelProgram, grid: Grid, layout: Layout, machine: Machine, calls: int
) -> BlockFunction:
    b = CpuBuilder(program, machine, layout.lanes)
    count = generate(b, program, grid, layout, calls)
    text, arena = b.finish()
    return BlockFunction(
        layout, count, text, b.tables, arena, b.cycles / b.frequency, b.stall_cycles / max(b.cycles, 1)
    )


class CpuBuilder(Builder):
    """The function takes a table of `%pointers` to XLA's buffers, and an `%arena` for its own."""

    def __init__(self, program: KernelProgram, machine: Machine, lanes: int) -> None:
        super().__init__(program, machine, lanes)
        self._arena: list[Memory] = []
        self._stack_bytes = 0

    @override
    def allocate(self, memory: Memory, size: int, dtype: np.dtype) -> None:
        if size <= _SMALL and self._stack_bytes + memory.bytes <= _STACK_BYTES:
            alignment = min(64, 1 << memory.bytes.bit_length())
            self.entry.append(f"{memory.pointer} = alloca [{memory.bytes} x i8], align {alignment}")
            self._stack_bytes += memory.bytes
        else:
            self._arena.append(memory)

    @override
    def pointer_to(self, number: int) -> str:
        name = f"%p{len(self.entry)}"
        self.entry.append(f"{name}.at = getelementptr ptr, ptr %pointers, i64 {number}")
        self.entry.append(f"{name} = load ptr, ptr {name}.at")
        return name

    @override
    def read(self, memory: Memory, dtype: np.dtype, offset: Index) -> Number:
        if spaced := _evenly_spaced(offset):
            first, stride, count = spaced
            if 0 < stride <= _NEAR:
                span = self.read(memory, dtype, first + ramp(stride * (count - 1) + 1))
                return self.shuffle(span, span, range(0, span.count, stride))
            return self.vector([self.read(memory, dtype, first + k * stride) for k in range(count)])
        pointer, count, is_scattered = self._address(memory, dtype, offset)
        vector = type_of(dtype, count)
        if not is_scattered:
            text = f"load {vector}, ptr {pointer}, align {dtype.itemsize}"
            return self.emit(text, dtype, count, 0.3 * count.bit_count())
        name = _masked("gather", dtype, count)
        self.declare(f"{vector} @{name}(<{count} x ptr>, i32, <{count} x i1>, {vector})")
        arguments = f"<{count} x ptr> {pointer}, i32 {dtype.itemsize}, {self._all(count)}, {vector} poison"
        return self.call(
            name, dtype, count, arguments, cycles=GATHER_CYCLES * count / self.registers(dtype, count)
        )

    @override
    def write(self, memory: Memory, offset: Index, number: Number) -> None:
        if spaced := _evenly_spaced(offset):
            first, stride, count = spaced
            for k, x in enumerate(self.scalars(self.splat(number, count))):
                self.write(memory, first + k * stride, x)
            return
        dtype = number.dtype
        pointer, count, is_scattered = self._address(memory, dtype, offset)
        number = self.splat(number, count)
        if is_scattered:
            name = _masked("scatter", dtype, count)
            self.declare(f"void @{name}({number.type}, <{count} x ptr>, i32, <{count} x i1>)")
            arguments = f"{number}, <{count} x ptr> {pointer}, i32 {dtype.itemsize}, {self._all(count)}"
            self.line(f"call void @{name}({arguments})", 2 * GATHER_CYCLES * count)
        else:
            cycles = count.bit_count() * self.registers(dtype, count)
            if self.machine.has_slow_masked_stores and count > 1 and number in self.selects:
                # This does nothing, but keeps LLVM from making a masked store of the select.
                number = self.emit(f"freeze {number}", dtype, count, 0)
            self.line(f"store {number}, ptr {pointer}, align {dtype.itemsize}", cycles)

    @override
    def reduce_vector(self, name: str, x: Number, count: int, identity: Number) -> Number:
        while x.count > 1:
            half = 1 << ((x.count - 1).bit_length() - 1)
            filling = self.splat(identity, x.count)
            x = apply(self, name, *(self.shuffle(x, filling, range(k, k + half)) for k in (0, half)))
        return x

    def finish(self) -> tuple[str, int]:
        """Return the function's text, and the bytes of its arena."""
        starts, size = arena_offsets(self._arena, 64)
        positions = [
            f"{m.pointer} = getelementptr i8, ptr %arena, i64 {k}" for m, k in zip(self._arena, starts)
        ]
        head = "define void @run(ptr noalias %pointers, i64 %block, ptr noalias align 64 %arena) nounwind {"
        body = [self.lines[0], *self.entry, *positions, *self.lines[1:], "ret void"]
        return "\n".join([*self.declarations, head, *body, "}"]), size

    def _address(self, memory: Memory, dtype: np.dtype, offset: Index) -> tuple[str, int, bool]:
        """Return a pointer to so many adjacent numbers or, if they are scattered, a vector of pointers."""
        offset, element = Affine() + offset, type_of(dtype)
        scalars = Affine(0, tuple(term for term in offset.terms if term[0].count == 1))
        vectors = Affine(0, tuple(term for term in offset.terms if term[0].count > 1))
        # Neighbours share the first step.
        pointer = self.advance_pointer(
            self.advance_pointer(memory.pointer, element, scalars), element, offset.offset
        )
        count = vectors.terms[0][0].count if vectors.terms else 1
        if vectors == ramp(count):
            return pointer, count, False
        return self.advance_pointer(pointer, element, vectors), count, True

    def _all(self, count: int) -> Number:
        return self.splat(constant(True, BOOL), count)


def _evenly_spaced(offset: Index) -> tuple[Affine, int, int] | None:
    """Return the first offset, the stride and the count of numbers that lie evenly but not side by side.

    Their addresses are constants from the first, so they are quicker to reach singly than by a gather.
    """
    offset = Affine() + offset
    match [term for term in offset.terms if term[0].count > 1]:
        case [(vector, stride)] if stride != 1 and index_of(vector) == ramp(vector.count):
            scalars = tuple(term for term in offset.terms if term[0].count == 1)
            return Affine(offset.offset, scalars), stride, vector.count
    return None


def _masked(operation: str, dtype: np.dtype, count: int) -> str:
    scalar = f"{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}"
    return f"llvm.masked.{operation}.v{count}{scalar}.v{count}p0"
