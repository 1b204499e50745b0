"""A sweep's mean result against one setting, with its interval."""

import itertools

import numpy as np
lazy from matplotlib.axes import Axes

from ncjax.arguments import one_of
from ncjax.plot.setting_axes import (
    levels_of,
    note_other_settings,
    prefers_logarithm,
    set_level_ticks,
    tick_labels,
    uncrowd,
)
from ncjax.plot.style import COLOURS, LINE_STYLES, axes, legend_below
from ncjax.results.columns import REPEATS, Columns, take_rows, without_repeats
from ncjax.results.statistics import setting_statistics
from ncjax.results.sweep import Sweep
from ncjax.results.values import Choice, best_by, member_values

_MOST_LINES = len(COLOURS) * len(LINE_STYLES)


def response(
    sweep: Sweep, x: str, by: str | None = None, values: Choice = "best_error", *, ax: Axes | None = None
) -> Axes:
    """Draw the mean of `values` and its 95% interval against the setting `x`, with a line for each of `by`.

    Each point is a row of `Sweep.summary`: the best of the settings that have its `x` and `by`. Best is as in
    `Sweep.compare`. Where a member of that setting diverged, or for the time to converge never converged,
    the line has a gap, and a cross stands above it. Geometric settings get a logarithmic axis.

    >>> xor = ([[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0])
    >>> settings = nc.grid(eta=[0.01, 0.1, 1.0], alpha=[0.0, 0.9], seed=range(8))
    >>> result = nc.sweep(jax.random.key(0), nc.Network((2, 4, 1)), nc.momentum, settings, xor, epochs=500)
    >>> nc.plot.response(result, "eta", by="alpha").figure.savefig("response.png")
    """
    settings = without_repeats(sweep.numbered_settings)
    _require_settings(settings, x, by)
    shown = member_values(sweep, values)
    ranking, ranked_by = best_by(sweep, shown)
    table = setting_statistics(sweep, shown) | {"failed": np.bincount(ranking.setting, shown.failed) > 0}
    table = take_rows(table, ranking.settings)

    # Where no number decides the order of an axis, it is that of the sweep, and not of the ranking.
    x_levels, x_places = levels_of(sweep.numbered_settings[x])
    by_levels, by_places = levels_of(np.zeros(len(sweep)) if by is None else sweep.numbered_settings[by])
    x_places, by_places = x_places[ranking.examples()], by_places[ranking.examples()]
    if len(by_levels) > _MOST_LINES:
        raise ValueError(
            f"{by} has {len(by_levels):,} values, and response draws at most {_MOST_LINES} lines: select "
            "some members first, or use plot.heatmap."
        )
    # The rows are in order of rank, so the first one of each line and place is the best there.
    points = np.unique(by_places * len(x_levels) + x_places, return_index=True)[1]

    ax = axes(ax)
    positions = _set_x_axis(ax, x_levels)
    names = [None] if by is None else [f"{by} = {text}" for text in tick_labels(by_levels)]
    failing_lines = 0
    for line, (name, (style, colour)) in enumerate(zip(names, itertools.product(LINE_STYLES, COLOURS))):
        own = points[by_places[points] == line]
        where, rows = positions[x_places[own]], take_rows(table, own)
        _draw_line(ax, where, rows, style, colour, name)
        if rows["failed"].any():
            _draw_crosses(ax, where[rows["failed"]], failing_lines, colour)
            failing_lines += 1
    if failing_lines:
        failure = "diverged" if (table["diverged"] > 0)[table["failed"]].all() else "never converged"
        ax.plot([], [], "x", color="grey", label=f"a member {failure}")

    _set_y_axis(ax, shown.title, take_rows(table, points), failing_lines)
    by_what = "" if ranked_by == shown.title else f",\nby {ranked_by}"
    note_other_settings(ax, sweep, (x, by), f"each point at its best {{}}{by_what}")
    ax.set_xlabel(x)
    if by is not None or failing_lines:
        legend_below(ax, "", {})
    uncrowd(ax)
    return ax


def _require_settings(settings: Columns, x: str, by: str | None) -> None:
    for name in [x] if by is None else [x, by]:
        if name in REPEATS:
            raise ValueError(f"response averages over {name}s: choose another setting, or use plot.heatmap.")
        one_of("setting", name, settings)
    if x == by:
        raise ValueError(f"x and by are both {x!r}: choose two settings, or leave out by.")


def _set_x_axis(ax: Axes, levels: np.ndarray) -> np.ndarray:
    """Choose the scale and the ticks, and return the position of each level along the axis."""
    if levels.dtype.kind in "iuf" and np.isfinite(levels).all():
        if prefers_logarithm(levels):
            ax.set_xscale("log")
            set_level_ticks(ax.xaxis, levels)
            return levels
        if not (levels[0] == 0 and prefers_logarithm(levels[1:])):  # No logarithmic axis has a 0.
            return levels
    ax.set_xticks(range(len(levels)), tick_labels(levels))
    return np.arange(len(levels))


def _draw_line(ax: Axes, x: np.ndarray, rows: Columns, style: str, colour: str, name: str | None) -> None:
    """Draw the means, in a band. Bars show the intervals too, since a point between gaps has no band."""
    ax.plot(x, np.where(rows["failed"], np.nan, rows["mean"]), style, marker=".", color=colour, label=name)
    ax.fill_between(x, rows["low"], rows["high"], color=colour, alpha=0.15, linewidth=0)
    ax.vlines(x, rows["low"], rows["high"], color=colour, alpha=0.5, linewidth=1)


def _draw_crosses(ax: Axes, x: np.ndarray, row: int, colour: str) -> None:
    """Mark places along the top of the axes. Each line has its own `row`, so that none hides another."""
    heights = np.full(len(x), 0.97 - 0.04 * row)
    ax.plot(x, heights, "x", color=colour, transform=ax.get_xaxis_transform())
    ax.update_datalim(np.column_stack([x, np.ones(len(x))]), updatey=False)


def _set_y_axis(ax: Axes, title: str, points: Columns, rows_of_crosses: int) -> None:
    """Make the scale logarithmic if the means span much, and leave room at the top for the crosses."""
    ax.set_ylabel(f"{title} (mean, 95% interval)" if np.isfinite(points["low"]).any() else title)
    means = points["mean"][np.isfinite(points["mean"])]
    if means.size and 0 < 8 * means.min() < means.max():
        ax.set_yscale("log")
        # An interval may reach to 0 or below, which would stretch a logarithmic axis without end.
        ax.set_ylim(bottom=max(ax.get_ylim()[0], means.min() / 4), auto=None)
    if rows_of_crosses:
        top = 1 / max(0.5, 1 - 0.04 * rows_of_crosses)
        bottom, _ = ax.get_ylim()
        ax.set_ylim(bottom, (ax.transAxes + ax.transData.inverted()).transform((0, top))[1])
