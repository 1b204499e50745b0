"""This module detects, from their values, inputs that are on another scale than a model takes.

A refusal needs more than values that are far from the training set's, since those may just be unusual. It
needs another scale that explains them. Evidence is counted as the logarithm of a likelihood ratio.
"""

import numpy as np

from ncjax.data.dataset import Scaling, Schema, Statistics
from ncjax.trees import Array

_MOST_FOR_A_VALUE = 7.0
"""The most evidence that one value gives. A row needs more, so that one outlier never decides."""
_ENOUGH_FOR_COLUMNS = 3.5
"""The evidence in the average row that decides, where whole columns have the look of standardized ones."""
_FEWEST_ROWS = 4
"""Fewer rows than these do not show how a column is distributed."""
_FAR_FOR_A_ROW, _FAR_FOR_A_COLUMN = 30, 10
"""The standard deviations beyond which a value, or the median of a column, is more than just unusual."""


def mismatch(schema: Schema, x: np.ndarray, undone: Scaling | None) -> str | None:
    """Return the cause and the remedy if `x` is on the wrong scale for the training set, or else `None`.

    `x` has shape `(patterns, inputs)`. If it comes from a standardized `Dataset`, `undone` is the scaling
    that was taken off it.
    """
    if (train := _before_scaling(schema)) is None or x.shape[1:] != train.mean.shape:
        return None
    was_given_standardized = "The model was trained on numbers that had been standardized already"
    train_on_the_set = "train on the standardized Dataset itself, and the model will scale for you."
    if undone and _was_trained_with(undone, train):
        return (
            f"{was_given_standardized}, such as a Dataset's .x, so it does not know the scaling of this "
            f"Dataset. Pass this one's .x too; or {train_on_the_set}"
        )
    if looks_standardized(x, train):
        return (
            f"x looks standardized, but the model takes raw inputs: {example(x, train, schema.columns)}. "
            "Pass raw inputs, or a standardized Dataset itself and not its .x, as in model.predict(test)."
        )
    if not schema.x_scaling and _is_standardized(train) and _looks_raw(x, train):
        return (
            f"{was_given_standardized}, but x looks raw: {example(x, train, schema.columns)}. Scale x as "
            f"those numbers were; or {train_on_the_set}"
        )
    return None


def validation_mismatch(schema: Schema, x: np.ndarray) -> str | None:
    """Return the cause and the remedy if validation inputs are on another scale than the training set's.

    `x` has shape `(patterns, inputs)`. Training takes it as it is, so it must have had any scaling already.
    """
    if (train := schema.x_statistics) is None or x.shape[1:] != train.mean.shape:
        return None
    if looks_standardized(x, train):
        cause = "validation looks standardized, but the training inputs are raw"
    elif _is_standardized(train) and _looks_raw(x, train):
        cause = "validation looks raw, but the training inputs are standardized"
    else:
        return None
    return (
        f"{cause}: {example(x, train, schema.columns)}. Scale the raw sets in one "
        "call, and pass both results: train, validation = nc.standardize(train, validation)."
    )


def looks_standardized(x: np.ndarray, train: Statistics) -> bool:
    """Return whether rows that should be raw are decisively more like standardized training rows."""
    # Only a value outside the training range speaks against being raw, so no row inside it is ever refused.
    # Standardizing hardly ever gives a whole number, while a person who types in a row often does.
    is_suspect = _is_outside(x, train) & (x != np.round(x))
    if not is_suspect.any():
        return False
    spread = np.where(train.spread > 0, train.spread, 1)
    evidence = np.log(spread) + _surprise((x - train.mean) / spread) - _surprise(x)
    # A 0-or-1 column's small spread would count for the raw reading, even of a value such as -0.1.
    evidence = np.where(is_suspect & (abs(x) < 1), np.maximum(evidence, 0), evidence)
    # Standardized rows seldom pass the largest value that standardizing gave in training, and never by far.
    largest = np.maximum(train.high - train.mean, train.mean - train.low) / spread
    evidence = np.where(abs(x) > 1.2 * largest, np.minimum(evidence, -1), evidence)
    is_possible = (abs(x) < 2 * largest + 3).all(1, keepdims=True)
    return _rows_decide(evidence, is_suspect & is_possible) or _columns_decide(x, evidence, is_suspect)


def _rows_decide(evidence: np.ndarray, is_suspect: np.ndarray) -> bool:
    """Return whether a quarter of the rows each have enough evidence. A wider row needs more."""
    totals = np.minimum(evidence, np.where(is_suspect, _MOST_FOR_A_VALUE, 0)).sum(1)
    return bool(np.mean(totals > _MOST_FOR_A_VALUE + (evidence.shape[1] - 1) / 2) >= 1 / 4)


def _columns_decide(x: np.ndarray, evidence: np.ndarray, is_suspect: np.ndarray) -> bool:
    """Return whether the columns that have both signs and a size near 1 give enough evidence."""
    size = np.sqrt(np.mean(np.clip(x, -10, 10) ** 2, axis=0))
    counts = (x.min(0) < 0) & (x.max(0) > 0) & (size > 0.5) & (size < 2) & (is_suspect.mean(0) > 1 / 3)
    total = np.minimum(evidence.mean(0), np.where(counts, np.inf, 0)).sum()
    return len(x) >= _FEWEST_ROWS and bool(total > _ENOUGH_FOR_COLUMNS)


def example(x: np.ndarray, train: Statistics, columns: tuple[object, ...] | None) -> str:
    """Describe the value that is furthest from its column's training range, for an error message."""
    distance = _is_outside(x, train) * abs(x - train.mean) / np.where(train.spread > 0, train.spread, np.inf)
    row, column = np.unravel_index(distance.argmax(), x.shape)
    return (
        f"row {row} has {x[row, column]:.3g} in column {repr(columns[column]) if columns else column}, "
        f"where training had about {train.low[column]:.4g} to {train.high[column]:.4g}"
    )


def _looks_raw(x: np.ndarray, train: Statistics) -> bool:
    """Return whether several columns are far from a standardized training set, or half are outside it."""
    typical = np.median(x, axis=0)
    distances = abs(typical[_is_outside(typical, train)])
    if len(x) < _FEWEST_ROWS:
        return bool(np.sum(distances > _FAR_FOR_A_ROW) >= 2)
    return bool(np.sum(distances > _FAR_FOR_A_COLUMN) >= 2) or len(distances) >= max(2, len(typical) / 2)


def _surprise(z: np.ndarray) -> np.ndarray:
    """Return minus the log density, up to a constant, of Student's t with 3 degrees of freedom.

    Its heavy tails allow for the outliers of real tables.
    """
    return 4 * np.log(np.hypot(1, z / np.sqrt(3)))


def _is_outside(x: np.ndarray, train: Statistics) -> np.ndarray:
    rounding = 1e-6 * (train.high - train.low)
    return (x < train.low - rounding) | (x > train.high + rounding)


def _is_standardized(train: Statistics) -> bool:
    """Return whether the means are nearer 0 than chance would leave them. Inputs of ±1 do not count."""
    varies = train.high > train.low
    is_designed = (train.high[varies] == 1).all()
    return not is_designed and _is_standard(train.mean[varies], train.spread[varies], 1e-4, 0.1)


def _was_trained_with(scaling: Scaling, train: Statistics) -> bool:
    """Return whether the training set is like this scaling's results, and unlike its raw values."""
    varies = train.high > train.low
    mean, spread = scaling.mean[varies], scaling.spread[varies]
    if _is_standardized(train):
        return not (np.allclose(mean, 0, atol=0.01) and np.allclose(spread, 1, atol=0.01))
    # A part of a standardized set is only roughly standard, so it takes a greater difference to tell.
    is_shifted = np.abs(mean - train.mean[varies]) > 3
    is_rescaled = abs(np.log(spread / train.spread[varies])) > np.log(4)
    is_far = is_shifted | is_rescaled
    return _is_standard(train.mean[varies], train.spread[varies], 0.3, 0.3) and is_far.mean() >= 1 / 3


def _is_standard(mean: Array, spread: Array, mean_within: float, spread_within: float) -> bool:
    """Return whether most columns have a mean near 0 and a standard deviation near 1."""
    is_near = (np.abs(mean) < mean_within) & (np.abs(spread - 1) < spread_within)
    return bool(2 * is_near.sum() > len(is_near))


def _before_scaling(schema: Schema) -> Statistics | None:
    """Return the training set's statistics in the units in which the model takes its inputs."""
    if not (scaling := schema.x_scaling):
        return schema.x_statistics
    # Files before format version 3 have no range, so three standard deviations stand in for it.
    low, high = (schema.x_statistics.low, schema.x_statistics.high) if schema.x_statistics else (-3, 3)
    mean = scaling.mean + scaling.rest
    return Statistics(mean, scaling.spread, mean + low * scaling.spread, mean + high * scaling.spread)
