"""Errors against epochs."""

import itertools
from typing import Any

import numpy as np

from ncjax.plot.style import COLOURS, axes
from ncjax.sweeps.result import Sweep
from ncjax.sweeps.settings import group_numbers, label, row_of
from ncjax.training.run import Run


def curves(result: Run | Sweep, *, ax: Any = None) -> Any:
    """Training and validation error against epochs, with a dot at the best epoch.

    For a sweep, each of the eight best settings gets its median over seeds and folds, in a band that holds
    the middle half.

    >>> run = nc.train(jax.random.key(0), nc.Network((1, 1)), nc.momentum(0.1), ([[1]], [1]), epochs=50)
    >>> nc.plot.curves(run).figure.savefig("curves.png")
    """
    ax, named = axes(ax), _named_runs(result)
    for colour, (name, runs) in zip(COLOURS, named):
        if len(named) == 1:
            _draw(ax, runs, (COLOURS[0], COLOURS[1]), ("training", "validation", "best epoch"))
        else:
            _draw(ax, runs, (colour, colour), (name, None, None))
    if len(named) > 1 and named[0][1].validation_error is not None:
        ax.plot([], [], "--", color="grey", label="validation")
    if len(named) > 1:
        ax.plot([], [], "o", color="grey", label="best epoch")
    ax.set(xlabel="epoch", ylabel="error per pattern", yscale="log")
    ax.legend(fontsize="small")
    return ax


def _named_runs(result: Run | Sweep) -> list[tuple[str, Run]]:
    if isinstance(result, Run):
        return [("", result)]
    varied = [name for name, column in result.settings.items() if group_numbers([column], len(result)).any()]
    return [
        (
            ", ".join(
                f"{name} = {label(value)}"
                for name, value in row_of(part.numbered_settings, 0).items()
                if name in varied and name in setting
            ),
            part.runs,
        )
        for setting, part in itertools.islice(result.by_setting(), len(COLOURS))
    ]


def _draw(ax: Any, runs: Run, colours: tuple[str, str], labels: tuple[str | None, ...]) -> None:
    epochs = runs.check_epochs[runs.check_epochs <= np.max(runs.epochs)]
    histories = [errors for errors in (runs.train_error, runs.validation_error) if errors is not None]
    for errors, style, colour, name in zip(histories, ("-", "--"), colours, labels):
        members = np.reshape(errors, (-1, errors.shape[-1]))[:, : len(epochs)]
        median = np.median(members, 0)
        low, high = np.quantile(members, [0.25, 0.75], 0, method="nearest")  # No differences of `inf`.
        ax.plot(epochs, median, style, color=colour, label=name)
        if len(members) > 1:
            ax.fill_between(epochs, low, high, color=colour, alpha=0.15, linewidth=0)
    best = np.argmin(median)
    ax.plot(epochs[best], median[best], "o", color=colour, markeredgecolor="white", label=labels[2])
