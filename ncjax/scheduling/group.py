"""A group: members that share a compiled program, and the loop that trains them chunk by chunk."""

import time
from collections.abc import Sequence
from copy import replace
from threading import Event

import jax
import numpy as np

from ncjax.learner import Shapes
from ncjax.results.block_shape import BlockShape
from ncjax.results.run import Run
from ncjax.scheduling import costs
from ncjax.scheduling.blocks import Block, assign
from ncjax.scheduling.group_programs import GroupPrograms, row_keys
from ncjax.scheduling.group_state import GroupState, in_block
from ncjax.scheduling.runs import has_other_batches, require_resumable, revived
from ncjax.scheduling.same_data import require_same_data
from ncjax.training.checks import Reading
from ncjax.training.job import Job
from ncjax.training.loop import Chunk
from ncjax.training.member import Member
from ncjax.training.schedule import Schedule
from ncjax.training.status import Status
from ncjax.trees import nbytes

_REGROUP_BELOW = 0.75
"""A block pauses once only this share of its members is running, so that the survivors can be gathered."""


class Group:
    """Members that differ only in numbers. Making one starts to compile its programs.

    Args:
        job: What all the members do, with a `PerMember` wherever they differ.
        size: The number of members.
        shapes: The shapes of a member's parameters.
        schedule: When the checks are.
        devices: The devices that take turns at getting a block.
        earlier_shape: The shape of the blocks in a sweep that this one resumes.
    """

    def __init__(
        self,
        job: Job,
        size: int,
        shapes: Shapes,
        schedule: Schedule,
        devices: Sequence[jax.Device],
        earlier_shape: BlockShape | None = None,
    ) -> None:
        self.job, self.size, self.schedule, self.devices = job, size, schedule, devices
        self._form, self._row_keys = shapes.form, row_keys(job, size)
        self.block_shape = costs.block_shape(job, shapes, self._row_keys, devices, earlier_shape)
        self._knows_steps = True  # Not after resuming with another number of batches in an epoch.
        capacity = costs.checks_per_chunk(job, shapes, self.block_shape)
        shares = costs.shares(job, shapes, self.block_shape, devices[0])
        self.programs = GroupPrograms(replace(job, shares=shares), self.block_shape, capacity, devices)

    @property
    def result_bytes(self) -> int:
        """The memory that the members and their histories will take."""
        histories = self.schedule.checks * nbytes(self.programs.reading)
        return self.size * (nbytes(self.programs.member) + histories)

    def begin(self) -> None:
        """Give every member its starting weights."""
        self.state = GroupState(self.size, self.schedule, self.programs, self._blocks(np.arange(self.size)))

    def start_from(self, run: Run) -> None:
        """Have the members begin with the last weights and states of a run."""
        self.state.start_from(run, self._form)

    def restore(self, run: Run) -> None:
        """Replace the members by those of a run, just as they were when it was saved."""
        require_resumable(self.job, self.schedule, run)
        self._knows_steps &= not has_other_batches(self.job, run)
        self.state.restore(run, self._form, self.job.criteria)

    def resume(self, run: Run) -> None:
        """Go on from a run that had ended, after making sure that it was trained on the same data."""
        self.restore(run)
        require_same_data(run, self.state.members, self.schedule, self._errors)
        self.state.members = revived(self.state.members)

    def running_blocks(self) -> list[Block]:
        """Gather the running members into blocks. Those at similar times go together."""
        self.state.fetch()
        running = np.flatnonzero(self.state.members.is_running)
        return self._blocks(running[np.argsort(self.state.members.time[running], kind="stable")])

    def train(self, block: Block, device: jax.Device, cancelled: Event) -> None:
        """Train a block, chunk after chunk, until a quarter of its members have ended.

        The wall clock decides how long a chunk is. That changes no result, since the program goes on exactly
        where it left off.
        """
        advance, numbers = self.programs.advancers[device], self.programs.numbers(block, device)
        members, noise = in_block(self.state.members, block), self.state.row_noise(block)
        is_running, times = block.is_real, members.time
        may_thin_out, speed = bool(self.job.criteria) and self.size > 1, advance.speed
        while is_running.sum() > _REGROUP_BELOW * block.is_real.sum() and not cancelled.is_set():
            first, started = int(times[is_running].min()), time.perf_counter()
            last = min(self.schedule.length, first + costs.chunk_length(speed, first, may_thin_out))
            if self.schedule.in_steps:  # A member that is ahead can join in only where a chunk begins.
                last = int(times[is_running & (times > first)].min(initial=last))
            chunk = Chunk.of(self.schedule, first, last, self.programs.capacity)
            members, readings = advance(numbers, members, noise, chunk)
            before, times = times, np.asarray(members.time)
            speeds = (times - before) / (time.perf_counter() - started)
            # This block goes on at its own speed. The next may have no padding, so it starts from the mean.
            speed, advance.speed = speeds.max(), max(speeds.mean(), advance.speed / 2)
            self.state.update(block, chunk, members, readings)
            is_running = np.asarray(members.status) == Status.RUNNING.value
        self.state.fetch(block)

    def run(self) -> Run:
        """Return the members as they stand, as one `Run`."""
        run = self.state.run(self._form)
        return run if self._knows_steps else replace(run, steps=None, best_step=None, steps_per_epoch=None)

    def _blocks(self, members: np.ndarray) -> list[Block]:
        return assign(members, self._row_keys, self.block_shape)

    def _errors(self, members: Member, chosen: np.ndarray) -> Reading:
        """Check the chosen members again, and return their errors. Those of the others are NaN."""
        # A block has one clock. Unless the errors depend on it, all members can be checked at time 0.
        times = members.time if self.job.errors_depend_on_step else np.zeros_like(members.time)
        members = members._replace(status=np.full_like(members.status, Status.RUNNING.value), time=times)
        device, errors = self.devices[0], np.full((2, self.size), np.nan)
        for now in np.unique(times[chosen]):
            chunk = Chunk.of_one_check(self.programs.capacity, now)
            for block in self._blocks(np.flatnonzero(chosen & (times == now))):
                numbers, noise = self.programs.numbers(block, device), self.state.row_noise(block)
                _, readings = self.programs.advancers[device](numbers, in_block(members, block), noise, chunk)
                errors[:, block.real_indices] = [block.real_values(a)[:, 0] for a in readings.errors]
        return Reading(errors[0], errors[1], None)
