"""From a member and its history to a `Run`, and back to go on. The arrays may be NumPy's or traced."""

import jax
import numpy as np

from ncjax.learner import Form
from ncjax.results.run import Run
from ncjax.rules.restarting import restarted, with_new_hyperparameters
from ncjax.tracing.per_member import PerMember, first_of
from ncjax.training.checks import Reading
from ncjax.training.job import Job
from ncjax.training.member import Best, Member
from ncjax.training.schedule import Schedule
from ncjax.training.status import Status
from ncjax.trees import Array, Tree, array_module, is_traced, unwrap_keys, wrap_keys


def as_run(member: Member, history: Reading, schedule: Schedule, form: Form) -> Run:
    """Return a member and its history as the user sees them."""
    member, history = wrap_keys((member, history))
    best, per_epoch = member.best, member.batches
    times = member.time, best.time
    epochs, best_epoch = (time // per_epoch for time in times) if schedule.in_steps else times
    steps, best_step = times if schedule.in_steps else (time * per_epoch for time in times)
    return Run(
        params=form.join(best.params, member.carried if best.carried is None else best.carried),
        best_epoch=best_epoch,
        best_error=best.error,
        last_params=form.join(member.last_params, member.carried),
        state=member.state,
        epochs=epochs,
        **history._asdict(),
        status_code=member.status,
        check_every=schedule.every,
        max_epochs=None if schedule.in_steps else schedule.length,
        steps=steps,
        best_step=best_step,
        steps_per_epoch=per_epoch,
        max_steps=schedule.length if schedule.in_steps else None,
    )


def as_member(run: Run, fresh: Member, schedule: Schedule, form: Form) -> tuple[Member, Reading]:
    """Return the member that a run ended with, and its history, both with their keys unwrapped.

    The member has the structure and the trends of `fresh`. It is filled leaf by leaf, since a run that comes
    from a file may have lost its types.
    """
    xp = array_module(run.train_error)
    last, carried = form.parts(jax.tree.leaves(run.last_params))
    best, best_carried = form.parts(jax.tree.leaves(run.params))
    require_same_rule(run.state, fresh.state)
    is_past = xp.arange(run.train_error.shape[-1]) < xp.expand_dims(schedule.before(run.time), -1)
    member = fresh._replace(
        last_params=last,
        carried=carried,
        state=run.state,
        time=run.time,
        status=run.status_code,
        best=Best(best, best_carried if form.has_state else None, run.best_time, run.best_error),
        first_error=run.train_error[..., 0],
        lowest_error=xp.where(is_past, run.train_error, np.inf).min(-1),
    )
    member = _like(member, fresh)
    member = member._replace(state=with_new_hyperparameters(member.state, unwrap_keys(fresh.state)))
    return member, unwrap_keys(Reading(run.train_error, run.validation_error, run.records))


def started_from(run: Run, fresh: Member, form: Form) -> Member:
    """Return a new member that begins with a run's last weights and states, with its keys unwrapped."""
    params, carried = form.parts(jax.tree.leaves(run.last_params))
    require_same_rule(run.state, fresh.state)
    best = fresh.best._replace(params=params, carried=carried if form.has_state else None)
    old = _like(fresh._replace(last_params=params, carried=carried, state=run.state, best=best), fresh)
    return old._replace(state=restarted(old.state, unwrap_keys(fresh.state)))


def _like(member: Member, fresh: Member) -> Member:
    """Return a member's leaves in the structure and the types of a fresh one's, with keys unwrapped."""
    likes, structure = jax.tree.flatten(unwrap_keys(fresh))
    pairs = zip(jax.tree.leaves(unwrap_keys(member)), likes, strict=True)
    return jax.tree.unflatten(structure, [a.astype(like.dtype) for a, like in pairs])


def require_same_rule(saved: Tree, fresh: Tree, leading: int = 0) -> None:
    """Raise unless a saved state, apart from so many `leading` axes, could be that of this job's rule."""
    ours, theirs = (_state_types(saved, library) for library in ("ncjax.rules", "optax"))
    # In a file, the states of optax lose their types, and only their shapes are left to compare.
    is_alike = ours == _state_types(fresh, "ncjax.rules") and theirs in (set(), _state_types(fresh, "optax"))
    if not is_alike or _shapes(saved, leading) != _shapes(fresh):
        raise ValueError(
            "The run to resume or start from was made by another rule: to change it, use params=."
        )


def _state_types(state: Tree, library: str) -> set[type]:
    """Return a library's classes among the nodes of a state, apart from those that hold no array."""
    found = set()

    def note(node: Tree) -> bool:
        if type(node).__module__.startswith(library) and jax.tree.leaves(node):
            found.add(type(node))
        return False

    jax.tree.leaves(state, is_leaf=note)
    return found


def _shapes(tree: Tree, leading: int = 0) -> list[tuple[int, ...]]:
    return [a.shape[leading:] for a in jax.tree.leaves(unwrap_keys(tree))]


def revived(member: Member) -> Member:
    """Set a member running again, unless it diverged. Its criteria are then tested afresh."""
    xp, has_diverged = array_module(member.status), member.status == Status.DIVERGED.value
    return member._replace(status=xp.where(has_diverged, member.status, np.int32(Status.RUNNING)))


def like_history(old: Reading, new: Reading, leading: int) -> Reading:
    """Return the histories of a run to resume in the structure of this job's, or raise if they differ."""
    if _shapes(old, leading) != _shapes(new, leading):
        raise ValueError("record returns other shapes than it did in the run to resume: pass the same.")
    return jax.tree.unflatten(jax.tree.structure(new), jax.tree.leaves(old))


def where_checks(condition: Array, chosen: Array, otherwise: Array) -> Array:
    """Choose between two histories by a condition that has only their leading axes: members and checks."""
    xp = array_module((condition, chosen, otherwise))
    return xp.where(xp.expand_dims(condition, tuple(range(condition.ndim, chosen.ndim))), chosen, otherwise)


def held(rows: Array, last: Array) -> Array:
    """Return a history in which the reading of the `last` check repeats from there on."""
    xp = array_module((rows, last))
    final = xp.take_along_axis(rows, xp.expand_dims(last, tuple(range(last.ndim, rows.ndim))), last.ndim)
    checks = xp.expand_dims(xp.arange(rows.shape[last.ndim], dtype=last.dtype), tuple(range(last.ndim)))
    return where_checks(checks <= last[..., None], rows, final)


def has_other_batches(job: Job, run: Run) -> bool:
    """Return whether a run is known to have had another number of updates in an epoch than the job has."""
    if run.steps_per_epoch is None or is_traced((run.steps_per_epoch, job.train)):
        return False
    members = np.arange(np.size(run.steps_per_epoch))
    size = job.train.count.of(members) if isinstance(job.train.count, PerMember) else first_of(job.train).size
    return bool(np.any(-(-size // job.batch_size) != np.asarray(run.steps_per_epoch)))


def require_resumable(job: Job, schedule: Schedule, run: Run) -> None:
    """Raise unless the job has the run's checks, validation and records, and at least its length."""
    then = schedule._replace(length=run.schedule.length)
    if not np.array_equal(run.check_times, then.at(np.arange(then.checks))):
        raise ValueError(
            f"The run to resume was made with check_every={run.check_every}: pass the same, or list its "
            f"checks up to {run.schedule.length} and add any later ones."
        )
    if (run.validation_error is None) != (job.validation is None):
        raise ValueError("Pass validation= if the run to resume had it, and not otherwise; or use params=.")
    if (run.records is None) != (getattr(job.record, "results", None) is None):
        raise ValueError("Pass record= if the run to resume had it, and not otherwise; or use params=.")
    if (schedule.in_steps or job.errors_depend_on_step) and has_other_batches(job, run):
        raise ValueError(
            "The run to resume had another batch_size: pass the same, or begin anew with start=."
        )
    if not is_traced(run.time):
        not_past_the_end(schedule, run.time)


def not_past_the_end(schedule: Schedule, time: Array) -> Array:
    """Return the members' times, or raise if one of them is beyond the end of the schedule."""
    if (done := np.asarray(time).max()) > schedule.length:
        raise ValueError(
            f"{schedule.unit} counts the whole run, and {done} are done already: ask for at least that."
        )
    return time
