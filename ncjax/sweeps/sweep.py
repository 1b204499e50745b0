"""Training one network for each row of a table of settings."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ncjax.arguments import random_key, whole_number
from ncjax.backend.jaxprs import is_tracing
from ncjax.backend.trees import take
from ncjax.data.dataset import Data, Dataset, as_dataset
from ncjax.network.coding import warn_if_saturated
from ncjax.network.network import Network, Params, require_network
from ncjax.runtime import devices as machine
from ncjax.runtime import hosts
from ncjax.stop import Check
from ncjax.storage import PathLike
from ncjax.sweeps import members, variation
from ncjax.sweeps.checkpoint import Checkpoint, claimed
from ncjax.sweeps.result import Sweep, part_numbers
from ncjax.sweeps.settings import Columns, as_columns, row_of
from ncjax.training.block import Origins
from ncjax.training.cohort import Cohort
from ncjax.training.driver import drive, require_room
from ncjax.training.job import Job, Own, make_job, require_one_start, starting_weights
from ncjax.training.resuming import require_resumable, require_same_errors_of_members


def sweep(
    key: jax.Array,
    net: Network,
    make_rule: Any,
    settings: Any,
    data: Data,
    *,
    epochs: int,
    batch_size: int | None = None,
    validation: Data | None = None,
    stop: Any = None,
    check_every: int = 1,
    record: Callable[[Check], Any] | None = None,
    params: Params | None = None,
    resume: Sweep | None = None,
    init_scale: Any = None,
    shuffle: bool = True,
    reduction: str = "sum",
    progress: bool | None = None,
    folds: int | None = None,
    devices: Any = None,
    checkpoint: PathLike | None = None,
) -> Sweep:
    """Train one network, a member, for each row of `settings`, on every core, device and host.

    A member has the starting weights, order and noise of `train(jax.random.fold_in(key, seed), ...)`. The
    options that are not listed here are `train`'s.

    Args:
        make_rule: A function from settings to a rule, such as `nc.momentum` or `optax.adam`; or a rule.
        settings: A dict of equally long sequences, as from `grid`. The sweep takes `seed`, `slope`,
            `init_scale`, `hidden`, `batch_size`, `patterns`, `fold` and `params`, and passes every other
            name to `make_rule`. Rules that differ only in numbers share one compilation.
        resume: An earlier `Sweep` to go on from, member by member; pass its `settings`.
        folds: Repeat every row for this many stratified folds, in place of `validation`.
        devices: The devices to use; by default all local ones.
        checkpoint: A file to save to as the sweep goes. The same call later resumes from it.

    >>> xor = ([[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0])
    >>> settings = nc.grid(eta=[0.001, 1.0], seed=range(8))
    >>> result = nc.sweep(jax.random.key(0), nc.Network((2, 4, 1)), nc.momentum, settings, xor, epochs=500)
    >>> result.best_setting
    {'eta': 1.0}
    """
    if is_tracing():
        raise TypeError("sweep runs on the host. Inside jit or vmap, use jax.vmap of nc.train.")
    require_network(net)
    key, data, places = random_key(key), as_dataset(data), machine.chosen(devices)
    validation = None if validation is None else as_dataset(validation, "validation")
    folds = _checked_folds(folds, data, validation)
    columns = members.with_folds(as_columns(settings), folds)
    members.require_known_names(make_rule, columns)
    length = len(next(iter(columns.values())))
    _require_one_origin(columns, length, params, init_scale, resume)
    seeds, groups = members.seeds(columns, length), variation.cohort_rows(columns, length)
    options = dict(epochs=epochs, stop=stop, check_every=check_every, record=record, init_scale=init_scale)
    options |= dict(shuffle=shuffle, reduction=reduction, prepared={} if len(groups) > 1 else None)
    sets = functools.cache(functools.partial(members.sets_for, key, data, validation, folds))

    def origins(shape: Network, rows: np.ndarray) -> Origins:
        if resume is not None:
            previous = replace(resume[rows].runs, net=None, schema=None)
            return Origins(seeds[rows], previous.last_params, previous)
        return Origins(seeds[rows], _stacked(shape, columns["params"][rows]) if "params" in columns else None)

    def job_for(rows: np.ndarray) -> Job:
        row = row_of(columns, rows[0])
        shape = members.network_for(net, row | {"slope": net.slope})
        train, valid = sets(row.get("fold"), row.get("patterns"))
        return make_job(
            key, shape, make_rule, train, batch_size=row.get("batch_size", batch_size), validation=valid,
            params=params, own_params=take(origins(shape, rows[:1]).params, 0), **options,
        )  # fmt: skip

    def cohort(rows: np.ndarray, job: Job, own: Own) -> Cohort:
        share = hosts.share(len(rows))
        own, starts = take(own, share), origins(job.net, rows[share])
        if starts.previous is not None:
            require_resumable(job, starts.previous)
            require_same_errors_of_members(job, own, starts.previous)
        return Cohort(job, starts, places, own)

    jobs = list(map(job_for, groups))  # All are checked before any is traced.
    variants = [each for job, rows in zip(jobs, groups) for each in variation.variants(job, columns, rows)]
    groups, cohorts = [rows for rows, _, _ in variants], [cohort(*each) for each in variants]
    if params is None and cohorts[0].origins.params is None:
        warn_if_saturated(cohorts[0].job.net, cohorts[0].job.train.x, cohorts[0].job.init_scale)
    require_room(hosts.copies() * sum(each.result_bytes for each in cohorts))
    with nullcontext() if checkpoint is None else claimed(checkpoint) as file:
        shares = [rows[hosts.share(len(rows))] for rows in groups]
        drive(cohorts, progress, None if file is None else Checkpoint(file, cohorts, shares))
    parts = [hosts.gather(each.ledger.run(), len(rows)) for each, rows in zip(cohorts, groups)]
    return Sweep(columns, net, data.schema, parts, part_numbers(groups))


def _checked_folds(folds: int | None, data: Dataset, validation: Dataset | None) -> int | None:
    if folds is None:
        return None
    if validation is not None:
        raise ValueError("folds takes the place of validation: pass only one of them.")
    if (folds := whole_number("folds", folds, 2)) > len(data):
        raise ValueError(f"folds={folds} is more than the {len(data)} patterns: use fewer.")
    return folds


def _require_one_origin(columns: Columns, length: int, params: Any, init_scale: Any, resume: Any) -> None:
    if params is not None and (resume is not None or "params" in columns):
        raise ValueError(
            "The members have their own weights, from resume or the settings: leave out params=."
        )
    if resume is None:
        require_one_start(
            params is not None or "params" in columns, init_scale is not None or "init_scale" in columns
        )
        return
    if not isinstance(resume, Sweep):
        raise TypeError("resume must be a Sweep: from nc.sweep, nc.load(path), or a checkpoint's ['sweep'].")
    if len(resume) != length:
        raise ValueError(f"resume has {len(resume)} members, but the settings {length}: pass its settings.")
    for name in resume.settings.keys() & {"seed", "fold"}:
        if not np.array_equal(resume.settings[name], columns.get(name, np.zeros(length))):
            raise ValueError(f"The {name} column is not that of the sweep to resume: pass its settings.")


def _stacked(net: Network, column: np.ndarray) -> Params:
    return jax.tree.map(lambda *a: np.stack(a), *(starting_weights(net, params) for params in column))
