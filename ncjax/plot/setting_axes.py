"""An axis that shows the values of a setting: their order, its scale and its ticks."""

import math
from collections.abc import Container

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.axis import Axis

from ncjax.results.columns import cells_of, group_numbers, label, without_repeats
from ncjax.results.sweep import Sweep

FEW_LEVELS = 8
"""Up to this many values of a setting get a tick each."""


def levels_of(column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a setting's distinct values, and each member's place among them.

    Numbers are sorted, and anything else stays in order of first appearance.
    """
    if column.dtype.kind in "iuf":
        return np.unique(column, return_inverse=True)
    places = group_numbers([column], len(column))
    return column[np.unique(places, return_index=True)[1]], places


def prefers_logarithm(levels: np.ndarray) -> bool:
    """Return whether sorted numbers lie more evenly on a logarithmic axis than on a linear one."""
    if len(levels) < 3 or levels[0] <= 0:
        return False
    geometric_middle, middle = np.sqrt(float(levels[0]) * levels[-1]), levels[0] / 2 + levels[-1] / 2
    return bool(np.median(levels) < (geometric_middle + middle) / 2)


def set_level_ticks(axis: Axis, levels: np.ndarray) -> None:
    """Put a logarithmic axis's ticks at the levels, if they are few or span too few powers of ten."""
    if len(levels) <= FEW_LEVELS or levels[-1] < 100 * levels[0]:
        ticks = levels[:: math.ceil(len(levels) / FEW_LEVELS)]
        axis.set_ticks(ticks, tick_labels(ticks))
        axis.minorticks_off()


def tick_labels(levels: np.ndarray) -> list[str]:
    """Return a text for each level. Floats get three digits, or as many more as tell them apart."""
    if levels.dtype.kind != "f":
        return [label(level) for level in cells_of(levels)]
    texts = ([f"{float(f'{level:.{digits}g}'):.12g}" for level in levels] for digits in range(3, 13))
    return next((each for each in texts if len(set(each)) == len(each)), list(map(str, levels)))


def uncrowd(ax: Axes) -> None:
    """Slant the x axis's labels if they would touch, and drop some on either axis if that is too little."""
    for i, axis in enumerate((ax.xaxis, ax.yaxis)):
        ticks, texts = axis.get_majorticklocs(), axis.get_majorticklabels()
        boxes = [text.get_window_extent() for text in texts]
        pixels = ax.transData.transform(np.c_[ticks, ticks])[:, i]
        room = 0.8 * np.abs(np.diff(pixels)).min(initial=np.inf)  # The layout may yet shrink the axes.
        if axis is ax.xaxis and max(box.width for box in boxes) > room:
            ax.tick_params("x", labelrotation=90 if room < 2 * boxes[0].height else 45)
            for text in texts:
                text.set(ha="right", va="center", rotation_mode="anchor")
        if (step := math.ceil(boxes[0].height / room)) > 1 and axis.get_scale() == "linear":
            axis.set_ticks(ticks[::step], [text.get_text() for text in texts[::step]])


def note_other_settings(ax: Axes, sweep: Sweep, shown: Container[str | None], phrase: str) -> None:
    """Say in the title what the picture did with the settings that vary but have no axis.

    `phrase` has a `{}` for their names. The title also says if halving trained the members unequally.
    """
    settings = without_repeats(sweep.numbered_settings)
    others = [name for name, a in settings.items() if name not in shown and group_numbers([a], len(a)).any()]
    lines = [phrase.replace("{}", ", ".join(others))] if others else []
    if sweep.rung is not None and np.ptp(sweep.rung):
        lines.append("halving trained the settings unequally")
    if lines:
        ax.set_title("\n".join(lines), fontsize="small")
