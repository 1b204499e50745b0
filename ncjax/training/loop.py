"""The training loop, for one member. `train` and `sweep` both run it, and any `vmap` of it is one kernel."""

from collections.abc import Callable
from copy import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jax.typing import ArrayLike

from ncjax.data.sources import Table
from ncjax.kernel.vmap import kernelized
from ncjax.learner import Measure
from ncjax.noise import Noise
from ncjax.rules.foreign import probes
from ncjax.training.checks import Reading, Sets, check
from ncjax.training.epoch import epoch, one_step, steps
from ncjax.training.job import Job
from ncjax.training.member import Member, new_member, rule_noise, with_own_draws
from ncjax.training.schedule import Schedule
from ncjax.training.update import Learned, update
from ncjax.trees import select


class Chunk(NamedTuple):
    """A part of a run: the intervals between `times`, from interval `first` up to interval `stop`.

    Each interval begins with a check, except that the first does so only if the chunk `starts_with_check`.
    The length of `times` is fixed, whatever part of it is used, so one program serves for every chunk.
    """

    times: np.ndarray | jax.Array
    first: np.integer | jax.Array
    stop: np.integer | jax.Array
    starts_with_check: np.bool_ | jax.Array

    @classmethod
    def of(cls, schedule: Schedule, begin: int, end: int, capacity: int) -> Chunk:
        """Return the chunk from time `begin` to `end`, or as far towards it as `capacity` checks go."""
        next_check = schedule.before(begin)
        starts_with_check = schedule.at(np.array(next_check)) == begin
        checks = next_check + np.arange(capacity + 1) - (0 if starts_with_check else 1)
        times = np.clip(schedule.at(checks), begin, end)
        # The run's last check takes an interval of its own, in which nothing is learned.
        stop = np.count_nonzero(times[:-1] < end) + (times[-2] == schedule.length)
        return cls(times.astype(np.int32), np.int32(0), np.int32(stop), np.bool_(starts_with_check))

    @classmethod
    def of_one_check(cls, capacity: int, time: int = 0) -> Chunk:
        """Return a chunk that only checks the members that are at this time."""
        return cls(np.full(capacity + 1, time, np.int32), np.int32(0), np.int32(1), np.True_)


class LoopBody:
    """The two things that a loop does: check a member, and have it learn for one tick of the clock.

    Members share the clock. One that has ended, or is ahead of it, stays as it is.

    Attributes:
        shares_a_pass: Whether the check's pass through the patterns serves the update too.
    """

    def __init__(self, job: Job, member: Member, noise: Noise) -> None:
        self._job = job = replace(job, rule_noise=rule_noise(job, member))
        self._noise, self._sets = noise, (sets := Sets.of(job, noise, jnp.int32(0)))
        is_fixed = isinstance(job.train, Table) and not (job.trainee.draws or job.trainee.checks_differ)
        self.shares_a_pass = (
            job.checks_every_tick and job.learns_by_epoch and is_fixed and not probes(member.state)
        )
        targets_differ = job.trainee.targets_differ(sets.train)  # XLA would not move it out of the loop.

        @jax.jit  # So that it is traced only once.
        def checked(now: jax.Array, member: Member) -> tuple[Member, Reading, Measure]:
            current = Sets.of(job, noise, job.steps_at(now)) if job.drifts else sets
            return check(job, current, member, now, self.shares_a_pass, targets_differ)

        self._checked = checked

    def blank_history(self, member: Member, checks: int) -> Reading:
        """Return zeros for the readings of so many checks."""
        reading = jax.eval_shape(self._checked, member.time, member)[1]
        return jax.tree.map(lambda a: jnp.zeros((checks, *a.shape), a.dtype), reading)

    def check(
        self, now: jax.Array, member: Member, history: Reading, row: jax.Array, is_due: ArrayLike = True
    ) -> tuple[Member, Reading, Measure]:
        """Check the member, and write the reading in a row of the history. Also return the `Measure`."""
        checked, reading, found = self._checked(now, member)
        history = jax.tree.map(
            lambda a, new: lax.dynamic_update_index_in_dim(a, new, row, 0), history, reading
        )
        return select(member.is_running & (member.time == now) & is_due, checked, member), history, found

    def learn(self, now: jax.Array, member: Member, found: Measure | None = None) -> Member:
        """Learn for one epoch or one step. If the check's pass is shared, pass what it `found`."""
        job, learned = self._job, Learned(member.last_params, member.carried, member.state)
        if found is not None:
            learned = update(job, learned, now, self._sets.train, found)
        else:
            learned = (one_step if job.in_steps else epoch)(job, learned, now, self._noise)
        return _after(member, learned, now, now + 1)

    def learn_until(self, now: jax.Array, end: jax.Array, member: Member) -> Member:
        """Learn for all the ticks up to `end`. In steps, no member's time may lie in between."""
        if not self._job.in_steps or self._job.learns_by_epoch:
            return lax.fori_loop(now, end, self.learn, member)
        learned = Learned(member.last_params, member.carried, member.state)
        return _after(member, steps(self._job, learned, now, end, self._noise), now, end)


def _after(member: Member, learned: Learned, begin: jax.Array, end: jax.Array) -> Member:
    """Return the member with what it learned between two times, if it was running at the first."""
    time = member.time + (end - begin)
    trained = member._replace(
        last_params=learned.params, carried=learned.carried, state=learned.state, time=time
    )
    return select(member.is_running & (member.time == begin), trained, member)


def advance(job: Job, member: Member, noise: Noise, chunk: Chunk) -> tuple[Member, Reading]:
    """Return the member after the chunk, and a row of readings for each of the chunk's intervals."""
    body, times = LoopBody(job, member, noise), jnp.asarray(chunk.times)

    def interval(carry: tuple[jax.Array, Member, Reading]) -> tuple[jax.Array, Member, Reading]:
        i, member, history = carry
        member, history, found = body.check(
            times[i], member, history, i, chunk.starts_with_check | (i > chunk.first)
        )
        if body.shares_a_pass:
            return i + 1, body.learn(times[i], member, found), history
        return i + 1, body.learn_until(times[i], times[i + 1], member), history

    carry = jnp.asarray(chunk.first, jnp.int32), member, body.blank_history(member, len(times) - 1)
    return lax.while_loop(lambda c: (c[0] < chunk.stop) & _anyone(c[1].is_running), interval, carry)[1:]


type Loop = Callable[[Job, Member, Noise, Chunk], tuple[Member, Reading]]


def begun(job: Job) -> tuple[Member, Noise]:
    """Make a member in a kernel of its own, so that if `init` can have none, training still does."""
    return with_own_draws(kernelized(new_member, once=True), job, job)


def in_kernel(loop: Loop, job: Job, member: Member, noise: Noise, chunk: Chunk) -> tuple[Member, Reading]:
    """Run a loop as one member of a kernel, to which each `vmap` around this call adds members."""
    whole = kernelized(loop) if job.shares == 1 else loop  # A kernel keeps a member on one core.
    return with_own_draws(whole, member, job, member, noise, chunk)


@custom_vmap
def _anyone(flag: jax.Array) -> jax.Array:
    """Return the flag, or under `vmap` whether any member's is set, so that all keep one clock and order."""
    return flag


_anyone.def_vmap(lambda size, mapped, flags: (_anyone(flags.any()), False))
