"""What the pictures share."""

import math
from typing import Any

import numpy as np

from ncjax.extras import extra

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
"""Okabe and Ito's palette, without its pale yellow. Colour-blind readers can tell these apart."""


def axes(ax: Any) -> Any:
    return extra("matplotlib.pyplot").subplots(layout="constrained")[1] if ax is None else ax


def legend_below(ax: Any, title: str, shorter: dict[str, str]) -> None:
    """A legend that hides nothing, in as few rows as the axes' width allows."""
    handles, texts = ax.get_legend_handles_labels()
    style = dict(loc="upper center", bbox_to_anchor=(0.5, 0), borderaxespad=4.2, frameon=False, title=title)
    style |= dict(fontsize="small", title_fontsize="small", columnspacing=1, handlelength=1.5, borderpad=0)
    for columns in sorted({math.ceil(len(texts) / rows) for rows in range(1, len(texts) + 1)}, reverse=True):
        legend = ax.legend(handles, [shorter.get(text, text) for text in texts], ncols=columns, **style)
        if legend.get_window_extent().width < ax.bbox.width:
            break
    figure = ax.get_figure()
    if figure.get_layout_engine() is None:  # Nothing else makes room, so the axes do, as for a colour bar.
        cell = ax.get_subplotspec().get_position(figure) if ax.get_subplotspec() else ax.get_position()
        room = min(legend.get_window_extent().height / figure.bbox.height + 0.02, 0.7 * cell.height)
        left, _, width, _ = ax.get_position().bounds
        ax.set_position((left, cell.y0 + room, width, cell.height - room))
        ax.set_in_layout(True)


def uncrowd(ax: Any) -> None:
    """Slant the x axis's labels if they would touch, and drop some on either axis if that is too little."""
    for i, axis in enumerate((ax.xaxis, ax.yaxis)):
        ticks, texts = axis.get_majorticklocs(), axis.get_majorticklabels()
        boxes, places = (
            [text.get_window_extent() for text in texts],
            ax.transData.transform(np.c_[ticks, ticks]),
        )
        room = 0.8 * np.abs(np.diff(places[:, i])).min(initial=np.inf)  # The layout may yet shrink the axes.
        if axis is ax.xaxis and max(box.width for box in boxes) > room:
            ax.tick_params("x", labelrotation=90 if room < 2 * boxes[0].height else 45)
            for text in texts:
                text.set(ha="right", va="center", rotation_mode="anchor")
        if (step := math.ceil(boxes[0].height / room)) > 1 and axis.get_scale() == "linear":
            axis.set_ticks(ticks[::step], [text.get_text() for text in texts[::step]])
