"""The `Classifier` and the `Regressor`, which wrap the search in scikit-learn's conventions."""

from collections.abc import Iterable, Mapping
from copy import replace
from numbers import Integral
from typing import Any, Self, cast

import jax
import numpy as np
from jax.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier
from sklearn.model_selection import BaseCrossValidator, check_cv
from sklearn.utils import Tags, check_array, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from ncjax.arguments import whole_number
from ncjax.data import tables
from ncjax.data.dataset import Dataset, Scaling, dataset
from ncjax.data.folds import Folds, as_folds
from ncjax.data.scaling import standardize
from ncjax.data.tables import Label, TableLike
from ncjax.estimators.columns import as_frame, first_time, unmasked
from ncjax.estimators.encoding import Encoder
from ncjax.estimators.search import Candidates, Hidden, best_ensemble, recipe_for, search
from ncjax.network.network import Network
from ncjax.trees import Array


class _Estimator(BaseEstimator):
    """The parameters and the steps of fitting that both estimators share."""

    def __init__(
        self,
        *,
        hidden: Hidden | None = None,
        learning_rate: Candidates | None = None,
        weight_decay: Candidates | None = None,
        batch_size: int | None = None,
        epochs: int | None = None,
        patience: int | None = None,
        bins: int | None = None,
        seeds: int = 1,
        cv: int | BaseCrossValidator | Iterable[tuple[ArrayLike, ArrayLike]] | None = 5,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.hidden, self.learning_rate, self.weight_decay = hidden, learning_rate, weight_decay
        self.batch_size, self.epochs, self.patience, self.bins = batch_size, epochs, patience, bins
        self.seeds, self.cv, self.random_state = seeds, cv, random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def _checked(
        self, X: TableLike, y: TableLike, sample_weight: TableLike
    ) -> tuple[TableLike, Array | None]:
        """Forget any earlier fit, check the arguments of `fit`, and return the table and the weights."""
        self.__dict__.pop("model_", None)  # A fit that fails must not leave half of an earlier one.
        tables.require_in_memory(y, "y")
        X = validate_data(self, as_frame(X), y, skip_check_array=True)[0]
        weights = None if sample_weight is None else tables.weights(sample_weight, "sample_weight")
        check_consistent_length(X, np.asarray(y), weights)
        return X, weights

    def _fit(
        self, X: TableLike, y: np.ndarray, weights: Array | None, groups: TableLike, outputs: int, **kind: Any
    ) -> Self:
        """Encode the table, search, and keep the best ensemble. `kind` has the network's output and loss."""
        rows = np.arange(len(y)) if weights is None else np.flatnonzero(weights)
        if isinstance(folds := self.cv, Integral | None):
            if len(rows) < (folds := whole_number("cv", 5 if folds is None else folds, 2)):
                raise ValueError(f"cv={folds} needs so many rows that count, but n_samples={len(rows)}.")
        else:
            folds, groups = check_cv(self.cv, y, classifier=is_classifier(self)).split(X, y, groups), None
        recipe = recipe_for(len(rows), self.get_params(deep=False))
        self.encoder_ = Encoder().fit(X, rows, weights, whole_number("bins", recipe.bins, 0))
        targets = dict(labels=y, classes=self.classes_) if is_classifier(self) else dict(d=y)
        weights = None if weights is None else weights / weights[rows].mean()
        raw = dataset(self.encoder_.transform(X), **targets, weights=weights, groups=groups)
        data = _standardized(raw, self.encoder_.measurements)
        net, key = Network((data.x.shape[1], outputs), "relu", **kind), self._key()
        self.sweep_ = search(key, net, data, cast(Folds, as_folds(folds)), recipe, self.encoder_.ramps)
        self.model_ = best_ensemble(self.sweep_)
        return self

    def _key(self) -> jax.Array:
        return jax.random.key(check_random_state(self.random_state).randint(2**31 - 1))

    def _inputs(self, X: TableLike) -> np.ndarray:
        check_is_fitted(self)
        return self.encoder_.transform(validate_data(self, as_frame(X), reset=False, skip_check_array=True))


def _standardized(raw: Dataset, measurements: int) -> Dataset:
    """Standardize the measurements, but only centre the other inputs: scaling makes a rare one huge."""
    data = standardize(raw, targets=raw.d is not None)
    mean, spread, rest = cast(Scaling, data.schema.x_scaling)
    scaling = Scaling(mean, np.where(np.arange(len(spread)) < measurements, spread, 1), rest)
    return replace(data, x=scaling.apply(raw.x), schema=replace(data.schema, x_scaling=scaling))


def _labels(y: TableLike) -> np.ndarray:
    """Return `y` as checked class labels."""
    cells = column_or_1d(unmasked(tables.unchunked(y)), warn=True)
    labels, distinct = tables.named(cells, "y", "")
    tables.require_one_spelling(labels, "y", "If that is meant, number the classes.")
    if cells.dtype == object and not any(isinstance(label, str) for label in distinct):
        cells = np.array(labels)  # Such as booleans in a column that once had missing values.
    # scikit-learn's checks ask that the message name a "continuous" target.
    remedy = "For a continuous target use Regressor. If they are classes, number them from 0."
    tables.require_no_measurements(distinct, len(labels), "y", remedy)
    check_classification_targets(cells)
    return cells


def _targets(y: TableLike) -> np.ndarray:
    """Return `y` as floats. Refuse times, which NumPy counts in a unit of its choice, with -9e18 for NaT."""
    cells = np.asarray(y := unmasked(y))
    if cells.dtype.kind in "mM" or first_time(cells) is not None:
        raise ValueError(
            "y has dates or durations: turn them into numbers, as y / np.timedelta64(1, 'D') does for days, "
            "and drop the rows in which they are missing."
        )
    return check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")


class Classifier(ClassifierMixin, _Estimator):
    """Small ReLU networks, chosen by cross-validation. The answer is the mean of the best settings' folds.

    `X` is an array, or a pandas, polars or Arrow frame of numbers, booleans, text and categories, with any
    missing values. A setting that is `None` is chosen by the number of rows.

    Args:
        hidden: The units in the hidden layer, or a tuple for several layers; or a list of these to try.
        learning_rate: AdamW's rate, or a list of them to try. Up to 2,000 rows, the first layer learns at an
            eighth of it.
        weight_decay: AdamW's decay, or a list of them to try.
        batch_size: The patterns in an update.
        epochs: The most that a network trains for.
        patience: It stops after so many epochs without a lower error on the rows that its fold holds out.
        bins: The most quantile bins for each column of numbers. Each is an input, and 0 means none.
        seeds: The networks for each setting and fold.
        cv: The number of folds, which are shuffled, stratified and keep `groups` together; or a scikit-learn
            splitter, or its pairs of row numbers.
        class_weight: A dict from labels to weights, or "balanced". It multiplies any `sample_weight`.
        random_state: Decides the folds, the starting weights and the order of presentation.

    Attributes:
        classes_: The labels, in the order of `predict_proba`'s columns.
        sweep_: The `Sweep` of every setting, seed and fold.
        model_: The ensemble of the best quarter of its settings, which takes `encoder_.transform(X)`.

    >>> from ncjax.estimators import Classifier
    >>> x, y = [[150, "a"], [160, None], [190, "a"], [200, "b"]] * 5, ["S", "S", "L", "L"] * 5
    >>> Classifier(random_state=0).fit(x, y).predict([[155, "a"], [195, "c"]]).tolist()
    ['S', 'L']
    """

    def __init__(
        self,
        *,
        hidden: Hidden | None = None,
        learning_rate: Candidates | None = None,
        weight_decay: Candidates | None = None,
        batch_size: int | None = None,
        epochs: int | None = None,
        patience: int | None = None,
        bins: int | None = None,
        seeds: int = 1,
        cv: int | BaseCrossValidator | Iterable[tuple[ArrayLike, ArrayLike]] | None = 5,
        class_weight: Mapping[Label, float] | str | None = None,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.hidden, self.learning_rate, self.weight_decay = hidden, learning_rate, weight_decay
        self.batch_size, self.epochs, self.patience, self.bins = batch_size, epochs, patience, bins
        self.seeds, self.cv, self.class_weight, self.random_state = seeds, cv, class_weight, random_state

    def fit(
        self, X: TableLike, y: TableLike, sample_weight: TableLike = None, groups: TableLike = None
    ) -> Self:
        """Search for the best settings, and return the fitted estimator.

        Rows of weight 0 affect nothing, and those that share one of the `groups` share a fold.
        """
        X, weights = self._checked(X, y, sample_weight)
        y = _labels(y)
        self.classes_ = np.unique(y)
        if self.class_weight is not None:
            weights = self._with_class_weights(y, np.ones(len(y)) if weights is None else weights)
        if len(present := np.unique(y if weights is None else y[weights > 0])) < 2:
            raise ValueError(f"y has {len(present)} class(es) in the rows that count: it needs two or more.")
        if len(self.classes_) == 2:
            return self._fit(X, y, weights, groups, 1, output="logistic", loss="cross_entropy")
        return self._fit(X, y, weights, groups, len(self.classes_), output="softmax", loss="cross_entropy")

    def _with_class_weights(self, y: np.ndarray, weights: Array) -> Array:
        rows, product = weights > 0, np.zeros(len(y))
        classes, codes = np.unique(y[rows], return_inverse=True)
        each = compute_class_weight(
            self.class_weight, classes=classes, y=y[rows], sample_weight=weights[rows]
        )
        product[rows] = weights[rows] * each[codes]
        return tables.weights(product, "class_weight × sample_weight")

    def predict_proba(self, X: TableLike) -> np.ndarray:
        """Return each row's probabilities, with a column for each of `classes_`."""
        x = self._inputs(X)
        return self.model_.predict_proba(x)

    def predict(self, X: TableLike) -> np.ndarray:
        """Return the most probable label for each row."""
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]


class Regressor(RegressorMixin, _Estimator):
    """As `Classifier`, without `class_weight`, for one or several numeric targets of any size.

    >>> from ncjax.estimators import Regressor
    >>> x = np.linspace(0, 1, 50)[:, None]
    >>> Regressor(random_state=0).fit(x, 3e5 + 2e4 * x[:, 0]).predict([[0.5]]).round(-3).tolist()
    [310000.0]
    """

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(
        self, X: TableLike, y: TableLike, sample_weight: TableLike = None, groups: TableLike = None
    ) -> Self:
        """Search for the best settings, and return the fitted estimator.

        Rows of weight 0 affect nothing, and those that share one of the `groups` share a fold.
        """
        X, weights = self._checked(X, y, sample_weight)
        y = _targets(y)
        return self._fit(X, y, weights, groups, y[0].size, output="linear")

    def predict(self, X: TableLike, return_std: bool = False) -> Any:
        """Return the ensemble's mean; with `return_std`, its members' standard deviation too."""
        x = self._inputs(X)
        return self.model_.predict(x, return_std)
