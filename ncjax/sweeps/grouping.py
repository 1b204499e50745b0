"""From a sweep's rows to groups of members whose jobs differ only in numbers, and so share a program."""

from collections.abc import Hashable
from copy import replace
from functools import partial
from types import FunctionType
from typing import NamedTuple

import numpy as np

from ncjax.batch_learner import BatchLearner
from ncjax.jobs.assembly import STAGES, Draft, NewParts, Parts, Stage, rule_stage
from ncjax.jobs.options import TrainOptions
from ncjax.learner import Shapes
from ncjax.results.columns import Row, group_numbers, row_of, take_rows
from ncjax.sweeps.many_rows import Alike, for_each_row, merged
from ncjax.sweeps.rows import RowArguments, Rows
from ncjax.sweeps.subsets import with_common_lengths
from ncjax.tracing.per_member import PerMember, first_of, of_members
from ncjax.training.job import Job
from ncjax.trees import wrap_keys


class JobGroup(NamedTuple):
    """Members of a sweep, in order, and their job, which has a `PerMember` wherever they differ."""

    members: np.ndarray
    job: Job
    shapes: Shapes


class Jobs(NamedTuple):
    """A sweep's groups, and for each member the model and the schema that its result will describe."""

    groups: list[JobGroup]
    nets: np.ndarray
    schemas: np.ndarray


def make_jobs(rows: Rows, options: TrainOptions) -> Jobs:
    """Take every row through the stages of `assemble`. Each splits a group whose results differ in form."""
    nets = _models(rows)
    # A BatchLearner's loss could not give padding the weight 0.
    groups, sets = _by_data(rows, may_pad=not any(isinstance(net, BatchLearner) for net in nets))
    _require_fit(nets, sets if rows.data.is_function or rows.validation.is_function else sets[:1])
    # A user's function may read what changes, so it is known to stay the same only within this call.
    rule_name = rows.make_rule if _is_a_librarys(rows.make_rule) else object()
    for stage in STAGES:
        name = rule_name if stage is rule_stage else None
        groups = [smaller for group in groups for smaller in _after_stage(stage, group, rows, options, name)]

    job_groups = []
    for members, parts in sorted(groups, key=lambda group: group.members[0]):
        draft, seed = (
            Draft(rows.key, options, parts),
            PerMember(*np.unique(rows.seeds[members], return_inverse=True)),
        )
        job_groups.append(JobGroup(members, replace(draft.job(), seed=seed), draft.shapes))
    schemas = np.fromiter((each.schema for each in (sets if rows.data.is_function else sets[:1])), object)
    return Jobs(job_groups, nets, schemas)


def _by_data(rows: Rows, may_pad: bool) -> tuple[list[Alike], np.ndarray]:
    """Return groups whose `Parts` have only their data so far, and each member's whole sets."""
    found, sets = for_each_row(rows.data_for, rows.data_columns(), len(rows))
    trains, validations = ([group.tree[k] for group in found] for k in range(2))
    if may_pad:
        trains, validations = with_common_lengths(trains), with_common_lengths(validations)
    groups = [
        Alike(members, Parts(train, validation, sets[members[0]].has_labels))
        for (members, _), train, validation in zip(found, trains, validations)
    ]
    return merged(groups), sets


def _after_stage(
    stage: Stage, group: Alike, rows: Rows, options: TrainOptions, name: Hashable
) -> list[Alike]:
    """Take one stage for all of a group's members. It needs only shapes, so it sees the first one's draft."""
    draft = Draft(rows.key, options, wrap_keys(first_of(group.tree)))
    columns = take_rows(rows.columns_for(stage), group.members)
    found, _ = for_each_row(partial(_stage_for_row, stage, rows, draft), columns, len(group.members), name)
    return [
        Alike(group.members[some], of_members(group.tree, some)._replace(**new))
        for some, new in merged(found)
    ]


def _is_a_librarys(function: object) -> bool:
    """Return whether this is a plain function of ncjax or optax. Those read nothing that can change."""
    is_plain = isinstance(function, FunctionType) and function.__closure__ is None
    return is_plain and (function.__module__ or "").partition(".")[0] in ("ncjax", "optax")


def _stage_for_row(stage: Stage, rows: Rows, draft: Draft, row: Row) -> tuple[NewParts, None]:
    return stage(RowArguments(rows, row), draft), None


def _models(rows: Rows) -> np.ndarray:
    """Return each member's model if a function makes it, and otherwise the one model for all.

    A traced model's functions hold tracers, so each distinct model is made by a real call. That happens now,
    since what the function reads may have changed by the time that the result is used.
    """
    if not rows.net.is_function:
        return np.fromiter([rows.first_net], object)
    columns = rows.network_columns()
    numbers = group_numbers(list(columns.values()), len(rows))
    firsts = np.unique(numbers, return_index=True)[1]
    return np.fromiter((RowArguments(rows, row_of(columns, i)).model for i in firsts), object)[numbers]


def _require_fit(nets: np.ndarray, sets: np.ndarray) -> None:
    """Check each distinct pair of a model and its sets."""
    for net, own in {(id(net), id(own)): (net, own) for net, own in np.broadcast(nets, sets)}.values():
        own.require_fit(net)
