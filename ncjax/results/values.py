"""The values that tables and pictures can show, under the names of the columns of `Sweep.to_frame`."""

from collections.abc import Collection
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from ncjax.arguments import one_of
from ncjax.results.columns import Columns, beside
from ncjax.results.run import Run
from ncjax.training.status import Status
from ncjax.trees import Array
lazy from ncjax.results.ranking import Ranking
lazy from ncjax.results.sweep import Sweep

type Choice = str | ArrayLike
"""What a user passes as `values`: the name of a column, or a number for each member."""

ERRORS = ("best_error", "train_error", "validation_error")
CROSS_VALIDATED = "cross-validated error"
"""The title of `"best_error"` in a sweep with folds."""
TIMES = ("epochs", "steps")
"""In a sweep in which any member converged, these values mean the time to converge."""
_RESULTS = (*ERRORS, "best_epoch", "best_step", *TIMES, "status", "acceptance_rate")


class Values(NamedTuple):
    """One number for each member of a sweep, and what it means."""

    numbers: np.ndarray
    """A member that failed has `inf` if the numbers are costs, and otherwise NaN, so no mean can hide it."""
    failed: np.ndarray
    """Which members diverged; or, for the time to converge, never converged."""
    title: str
    is_cost: bool
    """Whether lower is known to be better, as it is for errors and for the time to converge."""
    rung: np.ndarray | None = None
    """After `halving`, each member's last rung, if that decides the ranking before the numbers do."""


def member_values(sweep: Sweep, values: Choice) -> Values:
    """Return the number for each member that `summary`, `compare` and the plots show as `values`."""
    name, status = values if isinstance(values, str) else None, sweep.gathered("status_code")
    diverged, converged = status == Status.DIVERGED, status == Status.CONVERGED
    if name is not None and name in TIMES and converged.any():  # A member that gave up early was not quick.
        times = np.where(converged, _chosen_numbers(sweep, name), np.inf)
        return Values(times, ~converged, f"{name} to converge", is_cost=True)

    words = title(values, sweep.parts[0], sweep.settings)
    if name != "best_error":
        numbers = _chosen_numbers(sweep, values)
    elif folds := sweep.cross_validation():
        numbers, words = folds.scores(), CROSS_VALIDATED
    else:
        numbers = sweep.gathered("best_error")
    numbers = np.where(diverged, np.inf if name in ERRORS else np.nan, numbers.astype(float))
    return Values(numbers, diverged, words, name in ERRORS, sweep.rung if name == "best_error" else None)


def best_by(sweep: Sweep, values: Values) -> tuple[Ranking, str]:
    """Return the order in which settings are best while `values` are shown, and the title of what decides.

    A recorded number may be better high or low, so for any but a cost the settings go by `best_error`.
    """
    deciding = values if values.is_cost else member_values(sweep, "best_error")
    return sweep.ranked_by(deciding), deciding.title


def _chosen_numbers(sweep: Sweep, values: Choice) -> np.ndarray:
    """Return the numeric column that `values` names, or `values` itself."""
    if isinstance(values, str):
        table = beside(sweep.numbered_settings, member_results(sweep))
        return table[
            one_of("values", values, [name for name, a in table.items() if a.dtype.kind not in "OUS"])
        ]
    if callable(values):
        raise TypeError("values cannot be a function: pass its results, as in [f(run) for run in result].")
    if np.shape(values) != (len(sweep),):
        raise ValueError(
            f"values has shape {np.shape(values)}, but needs one number for each of {len(sweep)} members."
        )
    return np.asarray(values, float)


def member_results(sweep: Sweep) -> Columns:
    """Return a table of how each member ended, with the last value of each of its histories."""
    results = {name: sweep.gathered(name) for name in ("best_error", "best_epoch", "epochs")}
    if all(run.steps is not None for run in sweep.parts):  # An old file has none.
        results["steps"] = sweep.gathered("steps")
    if sweep.parts[0].unit == "steps":
        results["best_step"] = sweep.gathered("best_time")
    results["status"] = np.array([status.name for status in Status], object)[sweep.gathered("status_code")]
    for name, each_part in common_histories(sweep).items():
        results[name] = sweep.in_member_order(*(history[:, -1] for history in each_part))
    if (rates := sweep.acceptance_rates()) is not None:
        results["acceptance_rate"] = rates
    return results


def common_histories(sweep: Sweep) -> dict[str, list[Array]]:
    """Return the `histories` that all members have, each as an array for each of the sweep's parts."""
    found = [histories(run, sweep.settings) for run in sweep.parts]
    return {name: [part[name] for part in found] for name in found[0] if all(name in part for part in found)}


def histories(run: Run, settings: Collection[str] = ()) -> dict[str, Array]:
    """Return all that is one number at each check: the errors, and the recorded numbers."""
    found = {"train_error": run.train_error, "validation_error": run.validation_error}
    found |= {name: a for name, a in recorded(run, settings).items() if a.shape == run.train_error.shape}
    return {name: history for name, history in found.items() if history is not None}


def recorded(run: Run, settings: Collection[str]) -> dict[str, Array]:
    """Return the numeric arrays that `record` gave, named by their keys so as to hide no other column."""
    found = {}
    for path, leaf in jax.tree.leaves_with_path(run.records):
        if getattr(leaf.dtype, "kind", "key") in ("f", "i", "u", "b"):
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            is_free = name[:1].isalpha() and name not in _RESULTS and name not in settings
            found[name if is_free else f"records.{name}".rstrip(".")] = leaf
    return found


def in_words(name: str) -> str:
    """Return the words for a column's name, as a caption or an axis shows them."""
    return {"train_error": "training error", "records": "recorded value"}.get(name, name.replace("_", " "))


def title(values: Choice, run: Run, settings: Collection[str]) -> str:
    """Say what a member's one number is. A pandas column has a name to go by, and an array has none."""
    if not isinstance(values, str):
        return in_words(str(getattr(values, "name", None) or "values"))
    if values == "best_error":
        return f"lowest {'training' if run.validation_error is None else 'validation'} error"
    return f"last {in_words(values)}" if values in histories(run, settings) else in_words(values)
