"""A sweep over two settings as a grid of coloured cells."""

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.axis import Axis
lazy from matplotlib.colors import Colormap, Normalize

from ncjax.arguments import one_of
from ncjax.extras import extra
from ncjax.plot.setting_axes import (
    FEW_LEVELS,
    levels_of,
    note_other_settings,
    set_level_ticks,
    tick_labels,
    uncrowd,
)
from ncjax.plot.style import axes
from ncjax.results.sweep import Sweep
from ncjax.results.values import TIMES, Choice, member_values
from ncjax.training.status import Status


def heatmap(sweep: Sweep, x: str, y: str, values: Choice = "best_error", *, ax: Axes | None = None) -> Axes:
    """Draw the mean of `values` over the members in each cell of two settings.

    `values` is as in `Sweep.summary`: a column of `to_frame()`, such as `"validation_error"` for the last one
    or the key of a recorded number; or a number for each member. Cells in which a member diverged are set
    apart in grey, the darker the later. For the `"epochs"` to converge, so are those in which a member never
    converged, in orange. Geometric settings get a logarithmic axis.
    """
    colors, shown, ax = extra("matplotlib.colors"), member_values(sweep, values), axes(ax)
    (columns, x_edges), (rows, y_edges) = _cells(ax.xaxis, sweep, x), _cells(ax.yaxis, sweep, y)

    def cell_means(numbers: np.ndarray, members: np.ndarray) -> np.ma.MaskedArray:
        """Average these members' numbers in each cell, and mask the cells that have none of them."""
        totals, counts = np.zeros((2, len(y_edges) - 1, len(x_edges) - 1))
        np.add.at(totals, (rows[members], columns[members]), numbers[members])
        np.add.at(counts, (rows[members], columns[members]), 1)
        return np.ma.masked_where(counts == 0, totals / np.maximum(counts, 1))

    def paint(table: np.ndarray, colours: Colormap | str, text: str, norm: Normalize | None = None) -> None:
        """Colour the cells that have a finite number, and add a colour bar if there are any."""
        if (table := np.ma.masked_invalid(table)).count():
            norm = norm or (colors.LogNorm() if 0 < 8 * table.min() < table.max() else None)
            mesh = ax.pcolormesh(x_edges, y_edges, table, cmap=colours, norm=norm, rasterized=True)
            ax.figure.colorbar(mesh, ax=ax, label=text, aspect=30, pad=0.02)

    diverged = sweep.gathered("status_code") == Status.DIVERGED
    lasted = cell_means(sweep.gathered("time"), diverged)
    greys = colors.LinearSegmentedColormap.from_list("diverged", ["0.93", "0.35"])
    paint(lasted, greys, f"{sweep.parts[0].unit} until it diverged")
    means = np.ma.masked_where(~lasted.mask, cell_means(shown.numbers, ~diverged))
    if isinstance(values, str) and values in TIMES:
        converged = cell_means(np.isfinite(shown.numbers), ~diverged)
        oranges = colors.LinearSegmentedColormap.from_list("unconverged", ["moccasin", "chocolate"])
        partly = np.ma.masked_where(means.filled(0) < np.inf, converged)
        paint(partly, oranges, "share that converged", colors.Normalize(0, 1))
    paint(means, "viridis_r", shown.title)
    note_other_settings(ax, sweep, (x, y), "each cell is the mean over {}")
    uncrowd(ax)
    return ax


def _cells(axis: Axis, sweep: Sweep, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Label an axis for a setting, and return each member's cell along it and the cells' edges."""
    levels, cells = levels_of(sweep.numbered_settings[one_of("setting", name, sweep.settings)])
    axis.set_label_text(name)
    if levels.dtype.kind in "iuf":
        if len(levels) > 2 and levels[0] > 0 and _is_even(np.log(levels)) and not _is_even(levels):
            axis.axes.set(**{"xscale" if axis is axis.axes.xaxis else "yscale": "log"})
            set_level_ticks(axis, levels)
            return cells, np.exp(_edges(np.log(levels)))
        if len(levels) > FEW_LEVELS:
            return cells, _edges(levels)
    axis.set_ticks(range(len(levels)), tick_labels(levels))
    return cells, np.arange(len(levels) + 1) - 0.5


def _is_even(levels: np.ndarray) -> bool:
    """Return whether the steps are about equal, as the logarithms of 1, 3, 10 and of 1, 2, 5, 10 are."""
    steps = np.diff(levels)
    return bool(steps.max() < 1.4 * steps.min())


def _edges(levels: np.ndarray) -> np.ndarray:
    """Return the edges of cells around sorted levels: halfway between them, and as far beyond the ends."""
    middles = (levels[1:] + levels[:-1]) / 2
    return np.r_[2 * levels[0] - middles[0], middles, 2 * levels[-1] - middles[-1]]
