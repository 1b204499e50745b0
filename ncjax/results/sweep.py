"""What a sweep returns."""

import operator
from collections.abc import Iterator, Sequence
from copy import replace
from dataclasses import dataclass
from functools import cached_property
from typing import Any, overload

import jax
import numpy as np
from numpy.typing import ArrayLike
lazy from pandas import DataFrame
lazy from xarray import Dataset

from ncjax.arguments import whole_number
from ncjax.data.dataset import Schema
from ncjax.extras import extra
from ncjax.learner import Learner
from ncjax.network.network import Network
from ncjax.network.resizing import network_for
from ncjax.results.block_shape import BlockShape
from ncjax.results.columns import (
    Columns,
    Row,
    array_numbers,
    beside,
    groups_of,
    row_of,
    setting_numbers,
    take_rows,
    without_repeats,
)
from ncjax.results.comparison import Comparison, compare
from ncjax.results.cross_validation import CrossValidation
from ncjax.results.merging import merged_run
from ncjax.results.model import Model
from ncjax.results.printing import report
from ncjax.results.ranking import Ranking
from ncjax.results.run import Run, described
from ncjax.results.statistics import summary_table
from ncjax.results.values import Choice, Values, member_results, member_values
from ncjax.results.xarray_dataset import to_xarray
from ncjax.storage import stored
from ncjax.training.status import Status
from ncjax.trees import Array, is_array, take, unwrap_keys, wrap_keys
lazy from ncjax.results.captioned import Captioned  # It needs pandas, which is optional.

type Members = slice | Sequence[int] | Sequence[bool] | np.ndarray
"""Several members of a sweep: their numbers, a slice or a mask."""


@stored
@dataclass(frozen=True, eq=False)
class Sweep:
    """The members of a sweep. `result[i]` is one's `Run`, and `result[indices]` a smaller `Sweep`.

    Attributes:
        settings: The columns, with a row for each member.
        net: The network or learner that was given; `hidden` and `slope` settings vary a network.
        schema: The training set's columns, classes and scaling. Where a function made it or `net`, that is
            an array with one for each member.
        parts: A `Run` for each group of members that were compiled together.
        part: Each member's group. Within a group, members keep the order of the sweep.
        array_numbers: In a selection, the numbers by which the whole sweep showed its settings of arrays.
        block_shapes: The shape of each group's compiled calls. A sweep that resumes it uses the same.
        taken: Which of `hidden` and `slope` went to a function, and so do not vary the network.
        rung: From `halving`, the last rung that each member trained in, counted from 0.
        last_rung: From `halving`, the rung of the members that trained to the end.
        xla_reason: What had no kernel, if that is why XLA trained some of the members; or `None`.
    """

    settings: Columns
    net: Network | Learner | np.ndarray | None
    schema: Schema | np.ndarray | None
    parts: list[Run]
    part: np.ndarray
    array_numbers: Columns | None = None
    block_shapes: list[BlockShape] | None = None
    taken: tuple[str, ...] = ()
    rung: np.ndarray | None = None
    last_rung: int | None = None
    xla_reason: str | None = None

    def __len__(self) -> int:
        return len(self.part)

    def __iter__(self) -> Iterator[Run]:
        return (self[i] for i in range(len(self)))

    @overload
    def __getitem__(self, index: int | np.integer) -> Run: ...
    @overload
    def __getitem__(self, index: Members) -> Sweep: ...
    def __getitem__(self, index: Any) -> Run | Sweep:
        if isinstance(index, str):
            raise TypeError(f"A Sweep is indexed by member. For a column, use result.settings[{index!r}].")
        if isinstance(index, dict):
            raise TypeError("Select members by a mask, as in result[result.settings['eta'] == 0.1].")
        if isinstance(index, slice) or np.ndim(index) > 0:
            return self._selection(self._rows(index))
        row = range(len(self))[operator.index(index)]
        run = _of_members(self.parts[self.part[row]], self._place_in_part[row])
        return run if self.net is None else described(run, self.network(row), of_rows(self.schema, row))

    def __repr__(self) -> str:
        return report(self).as_text()

    def _repr_html_(self) -> str:
        return report(self).as_html()

    @cached_property
    def runs(self) -> Run:
        """One `Run` with the members on the leading axis. A field whose shape varies among them raises."""
        return merged_run(self)

    @property
    def best_setting(self) -> Row:
        """The setting with the lowest mean `best_error` over its seeds. Diverged means infinite.

        With folds, it is the one whose mean validation curve gets lowest before a criterion stops a member.
        """
        return row_of(without_repeats(self.settings), self._best_members(by_setting=True)[0])

    @property
    def best(self) -> int:
        """The member with the lowest `best_error`; with folds, within `best_setting`. Never diverged."""
        return int(self._best_members(by_setting="fold" in self.settings)[0])

    def top(self, k: int) -> Sweep:
        """Return the `k` best members, best first, and none that diverged. With folds, they go by setting."""
        return self[self._best_members(by_setting="fold" in self.settings)[: whole_number("k", k, 1)]]

    def by_setting(self) -> Iterator[tuple[Row, Sweep]]:
        """Yield each setting with the sweep of its seeds and folds, best first."""
        for number in self.ranking.settings:
            rows = np.flatnonzero(self.setting_numbers == number)
            yield row_of(without_repeats(self.settings), rows[0]), self[rows]

    def model(self, members: int | np.integer | Members | None = None) -> Model:
        """Return the ensemble of `best_setting`'s members, or of the given ones; or one member's model.

        The ensemble is nearly always better than the single best member, `result.model(result.best)`.
        """
        diverged = self.gathered("status_code") == Status.DIVERGED
        if members is None:
            members = np.flatnonzero((self.ranking.places == 0) & ~diverged)
            members = members if len(members) > 1 else self._best_members(by_setting=True)[0]
        chosen = self._rows(members)
        if self.net is None:
            raise ValueError(
                "A checkpoint keeps no network: repeat the call of nc.sweep with it, and use that result."
            )
        if diverged[chosen].any():
            raise ValueError("A diverged member makes no model: choose among result.top(k).")
        nets = [self.network(i) for i in np.ravel(chosen)]
        params = [self[i].params for i in np.ravel(chosen)]
        schema = list(own) if isinstance(own := of_rows(self.schema, chosen), np.ndarray) else own
        return Model(nets, params, schema) if np.ndim(chosen) else Model(nets[0], params[0], schema)

    def to_frame(self) -> DataFrame:
        """Return a pandas frame with a row for each member: its settings, how it ended and its last errors.

        The last value of each recorded number has a column too, named by its key, or else `records`.
        """
        frame = extra("pandas").DataFrame(beside(self.numbered_settings, member_results(self)))
        return frame.astype({"status": object})  # As objects, the names compare equal to a `Status` too.

    def summary(self, values: Choice = "best_error", *, descending: bool = False) -> DataFrame:
        """Return a pandas frame with a row for each setting, best first. Its caption says what it shows.

        It has the `mean` and NumPy's `std` of `values` over seeds and folds, the share that `converged` and
        that `diverged`, the median `epochs`, and the number of `members`. `low` and `high` are Student's 95%
        interval for the mean over seeds, with each seed's folds averaged first; with one seed they are NaN.
        Settings with a diverged member come last, and have no interval: their mean error is infinite, and
        any other mean is NaN.

        With folds, `"best_error"` is each member's validation error at the check where its setting's mean
        curve is lowest. If any member converged, `"epochs"` is the time to converge, which is infinite for
        the others, and settings rank first by the share that converged.

        Args:
            values: A column of `to_frame()`, such as `"validation_error"` for the last one, or the key of a
                recorded number; or a number for each member.
            descending: Put the highest mean first, as for an accuracy.
        """
        chosen = member_values(self, values)
        table = summary_table(self, chosen, self.ranked_by(chosen, descending=descending))
        return Captioned.of(table, f"Mean and std of the {chosen.title}:")

    def compare(self, a: Row, b: Row, values: Choice = "best_error") -> Comparison:
        """Compare two settings seed by seed, and return the `difference` a − b, `low`, `high` and `p`.

        The interval and the p-value are those of Student's paired test, with each seed's folds averaged
        first. If a member of either setting diverged, the difference is not finite and the rest is NaN.

        Args:
            a, b: Dicts of settings. A partial one, such as `{"rule": "adam"}`, means the best that matches:
                by `values` if that is an error or the time to converge, and otherwise by `best_error`.
            values: What to compare, as in `summary`.
        """
        return compare(self, a, b, values)

    def to_xarray(self) -> Dataset:
        """Return an xarray `Dataset` of the columns of `to_frame()`, with each history whole.

        A full grid has a dimension for each setting, and any other sweep has the dimension `member`. The
        histories also have `epoch`, or `step` if the sweep was counted in steps.
        """
        return to_xarray(self)

    # The rest serves the tables, statistics and pictures in other files.

    @cached_property
    def numbered_settings(self) -> Columns:
        """The settings as tables show them, with arrays replaced by their numbers in the order given."""
        return self.settings | self._array_numbers

    @property
    def network_settings(self) -> Columns:
        """The settings that vary the network."""
        return {n: c for n, c in self.settings.items() if n in ("hidden", "slope") and n not in self.taken}

    @cached_property
    def setting_numbers(self) -> np.ndarray:
        """Each member's setting, counted from 0. Members share one if only seed and fold differ."""
        return setting_numbers(self.settings)

    @cached_property
    def ranking(self) -> Ranking:
        """The order of the settings by `best_error`, or with folds by their cross-validated error."""
        return self.ranked_by(member_values(self, "best_error"))

    def ranked_by(self, values: Values, *, descending: bool = False) -> Ranking:
        """Order the settings by their mean of these values."""
        diverged = self.gathered("status_code") == Status.DIVERGED
        return Ranking(self.setting_numbers, values, diverged, descending=descending)

    def cross_validation(self) -> CrossValidation | None:
        """Return the settings' validation curves, or `None` if the sweep has no folds."""
        if "fold" not in self.settings or self.parts[0].validation_error is None:
            return None
        last_check = np.searchsorted(self.parts[0].check_times, self.gathered("time"))
        errors, status = self.gathered("validation_error"), self.gathered("status_code")
        return CrossValidation(errors, self.setting_numbers, status, last_check)

    def network(self, member: int | np.integer) -> Network | Learner:
        """Return one member's own network or learner."""
        if isinstance(self.net, np.ndarray):
            return self.net[member]
        assert self.net is not None
        return network_for(self.net, row_of(self.network_settings, member))

    def gathered(self, name: str) -> np.ndarray:
        """Return a field of `Run` that is one array, for all the members."""
        return self.in_member_order(*(getattr(run, name) for run in self.parts))

    def in_member_order(self, *arrays: Array) -> np.ndarray:
        """Interleave an array from each part into one for all the members. Other leaves are kept as is."""
        if len(arrays) == 1 or not is_array(arrays[0]):
            return arrays[0]  # type: ignore[return-value]
        merged = np.empty((len(self), *arrays[0].shape[1:]), np.result_type(*(a.dtype for a in arrays)))
        for members, array in zip(self._members_of_parts, arrays):
            merged[members] = array
        return merged

    def acceptance_rates(self) -> np.ndarray | None:
        """Return each member's acceptance rate, which is NaN if its rule has none; or `None` if none has."""
        rates = [run.acceptance_rate for run in self.parts]
        if all(rate is None for rate in rates):
            return None
        return self.in_member_order(
            *(np.full(len(run.epochs), np.nan) if a is None else a for run, a in zip(self.parts, rates))
        )

    def _rows(self, index: Any) -> np.ndarray:
        """Return the numbers of the members that an index of any kind selects."""
        if hasattr(index, "sort_index") and index.dtype == bool:  # A pandas mask goes by label, not place.
            index = index.sort_index()
        index = index if isinstance(index, slice) else np.asarray(index)
        if np.size(index) == 0 or (rows := np.arange(len(self))[index]).size == 0:
            raise ValueError("That selects no members of the sweep.")
        return rows

    def _selection(self, rows: np.ndarray) -> Sweep:
        used, part = np.unique(self.part[rows], return_inverse=True)
        places = [self._place_in_part[rows[members]] for members in groups_of(part)]
        return replace(
            self,
            settings=take_rows(self.settings, rows),
            net=of_rows(self.net, rows),
            schema=of_rows(self.schema, rows),
            parts=[_of_members(self.parts[number], own) for number, own in zip(used, places)],
            part=part,
            array_numbers=take_rows(self._array_numbers, rows) or None,
            block_shapes=self.block_shapes and [self.block_shapes[number] for number in used],
            rung=of_rows(self.rung, rows),
        )

    @cached_property
    def _array_numbers(self) -> Columns:
        return array_numbers(self.settings) | (self.array_numbers or {})

    @cached_property
    def _members_of_parts(self) -> list[np.ndarray]:
        return groups_of(self.part)

    @cached_property
    def _place_in_part(self) -> np.ndarray:
        return self.in_member_order(*(np.arange(len(run.epochs)) for run in self.parts))

    def _best_members(self, by_setting: bool) -> np.ndarray:
        """Order the members by their own `best_error`, since it belongs to the weights that they keep."""
        return self.ranking.members(self.gathered("best_error"), by_setting)


def part_numbers(groups: list[np.ndarray]) -> np.ndarray:
    """Return each member's group, given each group's members."""
    numbers = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    return numbers[np.argsort(np.concatenate(groups), kind="stable")]


def of_rows(description: Any, rows: ArrayLike) -> Any:
    """Return some members' `net`, `schema` or `rung`, which is an array only if the members differ."""
    return description[np.asarray(rows)] if isinstance(description, np.ndarray) else description


def _of_members(run: Run, index: np.ndarray) -> Run:
    """Select from a run. NumPy indexes the bits of any keys, since JAX would compile for each length."""
    return wrap_keys(take(jax.device_get(unwrap_keys(run)), index))
