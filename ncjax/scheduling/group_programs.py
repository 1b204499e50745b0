"""A group's two compiled programs: one begins a block's members, and one trains them for a chunk."""

import enum
from collections.abc import Callable, Sequence
from functools import partial

import jax
import numpy as np
from jax.typing import ArrayLike

from ncjax.data.sources import Table
from ncjax.noise import Noise
from ncjax.results.block_shape import BlockShape
from ncjax.scheduling.blocks import Block
from ncjax.scheduling.programs import Program, cached_program
from ncjax.tracing.per_member import PerMember
from ncjax.tracing.static_parts import StaticPart, split_numbers
from ncjax.training.checks import Reading
from ncjax.training.job import Job
from ncjax.training.loop import Chunk, advance, begun, in_kernel
from ncjax.training.member import Member
from ncjax.trees import nodes, unwrap_keys, wrap_keys

_LARGE = 16
"""An array of more numbers than this is worth sharing along a row."""
_WORTH_SENDING_AHEAD = 4096
"""An array of fewer bytes goes with each call, which costs less than placing it on the device."""


class Varies(enum.IntEnum):
    """How one of a job's numbers varies over a block. The value is its count of leading axes."""

    NOT = 0
    BY_ROW = 1
    BY_MEMBER = 2


def row_numbers(job: Job) -> list[PerMember]:
    """Return the leaves that the members of a row have in common: the seed, tables and large arrays."""
    large = [leaf for leaf in nodes(job, PerMember) if leaf.values[0].size > _LARGE]
    return nodes([job.seed, nodes((job.train, job.validation), Table)], PerMember) + large


def row_keys(job: Job, members: int) -> np.ndarray:
    """Return a number for each member, which is the same for members that can share a row."""
    keys = np.zeros(members, int)
    for leaf in row_numbers(job):
        keys = np.unique(keys * len(leaf.values) + leaf.choices, return_inverse=True)[1]
    return keys


class GroupPrograms:
    """The programs for a job's blocks of one shape, whose histories hold `capacity` checks.

    Attributes:
        advancers: For each device, the program from a block's numbers, members, noise and chunk to its
            members and readings after that chunk.
        member, noise, reading: The shapes and types that one member has.
    """

    def __init__(self, job: Job, shape: BlockShape, capacity: int, devices: Sequence[jax.Device]) -> None:
        self.capacity, self._first_device = capacity, devices[0]
        job = unwrap_keys(job)
        static, numbers = split_numbers(job)
        by_row = {id(leaf.choices) for leaf in row_numbers(job)}
        self._varies = tuple(
            (Varies.BY_ROW if id(a.choices) in by_row else Varies.BY_MEMBER)
            if isinstance(a, PerMember)
            else Varies.NOT
            for a in numbers
        )
        self._on_device = {device: [_sent_ahead(a, device) for a in numbers] for device in devices}

        example = Block(np.zeros(shape[:2], int), np.ones(shape[:2], bool))

        def program(function: Callable[..., object], device: jax.Device, *args: object) -> Program:
            return cached_program(
                function, static, self._varies, (self.numbers(example, device), *args), device
            )

        self._beginner = program(_begin, devices[0], example.is_real)
        members, noise = self._beginner.results
        row_noise = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[:1], a.dtype), noise)
        chunk = Chunk.of_one_check(capacity)
        self.advancers = {device: program(_advance, device, members, row_noise, chunk) for device in devices}
        self.member, self.noise = _without_leading_axes((members, noise), 2)
        self.reading: Reading = _without_leading_axes(self.advancers[devices[0]].results[1], 3)

    @property
    def xla_reason(self) -> str | None:
        """What had no kernel, if XLA does the training for that reason."""
        return self.advancers[self._first_device].xla_reason

    def begin(self, block: Block) -> tuple[Member, Noise]:
        """Return a block's members before training, and their noise."""
        return self._beginner(self.numbers(block, self._first_device), block.is_real)

    def numbers(self, block: Block, device: jax.Device) -> list[ArrayLike]:
        """Return the job's numbers for a block, each with the leading axes along which it varies."""
        members = {Varies.BY_ROW: block.indices[:, 0], Varies.BY_MEMBER: block.indices}
        return [
            _sent_ahead(number.of(members[varies]), device) if varies else number
            for number, varies in zip(self._on_device[device], self._varies)
        ]


def _begin(
    static: StaticPart, varies: tuple[Varies, ...], numbers: list[ArrayLike], grid: jax.Array
) -> tuple[Member, Noise]:
    """Begin every member of a block. The `grid` gives the block's shape, even if no number varies."""

    def one(numbers: list[ArrayLike], _: jax.Array) -> tuple[Member, Noise]:
        return unwrap_keys(begun(wrap_keys(static.with_numbers(numbers))))

    return _over_block(one, list(varies), Varies.BY_MEMBER)(numbers, grid)


def _advance(
    static: StaticPart,
    varies: tuple[Varies, ...],
    numbers: list[ArrayLike],
    members: Member,
    noise: Noise,
    chunk: Chunk,
) -> tuple[Member, Reading]:
    """Train every member of a block for a chunk of epochs."""

    def one(numbers: list[ArrayLike], member: Member, noise: Noise) -> tuple[Member, Reading]:
        job = wrap_keys(static.with_numbers(numbers)).with_gathered_tables()
        return unwrap_keys(in_kernel(advance, job, wrap_keys(member), noise, chunk))

    return _over_block(one, list(varies), Varies.BY_MEMBER, Varies.BY_ROW)(numbers, members, noise)


def _over_block[T](function: Callable[..., T], *varies: Varies | list[Varies]) -> Callable[..., T]:
    """Map a function of one member over a block's columns and rows, given how each argument varies."""

    def axis(least: Varies, own: Varies) -> int | None:
        return 0 if own >= least else None

    over_columns = jax.vmap(function, jax.tree.map(partial(axis, Varies.BY_MEMBER), varies))
    return jax.vmap(over_columns, jax.tree.map(partial(axis, Varies.BY_ROW), varies))


def _sent_ahead[T](number: T, device: jax.Device) -> T:
    """Place an array on the device, once for all the calls that take it, unless it is small."""
    is_large = isinstance(number, np.ndarray) and number.nbytes >= _WORTH_SENDING_AHEAD
    return jax.device_put(number, device) if is_large or isinstance(number, jax.Array) else number


def _without_leading_axes[T](tree: T, count: int) -> T:
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[count:], a.dtype), tree)
