"""The host's copy of a cohort's members and histories. It is both the working state and the result."""

import threading
from typing import Any

import jax
import numpy as np

from ncjax.learner import Form
from ncjax.noise import Noise
from ncjax.training.checks import Reading
from ncjax.training.job import Job
from ncjax.training.loop import Stretch
from ncjax.training.member import Member
from ncjax.training.resuming import as_member, as_run, held, like_history, replayed, where_checks
from ncjax.training.run import Run
from ncjax.training.schedule import Schedule
from ncjax.training.status import Status
from ncjax.trees import Tree, take

_BLOCK, _WORTH_COMPILING = 256, 4096
_replay = jax.jit(jax.vmap(replayed, (0, None, 0, 0, 0)))


class Ledger:
    """NumPy arrays with a row for each member. Hold `lock` to see them between whole stretches."""

    def __init__(self, size: int, schedule: Schedule, form: Form, shapes: tuple[Tree, ...]) -> None:
        self.schedule, self.form, self.lock = schedule, form, threading.Lock()
        self.members, self.noise = jax.tree.map(lambda a: np.empty((size, *a.shape), a.dtype), shapes[:2])
        self.history = jax.tree.map(lambda a: np.zeros((size, schedule.checks, *a.shape), a.dtype), shapes[2])
        self.members.epochs[:], self.members.status[:] = 0, Status.RUNNING.value

    def epochs_left(self) -> int:
        return int((self.schedule.epochs - self.members.epochs[self.members.is_running]).sum(dtype=np.int64))

    def enter(self, places: np.ndarray, noise: Noise, members: Member | None = None) -> None:
        _store((members and self.members, self.noise), places, (members, noise))

    def commit(self, places: np.ndarray, members: Member, history: Reading, stretch: Stretch) -> None:
        """Take in a stretch. A member that had ended, or was ahead of it, made no readings meanwhile."""
        rows, skipped = _rows(places), int(not stretch.is_due)
        first = self.schedule.before(int(stretch.epochs[0]))
        checks = slice(first, first + stretch.stop - skipped)
        due, were_running = (
            self.schedule.before(self.members.epochs[rows]),
            self.members.status[rows] == Status.RUNNING.value,
        )
        are_all_new = due.max() <= first and were_running.all()
        for table, fresh in zip(*map(jax.tree.leaves, (self.history, history))):
            fresh = _present(np.asarray(fresh)[:, :, skipped : stretch.stop], places)
            if not are_all_new:
                is_new = were_running[:, None] & (np.arange(checks.start, checks.stop) >= due[:, None])
                fresh = where_checks(is_new, fresh, table[rows, checks])
            table[rows, checks] = fresh
        with self.lock:  # A save may see readings that are ahead of their members, which resuming ignores.
            _store(self.members, places, members)

    def run(self) -> Run:
        """The members as they stand. The histories of those that ended early repeat their last reading."""
        last = self.schedule.before(self.members.epochs)
        early = np.flatnonzero((last < self.schedule.checks - 1) & ~self.members.is_running)
        for table in jax.tree.leaves(self.history):
            for rows in np.array_split(early, 1 + len(early) * table[0].size // 2**20):
                table[rows] = held(table[rows], last[rows])
        return as_run(self.members, self.history, self.schedule, self.form)

    def restore(self, run: Run, job: Job) -> None:
        """Put the members of a run in the place of these. The criteria are shown its history."""
        members, old = as_member(run, self.members, self.schedule, self.form)
        self.members = jax.tree.map(np.array, members)
        for table, rows in zip(*map(jax.tree.leaves, (self.history, like_history(old, self.history, 2)))):
            table[:, : rows.shape[1]] = rows[:, : table.shape[1]]
        for criterion, trend in zip(job.criteria, self.members.trends):
            for first in range(0, len(run.epochs) if trend else 0, _BLOCK):
                rows = np.minimum(first + np.arange(_BLOCK), len(run.epochs) - 1)
                reminded = self._replayed(take(trend, rows), criterion.strip, old.errors, rows)
                _store(trend, rows[None], jax.tree.map(lambda a: np.asarray(a)[None], reminded))

    def _replayed(self, trend: Tree, strip: int, errors: tuple[Any, Any], rows: np.ndarray) -> Tree:
        """In blocks of one shape, which is compiled once; or by NumPy, if that is done sooner."""
        counts = self.schedule.before(self.members.epochs[rows]).astype(np.int32)
        if counts.max() * -(-len(self.members.epochs) // _BLOCK) <= _WORTH_COMPILING:
            for i in range(counts.max()):
                seen = trend.after(strip, *(a[rows, i] for a in errors))
                trend = trend._make(np.where(i < counts, *pair) for pair in zip(seen, trend))
            return trend
        for first in range(0, counts.max(), _BLOCK):
            checks = np.minimum(first + np.arange(_BLOCK), errors[0].shape[1] - 1)
            trend = _replay(trend, strip, *(a[rows[:, None], checks] for a in errors), counts - first)
        return trend


def _rows(places: np.ndarray) -> np.ndarray | slice:
    """Those of the members in these places. NumPy is much quicker with a slice."""
    rows = places[places >= 0]
    return slice(rows[0], rows[-1] + 1) if (np.diff(rows) == 1).all() else rows


def _present(values: np.ndarray, places: np.ndarray) -> np.ndarray:
    return values.reshape(places.size, *values.shape[2:]) if places.min() >= 0 else values[places >= 0]


def _store(tables: Tree, places: np.ndarray, values: Tree) -> None:
    rows = _rows(places)
    for table, value in zip(jax.tree.leaves(tables), jax.tree.leaves(values), strict=True):
        table[rows] = _present(np.asarray(value), places)
