"""From the readings that the loop leaves to a `Run`. These work on NumPy's arrays and on traced ones."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ncjax.backend.jaxprs import is_traced
from ncjax.backend.trees import unwrap_keys, wrap_keys
from ncjax.training.checks import Reading
from ncjax.training.job import Job
from ncjax.training.member import Member
from ncjax.training.run import Run
from ncjax.training.status import Status


def history_of(run: Run, like: Reading) -> Reading:
    """The histories of a run to resume, in the structure of this job's readings."""
    leaves = jax.tree.leaves(unwrap_keys(Reading(run.train_error, run.validation_error, run.records)))
    axis = run.train_error.ndim
    if [a.shape[axis:] for a in leaves] != [a.shape[axis:] for a in jax.tree.leaves(like)]:
        raise ValueError("record returns other shapes than it did in the run to resume: pass the same.")
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def where_checks(xp: Any, condition: Any, chosen: Any, otherwise: Any) -> Any:
    """`where`, with a condition that has only the leading axes of the values: members and checks."""
    return xp.where(
        condition.reshape(condition.shape + (1,) * (chosen.ndim - condition.ndim)), chosen, otherwise
    )


def _settled_status(job: Job, member: Member, train_error: Any) -> Any:
    """Tell `STALLED` from `FINISHED`. All that can wait until the end does, and so costs the loop nothing."""
    xp: Any = jnp if is_traced((member.status, job.train.d)) else np
    finished, saturated = member.status == Status.FINISHED.value, member.status == Status.STALLED.value
    targets_differ = xp.ptp(xp.asarray(job.train.d), axis=0).max() > job.net.units[-1].margin
    never_lower = train_error.min(-1) >= train_error[..., 0]
    stalled = (member.epochs > 0) & (never_lower | (saturated & targets_differ))
    ending = xp.where(stalled, Status.STALLED.value, Status.FINISHED.value).astype(member.status.dtype)
    return xp.where(finished | saturated, ending, member.status)


def as_run(job: Job, member: Member, history: Reading) -> Run:
    return Run(
        params=member.best_params,
        best_epoch=member.best_epoch,
        best_error=member.best_error,
        last_params=member.params,
        state=wrap_keys(member.state),
        epochs=member.epochs,
        train_error=history.train_error,
        validation_error=history.validation_error,
        records=wrap_keys(history.records),
        status_code=_settled_status(job, member, history.train_error),
        check_every=job.check_every,
        max_epochs=int(job.epochs),
    )
