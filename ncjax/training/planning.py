"""Which layout a job gets, and how its members are dealt into blocks."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ncjax.backend import layout as layouts
from ncjax.backend.layout import PIECE, Layout, Shape
from ncjax.backend.trees import nbytes, nodes
from ncjax.backend.xla import SHORTEST_LOOP
from ncjax.rules.annealing import AnnealState
from ncjax.training.job import Job
from ncjax.training.member import Member

# Work is counted in weights × patterns, with a unit as 20 weights. A core does some 10¹⁰ a second.
_WORTH_A_CALL = 1e8
_WORTH_REGROUPING = 1e9


def shape_of(job: Job, member: Member) -> Shape:
    """`member` gives the shapes of one."""
    anneals = bool(nodes(member.state, AnnealState))
    (inputs, *units), patterns = job.net.sizes, job.train.size
    own_batch = inputs * job.batch_size * job.shuffles
    activities = sum(units) * min(patterns, PIECE)
    held = nbytes(member) + (own_batch + activities) * job.dtype.itemsize
    return Shape(job.net.sizes, job.net.weight_count, patterns, job.batch_size, anneals, held)


class Plan(NamedTuple):
    layout: Layout
    calls: np.ndarray
    """Member numbers, `(calls, blocks, width)`. Repeats fill the spare places."""
    shared_order: bool
    """Whether each block has one seed, and so one shuffle and one gather."""
    quorum: float
    """A block hands its members back for regrouping when this share or less of them is running."""


def plan(
    job: Job, shape: Shape, queue: np.ndarray, seeds: np.ndarray, workers: int, memory: int, tuned: bool
) -> Plan:
    """Deal out the members in `queue`.

    Rounding depends on the plan, so the plan depends on nothing that varies between repeats, such as time.
    Every new shape of block costs a compilation, so later passes keep the first one's while they can.
    """
    everyone, is_first = len(seeds), len(queue) == len(seeds)
    layout, width = _layout(shape, everyone, len(queue), workers, memory, tuned)
    blocks, shared = cut(queue, width), False
    if job.shuffles and width > 1 and is_first:
        by_seed = _blocks_by_seed(layout, seeds, workers)
        # Sharing pays unless it makes the blocks much narrower, or leaves many places to spare.
        if shared := by_seed.shape[1] > np.clip(width // 3, 1, 7) and by_seed.size <= 1.25 * blocks.size:
            blocks, width = by_seed, by_seed.shape[1]

    work = _work(shape, int(job.epochs))
    most = _blocks_to_a_call(work * width, shape.bytes * width, memory) if is_first or width == 1 else 1
    calls = cut(np.arange(len(blocks)), layouts.even_share(-(-everyone // width), workers, most))
    regroups = width > 1 and work * everyone > _WORTH_REGROUPING and (is_first or len(blocks) > 1)
    quorum = 0.5 if shared else 0.75  # Regrouping loses a shared order, so it must gain more.
    return Plan(replace(layout, width=width), blocks[calls], shared, quorum if regroups else 0.0)


def _layout(
    shape: Shape, everyone: int, left: int, workers: int, memory: int, tuned: bool
) -> tuple[Layout, int]:
    """The layout and width for everyone or, once few are left, a narrower one."""
    layout = layouts.choose(shape, -(-everyone // workers), memory, tuned)
    width = layout.width_for(everyone, workers)
    if left == everyone or left > workers * width // 2:
        return layout, width
    if not layout.fused_updates:
        return layout, max(min(width, 2), width // 8)
    share = min(-(-left // workers), SHORTEST_LOOP)
    narrow = layouts.choose(shape, share, memory, tuned)
    return narrow, narrow.width_for(share)


def _work(shape: Shape, epochs: int) -> float:
    """A guess at one member's whole run. An epoch of annealing costs some 20 epochs of descent."""
    per_pattern = shape.weights + 20.0 * sum(shape.sizes[1:])
    return per_pattern * shape.patterns * max(epochs, 1) * (20 if shape.anneals else 1)


def _blocks_to_a_call(work: float, size: int, memory: int) -> int:
    """Enough to outweigh the cost of calling. A power of two, so that it seldom changes with the epochs."""
    return 2 ** int(np.log2(max(1, min(_WORTH_A_CALL / work, memory / 32 / size))))


def _blocks_by_seed(layout: Layout, seeds: np.ndarray, workers: int) -> np.ndarray:
    members = np.argsort(seeds, kind="stable")
    _, firsts, counts = np.unique(seeds[members], return_index=True, return_counts=True)
    width = layout.width_for(int(np.median(counts)), -(-workers // len(counts)))
    each = -(-counts // width)
    seed = np.repeat(np.arange(len(counts)), each)
    offsets = (np.arange(len(seed)) - (np.cumsum(each) - each)[seed])[:, None] * width + np.arange(width)
    return members[firsts[seed, None] + np.minimum(offsets, counts[seed, None] - 1)]


def cut(items: np.ndarray, size: int) -> np.ndarray:
    """Rows of `size`, the last filled with repeats of the last item."""
    return np.pad(items, (0, -len(items) % size), "edge").reshape(-1, size)
