"""This module turns a table into a network's inputs, by what its columns held in training."""

from collections import defaultdict
from typing import Self, cast

import numpy as np
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import OneHotEncoder

from ncjax.data import tables, wrong_scale
from ncjax.data.dataset import Scaling, Statistics
from ncjax.data.scaling import standardize, statistics
from ncjax.data.tables import TableLike
from ncjax.estimators.bins import Bins
from ncjax.estimators.columns import Column, as_frame, columns_of
from ncjax.estimators.text import normalized
from ncjax.trees import Array

_CATEGORIES = 64
"""The most inputs that one column becomes. The rarest categories share the last."""
_RAMPS = 400
"""The most inputs that the bins of all measurements become, since each adds to the time of training."""
_READ_AS_MISSING = {"NA", "N/A", "n/a", "None", "NULL", "null", "NaN", "nan"}
"""Words that pandas, by default, reads from a file as missing values."""


class Encoder:
    """A map from a table to the inputs of `model_`: measurements, flags for missing ones, one-hots, ramps.

    The measurements are standardized, and clipped smoothly where they are outside their training range.
    With bins, their tails are pulled in, and each also has a ramp for each of its `Bins`.

    Attributes:
        transformer: scikit-learn's `ColumnTransformer`, which does the imputing and the one-hot encoding.
        measurements: How many of the first inputs are measurements.
        ramps: How many of the last inputs are ramps.
    """

    def fit(self, table: TableLike, rows: np.ndarray, weights: Array | None = None, bins: int = 0) -> Self:
        """Learn the encoding from these `rows` alone, and return the encoder.

        A column that is constant in them could only mislead, and is dropped. Each measurement gets at most
        so many `bins`, for which the table's rows count by their `weights`.
        """
        self._names = tables.column_names(table := as_frame(table))
        cells, categories = [], {}
        for i, column in enumerate(columns_of(table)):
            if column.holds_numbers():
                cells.append(column.numbers()[rows])
                column.require_measurements(cells[i])
            else:
                column.require_categories(texts := column.texts()[rows])
                categories[i] = Categories(texts)
                cells.append(categories[i].matched(texts, column.name))
        varies = np.array([len(np.unique(each)) > 1 for each in cells])
        self._used, self._categories = np.flatnonzero(varies | ~varies.any()), categories
        are_numbers = np.array([i not in categories for i in self._used])
        self.measurements = int(are_numbers.sum())

        imputer = SimpleImputer(strategy="median", add_indicator=True, keep_empty_features=True)
        one_hot = OneHotEncoder(handle_unknown="ignore", max_categories=_CATEGORIES, sparse_output=False)
        steps = ColumnTransformer([("numbers", imputer, are_numbers), ("categories", one_hot, ~are_numbers)])
        self.transformer = steps.set_output(transform="default")
        inputs = self.transformer.fit_transform(np.column_stack([cells[i] for i in self._used]))
        self._bins: list[Bins] = []
        if self.measurements:
            measured = np.asarray(inputs[:, : self.measurements], float)
            self._statistics = statistics(measured)
            self._scaling = cast(Scaling, standardize((measured, np.zeros(len(rows)))).schema.x_scaling)
            if bins:
                count = max(1, min(bins, _RAMPS // self.measurements))
                weights = None if weights is None else weights[rows]
                standardized = np.asarray(self._scaling.apply(measured))
                self._bins = [Bins(values, weights, count) for values in standardized.T]
        self.ramps = sum(each.ramps for each in self._bins)
        return self

    def transform(self, table: TableLike) -> np.ndarray:
        """Return the network's inputs for a table, as `(rows, inputs)`."""
        columns = self._in_training_order(table := as_frame(table))
        cells = [self._read(i, columns[i]) for i in self._used.tolist()]
        inputs = np.asarray(self.transformer.transform(np.column_stack(cells)), float)
        if self.measurements:
            measured = inputs[:, : self.measurements]
            self._require_raw(measured)
            measured[:] = self._scaling.apply(_clipped_smoothly(measured, self._statistics))
        binned = [each.transform(values) for each, values in zip(self._bins, inputs.T)]
        return np.hstack([*(a[:, :1] for a in binned), inputs[:, len(binned) :], *(a[:, 1:] for a in binned)])

    def _read(self, i: int, column: Column) -> np.ndarray:
        if i in self._categories:
            return self._categories[i].matched(column.texts(), column.name)
        return column.numbers()

    def _in_training_order(self, table: TableLike) -> list[Column]:
        """Match columns by name. scikit-learn checks only names that are text, and years may be names too."""
        columns, given, wanted = columns_of(table), tables.column_names(table), self._names
        if not given or not wanted:
            return columns
        positions = tuple(range(len(wanted)))  # The names that pandas gives to an array's columns.
        if set(given) != set(wanted) and positions in (given, wanted):
            return columns
        tables.require_columns(given, wanted, "X")
        return [columns[given.index(name)] for name in wanted]

    def _require_raw(self, measured: np.ndarray) -> None:
        """Refuse standardized measurements, which clipping would otherwise turn into plausible answers."""
        if wrong_scale.looks_standardized(measured, self._statistics):
            names = tuple(
                self._names[i] if self._names else int(i) for i in self._used if i not in self._categories
            )
            raise ValueError(
                f"X looks standardized, but fit was given raw numbers: "
                f"{wrong_scale.example(measured, self._statistics, names)}. Pass X as it was passed to fit."
            )


def _clipped_smoothly(x: np.ndarray, train: Statistics) -> np.ndarray:
    """Leave the training range as it is, and bend what is outside it to at most one more of its widths.

    A ReLU network extrapolates along straight lines, so a value such as -9999 would decide its answer alone.
    """
    inside, width = np.clip(x, train.low, train.high), train.high - train.low
    return inside + width * np.tanh((x - inside) / np.where(width > 0, width, 1))


class Categories:
    """A column's categories in training, to which later spellings of them are matched."""

    def __init__(self, texts: np.ndarray) -> None:
        distinct = dict.fromkeys(texts)
        self._known = set(map(normalized, distinct))
        self._read_as_missing = sorted(_READ_AS_MISSING & distinct.keys())
        self._by_number: dict[float | None, list[str]] = defaultdict(list)
        for category in sorted(self._known):
            self._by_number[_number(category)].append(category)

    def matched(self, texts: np.ndarray, name: str) -> np.ndarray:
        """Return each text's category. One that matches none stays unknown, and so sets no input."""
        found = {text: self._match(text, name) for text in dict.fromkeys(texts)}
        return np.array([found[text] for text in texts], object)

    def _match(self, text: str, name: str) -> str:
        if (category := normalized(text)) in self._known:
            return category
        if not category and self._read_as_missing:
            raise ValueError(
                f"{name} has missing values. In training it had none, but had the category "
                f"{self._read_as_missing[0]!r}, which pandas reads from a file as missing: read the file "
                "with keep_default_na=False, or fill them in."
            )
        # A file in which all of a column's codes are digits is read as numbers, so that "01" arrives as 1.
        number = _number(category)
        candidates = [] if number is None else self._by_number.get(number, [])
        if len(candidates) > 1:
            raise ValueError(
                f"{name} has {text}, which could be the category {candidates[0]!r} or {candidates[1]!r}: "
                "read the column as text, spelled as in training."
            )
        return candidates[0] if candidates else category


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None
