"""What a user keeps: trained networks, with the way from raw inputs to answers."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ncjax.data import tables
from ncjax.data.dataset import Data, Dataset, Schema, as_dataset, is_scaled, label_array
from ncjax.network import coding
from ncjax.network.functions import forward
from ncjax.network.network import Network, Params, as_params
from ncjax.storage import Absent, stored


@stored
@dataclass(frozen=True, init=False, eq=False)
class Model:
    """A trained network that takes raw inputs and gives labels, or targets in their own units.

    It keeps the training set's columns, classes and scaling, and none of its patterns. A list of parameter
    tuples, with one network or a matching list, makes an ensemble that averages its outputs.

    >>> train = nc.standardize(nc.dataset([[150], [160], [190], [200]], labels=["S", "S", "L", "L"]))
    >>> net = nc.Network((1, 1))
    >>> run = nc.train(jax.random.key(0), net, nc.momentum(0.5), train, epochs=50)
    >>> nc.Model(net, run.params, train).predict([[155], [195]]).tolist()
    ['S', 'L']
    """

    net: Network | list[Network]
    params: Params | list[Params]
    train: Schema

    def __init__(self, net: Network | list[Network], params: Any, train: Data | Schema) -> None:
        is_ensemble = isinstance(params, list) and not (params and _is_layer(params[0]))
        many = params if is_ensemble else [params]
        nets = list(net) if isinstance(net, list | tuple) else [net] * len(many)
        if not many or len(nets) != len(many):
            raise ValueError(f"An ensemble needs one network for each of its {len(many)} sets of params.")
        many = [jax.tree.map(np.array, as_params(n, p)) for n, p in zip(nets, many)]
        if not all(np.isfinite(a).all() for a in jax.tree.leaves(many)):
            raise ValueError(
                "params holds values that are not finite: use those of a run that did not diverge."
            )
        if len({(n.sizes[0], n.sizes[-1], n.units[-1].off_and_on) for n in nets}) > 1:
            raise ValueError("The networks of an ensemble need the same inputs, outputs and output range.")
        if not isinstance(train, Schema):
            train = as_dataset(train, "train")
            coding.patterns(nets[0], train[:1], np.float64, "train")
            train = train.schema
        vars(self).update(net=nets if is_ensemble else nets[0], params=many if is_ensemble else many[0])
        vars(self).update(train=_usable(train))

    @property
    def classes(self) -> tuple[Any, ...] | None:
        """The class labels, in the order of the outputs."""
        return self.train.classes

    def outputs(self, x: Any) -> np.ndarray:
        """The output units' activities for raw inputs, averaged over an ensemble."""
        x = self.raw_inputs(x)
        x = self.train.x_scaling.apply(x) if self.train.x_scaling else x
        return np.mean([np.asarray(forward(net, params, x)) for net, params in self._members], axis=0)

    def predict(self, x: Any) -> np.ndarray:
        """A label or the targets for each row of raw inputs, or of a `Dataset`.

        Columns are matched by name in a frame, and in rows that are Series, dicts or named tuples.
        """
        y = self.outputs(x)
        if self.classes is not None:
            return label_array(self.classes)[coding.class_of(self._members[0][0], y)]
        y = self.train.d_scaling.undo(y) if self.train.d_scaling else y
        return y[:, 0] if self.train.flat_targets else y

    def score(self, data: Dataset) -> float:
        """The accuracy on a raw or a scaled set with labels; with numeric targets, R², averaged over them."""
        if not isinstance(data, Dataset) or not len(data):
            raise TypeError("data must be a Dataset with patterns: nc.dataset(x, d), or with labels=.")
        if data.classes and not self.classes:
            raise ValueError("data has labels, but the model has numeric targets: use nc.dataset(x, d).")
        if self.classes and not data.classes:
            raise ValueError("data has numeric targets, but the model has classes: use labels=.")
        return self._explained(data) if data.labels is None else self._accuracy(data, data.labels)

    def _accuracy(self, data: Dataset, labels: np.ndarray) -> float:
        codes, _ = tables.label_codes(labels, self.classes)
        return float(np.mean(coding.class_of(self._members[0][0], self.outputs(data)) == codes))

    def _explained(self, data: Dataset) -> float:
        """R² = 1 − Σ (d − y)² / Σ (d − mean d)²"""
        d = data.schema.d_scaling.undo(data.d) if data.schema.d_scaling else data.d
        y = self.predict(data).reshape(len(d), -1)
        if y.shape != d.shape:
            raise ValueError(f"data has {d.shape[1]} target column(s), but the model has {y.shape[1]}.")
        if not np.ptp(d, 0).all():
            raise ValueError("R² needs targets that vary, and a column of data's is constant: use more rows.")
        return float(np.mean(1 - ((d - y) ** 2).mean(0) / d.var(0)))

    @property
    def _members(self) -> list[tuple[Any, Any]]:
        return list(zip(self.net, self.params)) if isinstance(self.net, list) else [(self.net, self.params)]

    def raw_inputs(self, x: Any) -> np.ndarray:
        """`x` as a checked matrix in the training set's column order, with a `Dataset`'s scaling undone."""
        wanted = self.train.columns
        if self.train.x_scaling and is_scaled(x):
            raise ValueError(
                "x comes from a standardized Dataset's .x, and the model would scale it twice. Pass raw "
                "inputs, or the Dataset itself: model.predict(test), or model.predict(test[:5])."
            )
        if isinstance(x, Dataset):
            given, x = x.columns, x.schema.x_scaling.undo(x.x) if x.schema.x_scaling else x.x
            if wanted and given:
                tables.require_columns(given, wanted, "x")
                x = x[:, [given.index(column) for column in wanted]]
        elif wanted and _is_one_row(x, wanted):
            x = [x]
        return coding.inputs(self._members[0][0], tables.inputs(x, "x", wanted), np.float64, "x")

    def __repr__(self) -> str:
        shapes = ", ".join(dict.fromkeys("-".join(map(str, net.sizes)) for net, _ in self._members))
        what = f"ensemble of {len(self.net)}: {shapes}" if isinstance(self.net, list) else shapes
        answers = f"classes {list(self.classes)}" if self.classes else "numeric targets"
        return f"Model({what}, {answers}{', standardizes its inputs' if self.train.x_scaling else ''})"


def _usable(schema: Schema) -> Schema:
    """In float64, which a run from `jit` has lost. A label that a file could not hold raises here."""
    for name in (*(schema.classes or ()), *(schema.columns or ())):
        if isinstance(name, Absent):
            name()
    return jax.tree.map(lambda a: np.asarray(a, np.float64), schema)


def _is_one_row(x: Any, columns: tables.Names) -> bool:
    """A Series is a column, not a row, if the only input is named by a number that its index may hold."""
    return tables.is_named_row(x) and (len(columns) > 1 or isinstance(columns[0], str) or len(x) == 1)


def _is_layer(entry: Any) -> bool:
    return isinstance(entry, tuple | list) and len(entry) == 2 and hasattr(entry[0], "shape")
