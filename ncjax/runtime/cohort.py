"""Members that share a compiled program, and the tasks that take them through training."""

import time
from collections.abc import Iterator
from functools import partial
from threading import Event
from typing import Any

import jax
import numpy as np

from ncjax.learner import Shapes
from ncjax.noise import Noise
from ncjax.rules.foreign import probes
from ncjax.runtime.calls import Calls
from ncjax.runtime.ledger import Ledger
from ncjax.runtime.plan import Plan, occupants
from ncjax.runtime.workers import Task
from ncjax.training.job import Job
from ncjax.training.loop import Stretch
from ncjax.training.member import Member
from ncjax.training.resuming import require_resumable, revived
from ncjax.training.run import Run
from ncjax.training.schedule import Schedule
from ncjax.training.status import Status
from ncjax.trees import Tree, nbytes, take

_STRETCH_SECONDS, _QUORUM = (0.002, 0.1), 0.75
"""The shortest and the longest call. Once only this share of its members are running, they are dealt anew."""


class Cohort:
    """The `job` has a `Varied` wherever its members differ. An `earlier` plan is kept if it can serve."""

    def __init__(
        self,
        job: Job,
        size: int,
        found: Shapes,
        schedule: Schedule,
        devices: list[Any],
        earlier: Plan | None = None,
        widens: bool = False,
    ) -> None:
        self.job, self.size, self.devices, self.schedule = job, size, devices, schedule
        self._form, self._has_begun = found.form, False
        self.calls = Calls(job, size, found, devices, earlier, widens)
        member, _, reading = self.calls.shapes
        self.result_bytes = size * (nbytes(member) + schedule.checks * nbytes(reading))

    def open(self) -> None:
        self.ledger = Ledger(self.size, self.schedule, self._form, self.calls.shapes)

    def opening_tasks(self) -> Iterator[Task]:
        """Fill the ledger with every member's beginning. Without these, each begins as it first trains."""
        self._has_begun = True
        for places in self.calls.dealt(np.arange(self.size)):
            yield partial(self._enter, places)

    def _enter(self, places: np.ndarray, _: Event) -> None:
        members, noise = self.calls.begin(places, self.devices[0])
        self.ledger.enter(places, members=self.calls.narrowed(members), noise=noise)

    def tasks(self) -> Iterator[tuple[Any, Task]]:
        """Deal out the members that are running, those at similar epochs together."""
        running = np.flatnonzero(self.ledger.members.is_running)
        running = running[np.argsort(self.ledger.members.epochs[running], kind="stable")]
        are_new, self._has_begun = not self._has_begun, True
        for i, places in enumerate(self.calls.dealt(running)):
            device = self.devices[i % len(self.devices)]
            yield device, partial(self._train, device, places, are_new)

    def _begun(self, places: np.ndarray, device: Any) -> tuple[Member, Noise]:
        members, noise = self.calls.begin(places, device)
        self.ledger.enter(places, noise=noise)
        return _with_spares(members, places), jax.tree.map(lambda a: np.asarray(a)[:, 0], noise)

    def _taken_up(self, members: Member, places: np.ndarray) -> tuple[Member, Noise]:
        members = self.calls.widened(take(members, occupants(places)))
        return _with_spares(members, places), take(self.ledger.noise, occupants(places)[:, 0])

    def _train(self, device: Any, places: np.ndarray, are_new: bool, cancel: Event) -> None:
        """Stretches end when the clock says, which changes no result: the program carries on where it was."""
        program, numbers = self.calls.advancers[device], self.calls.numbers(places, device)
        members, noise = (
            self._begun(places, device) if are_new else self._taken_up(self.ledger.members, places)
        )
        running, pace = members.is_running, program.pace
        enough = _QUORUM * running.sum() * (self.size > 1)
        while running.sum() > enough and not cancel.is_set():
            begin, started = int(np.asarray(members.epochs)[running].min()), time.perf_counter()
            end = min(self.schedule.epochs, begin + self._length(begin, pace))
            stretch = Stretch.of(self.schedule, begin, end, self.calls.plan.capacity)
            members, history = program(numbers, members, noise, stretch)
            paces = np.clip(np.asarray(members.epochs) - begin, 0, None) / (time.perf_counter() - started)
            # The next call may have no spare places, so what it is told counts them as having stood still.
            program.pace, pace = max(np.mean(paces * running), program.pace / 2), paces.max()
            self.ledger.commit(places, self.calls.narrowed(members), history, stretch)
            running = np.asarray(members.status) == Status.RUNNING.value

    def _length(self, begin: int, pace: float) -> int:
        """Where members may stop, stretches start short, so that the rest soon close ranks."""
        shortest, longest = (max(1, int(pace * seconds)) for seconds in _STRETCH_SECONDS)
        return min(max(begin // 2, shortest), longest) if self.job.criteria and self.size > 1 else longest

    def resume(self, previous: Run | None, saved: Run | None) -> None:
        """Go on from a `saved` checkpoint, or else from a `previous` run."""
        if (run := saved or previous) is not None:
            require_resumable(self.job, self.schedule, run)
            self.ledger.restore(run, self.job)
        if previous is not None and saved is None:
            self._require_same_errors(previous)
            self.ledger.members = revived(self.ledger.members)

    def _require_same_errors(self, run: Run) -> None:
        """On other data, they would not compare with those to come. An interrupted run has only its best."""
        members, size = self.ledger.members, np.abs(run.train_error[:, 0])
        has_ended = ~members.is_running & (members.status != Status.DIVERGED.value)
        self._compare(members, has_ended, take((run.train_error, run.validation_error), np.s_[:, -1]), size)
        if not probes(members.state):
            check = np.minimum(self.schedule.before(run.best_epoch), run.train_error.shape[1] - 1)
            was = run.train_error[np.arange(self.size), check]
            was = np.where(run.check_epochs[check] == run.best_epoch, was, np.nan)
            errors = (run.best_error, None) if run.validation_error is None else (was, run.best_error)
            at_best = members._replace(last_params=members.best.params)
            self._compare(at_best, np.isfinite(run.best_error), errors, size)

    def _compare(self, members: Member, chosen: np.ndarray, errors: Tree, size: np.ndarray) -> None:
        """Check the chosen members as if they were new, and refuse if they do not give these errors."""
        running = np.full_like(members.status, Status.RUNNING.value)
        members = members._replace(status=running, epochs=0 * members.epochs)
        stretch, device = self.calls.only_a_check, self.devices[0]
        for places in self.calls.dealt(np.flatnonzero(chosen)):
            numbers, rows = self.calls.numbers(places, device), places[places >= 0]
            _, history = self.calls.advancers[device](numbers, *self._taken_up(members, places), stretch)
            for name, was, now in zip(("training", "validation"), take(errors, rows), history):
                if was is not None:
                    _require_close(name, was, np.asarray(now)[places >= 0, 0], size[rows])


def _with_spares(members: Member, places: np.ndarray) -> Member:
    """A spare place holds a member that has ended, and so costs a kernel nothing."""
    return members._replace(status=np.where(places >= 0, members.status, np.int32(Status.STOPPED)))


def _require_close(name: str, was: np.ndarray, now: np.ndarray, size: np.ndarray) -> None:
    if (odd := abs(now - was) > 0.002 * abs(was) + 1e-5 * size).any():
        raise ValueError(
            f"The run to resume had the {name} error {was[odd][0]:.4g}, but now gives {now[odd][0]:.4g}. "
            "Pass the same key, network, data and folds; or start anew from its weights, with params=."
        )
