"""What a sweep says of itself, as text in a terminal and as a table in a notebook."""

from html import escape
from typing import NamedTuple

import numpy as np

from ncjax.results.columns import cells_of, group_numbers, label, take_rows, without_repeats
from ncjax.results.run import why_stalled, xla_note
from ncjax.results.statistics import summary_table
from ncjax.results.values import member_values
from ncjax.training.status import Status, tally
lazy from ncjax.results.sweep import Sweep

_SHOWN_SETTINGS = 5


class Report(NamedTuple):
    """Lines of text, then a table whose first row holds the names of its columns, and then notes."""

    heading: list[str]
    table: list[tuple[str, ...]]
    notes: list[str]

    def as_text(self) -> str:
        """Return the report with its table in aligned columns."""
        widths = [2 + max(map(len, column)) for column in zip(*self.table)]
        rows = ["".join(map(str.rjust, row, widths, strict=True)) for row in self.table]
        return "\n".join([*self.heading, *rows, *self.notes])

    def as_html(self) -> str:
        """Return the report as paragraphs around an HTML table."""
        head, *body = self.table
        rows = "".join(f"<tr>{_tagged('td', row)}</tr>" for row in body)
        table = f"<table><thead><tr>{_tagged('th', head)}</tr></thead><tbody>{rows}</tbody></table>"
        return _tagged("p", self.heading) + table + _tagged("p", self.notes)


def _tagged(tag: str, texts: list[str] | tuple[str, ...]) -> str:
    return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)


def report(sweep: Sweep) -> Report:
    """Describe how the members ended, the best settings, and anything that the user should act on."""
    values = member_values(sweep, "best_error")
    table = take_rows(summary_table(sweep, values, sweep.ranking), slice(_SHOWN_SETTINGS))
    has_interval = not np.isnan(table["low"]).all()
    hidden = [name for name in ("converged", "diverged") if not table[name].any()]
    hidden += [] if has_interval else ["low", "high"]
    columns = [[name, *map(label, cells_of(column))] for name, column in table.items() if name not in hidden]
    heading = [
        f"Sweep of {len(sweep):,} members: {tally(sweep.gathered('status_code'))}",
        f"Best of {len(sweep.ranking.settings):,} setting(s), by mean {values.title}"
        + (", with its 95% interval over seeds:" if has_interval else ":"),
    ]
    notes = [*_edge_notes(sweep), *_stall_notes(sweep), *xla_note(sweep.xla_reason).splitlines()[1:]]
    return Report(heading, list(zip(*columns)), notes)


def _edge_notes(sweep: Sweep) -> list[str]:
    """Say on which numeric axes the best setting has the lowest or the highest value that was tried."""
    if (sweep.gathered("status_code") == Status.DIVERGED).all():
        return []
    settings = take_rows(without_repeats(sweep.settings), sweep.ranking.examples())
    settings = {name: _with_nan_for_none(column) for name, column in settings.items()}
    axes = {name: column for name, column in settings.items() if column.dtype.kind in "iuf"}
    # Each rule may have its own range of rates, so only the settings of the best one's kind count.
    others = [column for name, column in settings.items() if name not in axes]
    is_same_kind = group_numbers(others, len(sweep.ranking.settings)) == 0
    edges = []
    for name, column in axes.items():
        best, lowest, highest = (
            column[0],
            np.fmin.reduce(column[is_same_kind]),
            np.fmax.reduce(column[is_same_kind]),
        )
        if lowest == highest:
            continue
        if best == lowest and best not in (0, -np.inf):  # Few settings can go below 0.
            edges.append(f"{name} = {label(best.item())} is the lowest tried")
        if best == highest and best != np.inf:
            edges.append(f"{name} = {label(best.item())} is the highest tried")
    return [f"The best setting is on the edge of the grid, so widen it: {'; '.join(edges)}."] if edges else []


def _with_nan_for_none(column: np.ndarray) -> np.ndarray:
    """Return floats if the column holds numbers, with `None` where a rule does not take the setting."""
    is_numeric = column.dtype == object and all(cell is None or type(cell) in (int, float) for cell in column)
    return column.astype(float) if is_numeric else column


def _stall_notes(sweep: Sweep) -> list[str]:
    """Explain a stall only in the best setting, since a wide sweep is meant to have bad ones."""
    stalled = np.flatnonzero((sweep.ranking.places == 0) & (sweep.gathered("status_code") == Status.STALLED))
    return [f"A member of the best setting stalled. {why_stalled(sweep[row])}" for row in stalled[:1]]
