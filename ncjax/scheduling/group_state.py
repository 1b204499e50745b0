"""The host's copy of a group's members and histories, which becomes the result."""

import threading

import jax
import numpy as np

from ncjax.learner import Form
from ncjax.noise import Noise
from ncjax.results.run import Run
from ncjax.scheduling.blocks import Block
from ncjax.scheduling.group_programs import GroupPrograms
from ncjax.scheduling.runs import as_member, as_run, held, like_history, started_from, where_checks
from ncjax.stop import Criterion
from ncjax.training.checks import Reading
from ncjax.training.loop import Chunk
from ncjax.training.member import Member
from ncjax.training.schedule import Schedule
from ncjax.training.status import Status
from ncjax.trees import Tree, take

_SLAB = 2**20
"""Work on the histories takes about so many numbers at a time, which bounds its temporary arrays."""


class GroupState:
    """NumPy arrays with an entry for each member. They start as the members are before training.

    While a block trains, its weights stay on the device, and only its times, statuses and readings arrive
    here. `fetch` brings the rest. Hold `lock` to keep the worker threads from changing the members.
    """

    def __init__(self, size: int, schedule: Schedule, programs: GroupPrograms, blocks: list[Block]) -> None:
        self.schedule, self.lock = schedule, threading.RLock()
        self._on_devices: dict[int, tuple[Block, Member]] = {}
        self.members, self.noise = jax.tree.map(
            lambda a: np.empty((size, *a.shape), a.dtype), (programs.member, programs.noise)
        )
        self.history = jax.tree.map(
            lambda a: np.zeros((size, schedule.checks, *a.shape), a.dtype), programs.reading
        )
        for block in blocks:
            _store((self.members, self.noise), block, programs.begin(block))

    def row_noise(self, block: Block) -> Noise:
        """Return the noise of each row of a block."""
        return take(self.noise, block.indices[:, 0])

    def update(self, block: Block, chunk: Chunk, members: Member, readings: Reading) -> None:
        """Take note of a block's members and readings after a chunk."""
        self._store_readings(block, chunk, readings)
        with self.lock:  # A save may see readings that are ahead of their members, which resuming ignores.
            _store((self.members.time, self.members.status), block, (members.time, members.status))
            self._on_devices[id(block)] = block, members

    def _store_readings(self, block: Block, chunk: Chunk, readings: Reading) -> None:
        """Copy a chunk's readings into the histories, but for members that had ended or were ahead of it."""
        indices, skipped = block.real_indices, 0 if chunk.starts_with_check else 1
        first = self.schedule.before(int(chunk.times[0]))
        checks = slice(first, first + chunk.stop - skipped)
        next_check = self.schedule.before(self.members.time[indices])
        were_running = self.members.status[indices] == Status.RUNNING.value
        for history, new in zip(jax.tree.leaves(self.history), jax.tree.leaves(readings)):
            new = block.real_values(np.asarray(new)[:, :, skipped : chunk.stop])
            if next_check.max() <= first and were_running.all():
                history[indices, checks] = new
                continue
            is_new = were_running[:, None] & (np.arange(checks.start, checks.stop) >= next_check[:, None])
            with self.lock:  # A save may be filling in the histories of those that have ended.
                history[indices, checks] = where_checks(is_new, new, history[indices, checks])

    def fetch(self, only: Block | None = None) -> None:
        """Bring the latest members of every block from the devices, or those of `only` one."""
        with self.lock:
            for key in [key for key, (block, _) in self._on_devices.items() if only in (None, block)]:
                _store(self.members, *self._on_devices.pop(key))

    def time_left(self) -> int:
        """Return the most epochs or steps that the members have still to train, all added up."""
        return int((self.schedule.length - self.members.time[self.members.is_running]).sum(dtype=np.int64))

    def run(self, form: Form) -> Run:
        """Return the members as they stand. The histories of those that ended early repeat their end."""
        self.fetch()
        last_check = self.schedule.before(self.members.time)
        ended_early = np.flatnonzero((last_check < self.schedule.checks - 1) & ~self.members.is_running)
        for history in jax.tree.leaves(self.history):
            for indices in _slabs(ended_early, history[0].size):
                history[indices] = held(history[indices], last_check[indices])
        return as_run(self.members, self.history, self.schedule, form)

    def start_from(self, run: Run, form: Form) -> None:
        """Give the members, which have not trained yet, the last weights and states of a run."""
        self.members = jax.tree.map(np.array, started_from(run, self.members, form))

    def restore(self, run: Run, form: Form, criteria: tuple[Criterion, ...]) -> None:
        """Replace the members and histories by those of a run, and have the criteria remember its checks."""
        members, old = as_member(run, self.members, self.schedule, form)
        self.members = jax.tree.map(np.array, members)
        old = like_history(old, self.history, leading=2)
        for history, earlier in zip(jax.tree.leaves(self.history), jax.tree.leaves(old)):
            history[:, : earlier.shape[1]] = earlier[:, : history.shape[1]]
        checks_made = self.schedule.before(self.members.time)
        for criterion, trends in zip(criteria, self.members.trends):
            for indices in _slabs(np.arange(len(checks_made)), old.train_error.shape[1]) if trends else ():
                replayed = criterion.replay(*take(old.errors, indices), checks_made[indices])
                for field, values in zip(trends, replayed):
                    field[indices] = values


def in_block(members: Member, block: Block) -> Member:
    """Gather a block from a group's members. Padding counts as stopped, and so costs a kernel nothing."""
    members = take(members, block.indices)
    return members._replace(status=np.where(block.is_real, members.status, np.int32(Status.STOPPED)))


def _store(arrays: Tree, block: Block, values: Tree) -> None:
    """Copy a block's values, without its padding, into the group's arrays."""
    indices = block.real_indices
    for array, value in zip(jax.tree.leaves(arrays), jax.tree.leaves(values), strict=True):
        array[indices] = block.real_values(value)


def _slabs(indices: np.ndarray, numbers_each: int) -> list[np.ndarray]:
    return np.array_split(indices, 1 + len(indices) * numbers_each // _SLAB)
