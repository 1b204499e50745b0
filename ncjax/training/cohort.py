"""Members that share a compiled program, and the tasks that take them through training."""

import time
from collections.abc import Iterator
from functools import partial
from threading import Event
from typing import Any

import jax
import numpy as np

from ncjax.backend.layout import is_tuned
from ncjax.backend.trees import nbytes, take, unwrap_keys
from ncjax.runtime import devices
from ncjax.runtime.frozen import freeze
from ncjax.runtime.programs import Program, program
from ncjax.training.block import Form, Origins, advance_blocks, begin_members
from ncjax.training.job import Job, Own
from ncjax.training.ledger import Ledger
from ncjax.training.loop import Stretch
from ncjax.training.planning import Plan, cut, plan, shape_of
from ncjax.training.sealing import sealed
from ncjax.training.workers import Task

_STRETCH_SECONDS = 0.5
_ALIKE = Own()


class Cohort:
    def __init__(self, job: Job, origins: Origins, places: list[Any], own: Own = _ALIKE) -> None:
        self.job, self.sealed, self.own, self.origins = job, sealed(job, own), own, unwrap_keys(origins)
        self._frozen, self._numbers = freeze(self.sealed)
        self.devices, self._tuned = places, is_tuned(places[0].platform)
        self._seeds = np.zeros(1, np.uint32) if origins.seed is None else origins.seed
        self.size, self._memory = len(self._seeds), devices.working_memory(places[0])
        self._placed: dict[Any, list[Any]] = {}

        each = 4 * job.net.weight_count * job.dtype.itemsize + nbytes(self.origins) // self.size
        self._chunk = int(np.clip(self._memory // 64 // each, 1, self.size))
        self._beginner = self._program(begin_members, places[0], *self._origins(np.arange(self._chunk)))
        self._shapes = jax.tree.map(
            lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), self._beginner.results
        )
        member, _, reading = self._shapes
        self.result_bytes = self.size * (nbytes(member) + job.checks * nbytes(reading))

    def opening_tasks(self) -> Iterator[Task]:
        """Fill a new ledger with every member's beginning, and meanwhile compile the first pass."""
        self.ledger = Ledger(self.job, self.size, self._shapes, self.origins.previous)
        self._first_pass = self._pass()
        for advancer in self._first_pass[1].values():
            if not advancer.is_compiled:
                yield partial(_compile, advancer)
        for rows in cut(np.arange(self.size), self._chunk):
            yield partial(self._begin, rows)

    def pass_tasks(self) -> Iterator[tuple[Any, Task]]:
        """Train each block of the queue until it has finished, or has too few members left."""
        this_pass, advancers = self._first_pass if len(self.ledger.queue) == self.size else self._pass()
        for i, rows in enumerate(this_pass.calls):
            device = self.devices[i % len(self.devices)]
            yield device, partial(self._train, advancers[device], self._placed[device], this_pass, rows)

    def _program(self, function: Any, device: Any, *args: Any) -> Program:
        if device not in self._placed:
            self._placed[device] = devices.placed(self._numbers, device)
        return program(function, self._frozen, (self._placed[device], *args), device, self._tuned)

    def _origins(self, rows: np.ndarray) -> tuple[Any, Origins]:
        return take((self.own, self.origins), rows)

    def _begin(self, rows: np.ndarray, _: Event) -> None:
        members, orders, _blank = self._beginner(self._placed[self.devices[0]], *self._origins(rows))
        self.ledger.enter(rows, members, orders)

    def _pass(self) -> tuple[Plan, dict[Any, Program]]:
        workers = sum(devices.threads(device, len(self.devices)) for device in self.devices)
        shape = shape_of(self.job, self._shapes[0])
        this_pass = plan(self.job, shape, self.ledger.queue, self._seeds, workers, self._memory, self._tuned)
        args = (
            *self._arguments(this_pass, this_pass.calls[0]),
            Stretch(np.int32(0), np.int32(0), np.float32(0)),
        )
        used = self.devices[: len(this_pass.calls)]
        return this_pass, {device: self._program(advance_blocks, device, *args) for device in used}

    def _arguments(self, this_pass: Plan, rows: np.ndarray) -> tuple[Any, ...]:
        # A power of two, so that a new number of epochs seldom needs a new compilation.
        fit = max(2, self._memory // 128 // (rows.shape[1] * nbytes(self._shapes[2])))
        capacity = min(1 << fit.bit_length() - 1, 1 << (max(self.job.checks, 16) - 1).bit_length())
        orders = take(self.ledger.orders, rows[:, 0] if this_pass.shared_order else rows)
        return (
            Form(this_pass.layout, capacity),
            take(self.own, rows),
            orders,
            take(self.ledger.members, rows),
        )

    def _train(
        self, advancer: Program, numbers: list[Any], this_pass: Plan, rows: np.ndarray, cancel: Event
    ) -> None:
        """Stretches end when the clock says, which changes no result: the program carries on where it was."""
        job, ledger, epochs = self.job, self.ledger, int(self.job.epochs)
        form, settings, orders, members = self._arguments(this_pass, rows)
        begin, pace = int(members.epochs.min(where=ledger.is_running(rows), initial=epochs)), advancer.pace
        advancer.compile()
        # A running member that is behind the clock is in a block that has handed its members back.
        while (
            not cancel.is_set() and (ledger.is_running(rows) & (ledger.members.epochs[rows] >= begin)).any()
        ):
            room = (begin // job.check_every + form.capacity - 1) * job.check_every
            end = min(epochs, room, begin + max(1, int(pace * _STRETCH_SECONDS)))
            stretch = Stretch(np.int32(begin), np.int32(end), np.float32(this_pass.quorum))
            started = time.perf_counter()
            members, history = jax.block_until_ready(
                advancer(numbers, form, settings, orders, members, stretch)
            )
            pace = (end - begin) / (time.perf_counter() - started)
            if (np.asarray(members.epochs).max(1) == end).all():  # No block left early: it holds for others.
                advancer.pace = pace
            ledger.commit(rows, members, history, begin, end)
            if end == epochs:
                return
            begin = end


def _compile(advancer: Program, _: Event) -> None:
    advancer.compile()
