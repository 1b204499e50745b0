"""The host's cost model: how large a block is, how long a chunk is, and when padding pays.

Work is counted as weights × patterns × members × epochs. One core does about 10¹⁰ of it in a second.
"""

from collections.abc import Sequence

import jax
import numpy as np

from ncjax.data.sources import Table
from ncjax.jobs.rules import TracedRule
from ncjax.learner import Shapes
from ncjax.results.block_shape import BlockShape
from ncjax.rules.annealing import is_annealer
from ncjax.scheduling import devices as machine
from ncjax.tracing.per_member import PerMember, first_of
from ncjax.training.job import Job
from ncjax.trees import nbytes, unwrap_keys

COMPILATION_WORK = 2e9
"""The work that takes as long as compiling one program."""
_CALL_WORK = 2**22
"""The work that takes about as long as the host spends on one call."""
_LONGEST_EPOCH_WORK = 2**28
"""A block's epoch is kept under this if possible, since progress is saved only between epochs."""
_SHARE_WORK, _SHARE_PATTERNS = 2**20, 128
"""The least part of a batch that is worth a core of its own."""
_VECTOR = 16
"""The members in the widest vector of a CPU."""
_SMALL_BLOCK, _LARGE_BLOCK = 2**10, 2**14
"""The most members in a block on a CPU, where members may end early and where they may not."""
_CHUNK_HISTORY_BYTES = 2**23
_SHORTEST_CHUNK_SECONDS, _LONGEST_CHUNK_SECONDS = 0.002, 0.1


def block_shape(
    job: Job, shapes: Shapes, row_keys: np.ndarray, devices: Sequence[jax.Device], earlier: BlockShape | None
) -> BlockShape:
    """Choose the shape of a group's blocks. That of an `earlier` sweep is kept unless it is far off."""
    members, fitting = len(row_keys), _members_that_fit(job, shapes, devices[0])
    work = _tick_work(job, shapes)
    if earlier is not None and earlier.size <= 2 * fitting:
        would_waste_vectors = members < _VECTOR / 2 and 2 * work * int(job.length) > COMPILATION_WORK
        if not would_waste_vectors:
            return earlier
    size = min(fitting, -(-members // len(devices)))
    if devices[0].platform == "cpu":
        size = min(size, _size_on_a_cpu(job, work, members, threads=max(machine.cores(), len(devices))))

    # Where members stop one by one, short rows let a seed's last few members leave little padding.
    counts = np.bincount(row_keys)
    columns = _even_share(int(np.median(counts)), min(size, _VECTOR // 2) if job.criteria else size)
    if columns < 4 or columns * np.sum(-(-counts // columns)) > 1.5 * members:
        columns = 1  # Rows would be too short to fill vectors, or too much of them padding.
    most_rows = min(size // columns, _rows_that_fit(job, devices[0]))
    return BlockShape(_even_share(int(np.sum(-(-counts // columns))), max(1, most_rows)), columns)


def _size_on_a_cpu(job: Job, work: float, members: int, threads: int) -> int:
    """Return the members in a block: enough to be worth a call, and otherwise a share for each thread."""
    worth_a_call = int(np.clip(_CALL_WORK / work, _VECTOR * threads, _SMALL_BLOCK))
    if job.criteria or job.length < job.horizon:
        # XLA works through padding as through real members, so only fewer blocks save it any time.
        return worth_a_call
    return max(worth_a_call, int(min(-(-members // threads), _LONGEST_EPOCH_WORK / work, _LARGE_BLOCK)))


def _even_share(items: int, most: int) -> int:
    """Return the size, up to `most`, that cuts `items` evenly. Of several shares, each fills its vectors."""
    size = -(-items // -(-items // most))
    return size if size == items or most < _VECTOR else min(-(-size // _VECTOR) * _VECTOR, most)


def shares(job: Job, shapes: Shapes, shape: BlockShape, device: jax.Device) -> int:
    """Return how many cores share each batch of one member, where the members are too few to fill them.

    XLA then does all but the passes, so the rule must not have passes of its own, nor the data be drawn.
    """
    has_own_passes = is_annealer(job.rule) or (isinstance(job.rule, TracedRule) and job.rule.reads_patterns)
    can_be_shared = isinstance(first_of(job.train), Table) and not (
        job.trainee.takes_batches or has_own_passes
    )
    if device.platform != "cpu" or not can_be_shared:
        return 1
    worthwhile = min(shapes.weight_count * job.batch_size // _SHARE_WORK, job.batch_size // _SHARE_PATTERNS)
    return max(1, min(machine.cores() // shape.size, worthwhile))


def _tick_work(job: Job, shapes: Shapes) -> float:
    """Return one member's work in a tick of its clock. A pattern also costs as much as 100 weights."""
    return (shapes.weight_count + 100.0) * patterns_per_tick(job)


def patterns_per_tick(job: Job) -> int:
    """Return the patterns in an epoch or in a step, whichever the job counts."""
    return job.batch_size if job.in_steps else len(first_of(job.train))


def _reading_bytes(job: Job) -> int:
    """Return the bytes that one check adds to a member's histories."""
    return 8 + nbytes(unwrap_keys(getattr(job.record, "results", None)))


def _members_that_fit(job: Job, shapes: Shapes, device: jax.Device) -> int:
    """Return how many members a device's working memory holds, each with eight copies of its weights."""
    # A CPU's kernel holds the activities of one vector of members at a time.
    activities = 0 if device.platform == "cpu" else 4 * shapes.weight_count * job.piece
    each = 8 * nbytes(shapes.params) + 2 * _reading_bytes(job) + activities
    return max(1, machine.working_memory(device) // each)


def _rows_that_fit(job: Job, device: jax.Device) -> int:
    """Return how many rows can each have their own arrays, such as a fold's patterns, in the memory."""
    each = sum(a.values[0].nbytes for a in jax.tree.leaves(job) if isinstance(a, PerMember))
    for source in first_of((job.train, job.validation)):
        if getattr(source, "indices", None) is not None:
            each += nbytes(source.arrays)  # type: ignore[union-attr]
    return machine.working_memory(device) // (8 * max(1, each))


def checks_per_chunk(job: Job, shapes: Shapes, shape: BlockShape) -> int:
    """Return the most checks that one call makes. Its histories always have this length, used or not."""
    worth_a_call = np.clip(128 * _CALL_WORK / (_tick_work(job, shapes) * shape.size), 128, 2**14)
    return int(min(worth_a_call, max(2, _CHUNK_HISTORY_BYTES // (shape.size * _reading_bytes(job)))))


def chunk_length(speed: float, done: int, may_thin_out: bool) -> int:
    """Return the epochs or steps of the next chunk: one, or as many as take a tenth of a second.

    Where members may stop, the early chunks are shorter, so that the survivors are soon gathered.
    """
    longest = speed * _LONGEST_CHUNK_SECONDS
    if may_thin_out:
        longest = min(longest, max(done / 2, speed * _SHORTEST_CHUNK_SECONDS))
    return max(1, int(longest))
