"""Whether a job can go on from an earlier run."""

from collections.abc import Iterator

import numpy as np

from ncjax.backend.jaxprs import is_traced, is_tracing
from ncjax.backend.trees import take
from ncjax.network.functions import error
from ncjax.network.network import Params
from ncjax.rules.foreign import probes
from ncjax.training.batches import Patterns
from ncjax.training.job import Job, Own, vary
from ncjax.training.run import Run, Status
from ncjax.training.sealing import state_shapes

_SAMPLE = 4


def require_resumable(job: Job, run: Run) -> None:
    if run.check_every != job.check_every:
        raise ValueError(f"The run to resume was made with check_every={run.check_every}: pass the same.")
    if (run.validation_error is None) != (job.validation is None):
        raise ValueError("Pass validation= if the run to resume had it, and not otherwise; or use params=.")
    if (run.records is None) != (job.record is None):
        raise ValueError("Pass record= if the run to resume had it, and not otherwise; or use params=.")
    if not is_traced(run.epochs) and (done := np.max(run.epochs)) > job.epochs:
        raise ValueError(f"epochs counts the whole run, and {done} are done already: ask for at least that.")


def require_same_errors(job: Job, run: Run) -> None:
    """On other data, the errors in one member's `run` would not compare with those to come."""
    if is_tracing():
        return
    for name, patterns, params, was in _readings(job, run):
        now = error(job.net, params, (patterns.x, patterns.d)) / patterns.size
        if not np.isclose(now, was, rtol=0.02, atol=1e-6 * run.train_error[0]):
            raise ValueError(
                f"The run to resume had the {name} error {was:.4g}, but now gives {now:.4g}. "
                "Pass the same key, network, data and folds; or start anew from its weights, with params=."
            )


def require_same_errors_of_members(job: Job, own: Own, runs: Run) -> None:
    """They share their data, so a few speak for all. The best has the most to lose from other data."""
    ranked = np.argsort(runs.best_error)[: np.isfinite(runs.best_error).sum()]
    for row in ranked[:: len(ranked) // _SAMPLE + 1]:
        require_same_errors(vary(job, take(own, row)), take(runs, row))


def _readings(job: Job, run: Run) -> Iterator[tuple[str, Patterns, Params, float]]:
    """The errors in `run` whose weights it still has. One that was interrupted has only its best."""
    if not np.isfinite(run.best_error):
        return
    sets = [("training", job.train, run.train_error), ("validation", job.validation, run.validation_error)]
    held = [(name, patterns, history) for name, patterns, history in sets if patterns is not None]
    if run.status not in (Status.DIVERGED, Status.RUNNING) and not probes(state_shapes(job, Own())):
        yield from ((name, patterns, run.last_params, history[-1]) for name, patterns, history in held)
    if job.validation is not None and run.best_epoch % job.check_every == 0:
        yield "training", job.train, run.params, run.train_error[run.best_epoch // job.check_every]
    yield *held[-1][:2], run.params, run.best_error
