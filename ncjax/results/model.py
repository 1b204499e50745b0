"""What a user keeps: trained networks, with the way from raw inputs to answers."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from ncjax.data import tables, wrong_scale
from ncjax.data.dataset import (
    Data,
    Dataset,
    Scaling,
    Schema,
    as_dataset,
    counted,
    dataset,
    is_scaled,
    label_array,
)
from ncjax.data.scaling import with_statistics
from ncjax.data.sources import as_table
from ncjax.learner import Form, Learner, length_of
from ncjax.network import coding
from ncjax.network.learner import underlying
from ncjax.network.network import Network, as_params
from ncjax.results.stacks import EnsembleMember, Stack, stacks
from ncjax.storage import Absent, stored
from ncjax.trees import is_finite, take

_BARE = Schema()
_ANSWERS = 2**18
"""Members × rows at a time."""


@stored
@dataclass(frozen=True, init=False, eq=False)
class Model:
    """A trained network or learner that takes raw inputs and gives labels, or targets in their own units.

    It keeps the training set's columns, classes, scaling and statistics, and none of its patterns. A list of
    parameter tuples, with one network or a matching list, makes an ensemble that averages its answers.

    >>> train = nc.standardize(nc.dataset([[150], [160], [190], [200]], labels=["S", "S", "L", "L"]))
    >>> net = nc.Network((1, 1))
    >>> run = nc.train(jax.random.key(0), net, nc.momentum(0.5), train, epochs=50)
    >>> nc.Model(net, run.params, train).predict([[155], [195]]).tolist()
    ['S', 'L']
    """

    net: Any
    params: Any
    train: Any

    def __init__(self, net: Any, params: Any, train: Any) -> None:
        """A learner's parameters may be a list, so an ensemble of those needs a list of learners too."""
        net = list(map(underlying, net)) if isinstance(net, list | tuple) else underlying(net)
        are_many = isinstance(net, list) or (isinstance(net, Network) and not _is_layer(params))
        many = params if (is_ensemble := isinstance(params, list) and are_many) else [params]
        nets = net if isinstance(net, list) else [net] * len(many)
        if not many or len(nets) != len(many):
            raise ValueError(f"An ensemble needs one network for each of its {len(many)} sets of params.")
        many = list(map(_copied, nets, many, strict=False))
        if (
            len({(n.sizes[0], n.sizes[-1], n.units[-1].off_and_on) for n in nets if isinstance(n, Network)})
            > 1
        ):
            raise ValueError("The networks of an ensemble need the same inputs, outputs and output range.")
        has_each = isinstance(train, list) and all(isinstance(s, Schema | None) for s in train)
        schemas = [_usable(nets[0], each) for each in (train if has_each else [train])]
        if len({s and (s.classes, s.columns, s.flat_targets) for s in schemas}) > 1:
            raise ValueError("An ensemble's members need the same classes and columns: choose some that do.")
        net, params = (nets, many) if is_ensemble else (nets[0], many[0])
        vars(self).update(net=net, params=params, train=schemas if has_each else schemas[0])

    @property
    def classes(self) -> tuple[Any, ...] | None:
        """The class labels, in the order of the outputs."""
        return self._schema.classes

    def outputs(self, x: Any) -> np.ndarray:
        """The output units' activities for raw inputs, averaged over an ensemble."""
        return self._over_members(Stack.outputs, x)[0]

    def predict(self, x: Any, return_std: bool = False) -> Any:
        """A label or the targets for each row of raw inputs, or of a `Dataset`.

        Columns are matched by name in a frame, and in rows that are Series, dicts or named tuples.

        With `return_std` it returns a pair, of which the second is the members' standard deviation: that of
        their targets, or of their probabilities for the predicted class. It leaves out the data's own noise.
        """
        if self.classes is None:
            y, spread = self._over_members(Stack.targets, x, return_std)
            y, spread = (a.reshape(len(a)) if self._schema.flat_targets else a for a in (y, spread))
        else:
            p, spread = self._over_members(self._probabilities, x, return_std)
            y, spread = label_array(self.classes)[p.argmax(1)], spread[np.arange(len(p)), p.argmax(1)]
        return (y, spread) if return_std else y

    def predict_proba(self, x: Any) -> np.ndarray:
        """A column for each of `classes`, and rows that add up to 1: the mean of the members' probabilities.

        A network's outputs are rescaled to 0–1, clipped and normalised. A learner's are logits.
        """
        if self.classes is None:
            raise ValueError(
                "predict_proba is for classes, but the model has numeric targets: use predict, or train on "
                "nc.dataset(x, labels=y)."
            )
        return self._over_members(self._probabilities, x)[0]

    def _probabilities(self, stack: Stack, x: np.ndarray) -> np.ndarray:
        y = stack.outputs(x)
        return coding.probabilities(stack.net, y.reshape(*y.shape[:2], -1), len(self.classes or ()))

    def _over_members(self, answer: Callable[..., np.ndarray], x: Any, with_std: bool = False) -> list[Any]:
        """The mean answer, and its deviation or else zeros. Rows go in pieces, which bounds the memory."""
        x, found = self.raw_inputs(x), []
        rows = max(1024, _ANSWERS // len(self._members) // 1024 * 1024)
        for first in range(0, length_of((x,)), rows):
            each = np.concatenate(
                [answer(stack, take(x, slice(first, first + rows))) for stack in self._stacks], 1
            )
            mean = each.mean(1, np.float64).astype(np.result_type(each, np.float32))
            found.append((mean, each.std(1) if with_std else np.zeros_like(mean)))
        return list(map(np.concatenate, zip(*found)))

    def score(self, data: Data, y: tables.TableLike = None) -> float:
        """The accuracy on a raw or a scaled set with labels; with numeric targets, R², averaged over them.

        As in scikit-learn, the set may also be given as its inputs and its labels or targets `y`.
        """
        if y is not None:
            data = dataset(data, labels=y) if self.classes else dataset(data, y)
        data = counted(as_dataset(data))
        if data.classes and not self.classes:
            raise ValueError("data has labels, but the model has numeric targets: use nc.dataset(x, d).")
        if self.classes and not data.classes:
            raise ValueError("data has numeric targets, but the model has classes: use labels=.")
        return self._explained(data) if data.labels is None else self._accuracy(data, data.labels)

    def _accuracy(self, data: Dataset, labels: np.ndarray) -> float:
        codes, _ = tables.label_codes(labels, self.classes)
        return float(np.average(self.predict_proba(data).argmax(1) == codes, weights=data.weights))

    def _explained(self, data: Dataset) -> float:
        """R² = 1 − Σ (d − y)² / Σ (d − mean d)²"""
        d = data.schema.d_scaling.undo(data.d) if data.schema.d_scaling else data.d
        y, mean = self.predict(data).reshape(len(d), -1), partial(np.average, axis=0, weights=data.weights)
        if y.shape != d.shape:
            raise ValueError(f"data has {d.shape[1]} target column(s), but the model has {y.shape[1]}.")
        if not np.ptp(d, 0).all():
            raise ValueError("R² needs targets that vary, and a column of data's is constant: use more rows.")
        return float(np.mean(1 - mean((d - y) ** 2) / mean((d - mean(d)) ** 2)))

    @cached_property
    def _members(self) -> list[EnsembleMember]:
        nets, params = (self.net, self.params) if isinstance(self.net, list) else ([self.net], [self.params])
        schemas = self.train if isinstance(self.train, list) else [self.train] * len(nets)
        return [EnsembleMember(net, w, schema or _BARE) for net, w, schema in zip(nets, params, schemas)]

    @cached_property
    def _stacks(self) -> list[Stack]:
        return stacks(self._members)

    @property
    def _schema(self) -> Schema:
        return self._members[0].schema

    def __getstate__(self) -> dict[str, Any]:
        """Without the compiled programs, which no pickle can hold."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def raw_inputs(self, x: Any) -> np.ndarray:
        """`x` as a checked matrix in the training set's column order, with a `Dataset`'s scaling undone."""
        tables.require_in_memory(x, "x")
        net, wanted = self._members[0][0], self._schema.columns
        if isinstance(net, Learner) and not any(self.train if isinstance(self.train, list) else [self.train]):
            return jax.device_get(as_table((x.x if isinstance(x, Dataset) else x,), "x").arrays[0])
        if self._schema.x_scaling and is_scaled(x):
            raise ValueError(
                "x comes from a standardized Dataset's .x, and the model would scale it twice. Pass raw "
                "inputs, or the Dataset itself: model.predict(test), or model.predict(test[:5])."
            )
        undone = x.schema.x_scaling if isinstance(x, Dataset) else None
        if isinstance(x, Dataset):
            given, x = x.columns, undone.undo(x.x) if undone else x.x
            if wanted and given:
                tables.require_columns(given, wanted, "x")
                order = [given.index(column) for column in wanted]
                x, undone = jax.tree.map(lambda a: np.asarray(a)[..., order], (x, undone))
        elif wanted and _is_one_row(x, wanted):
            x = [x]
        x = tables.inputs(x, "x", wanted)
        if isinstance(net, Network):
            coding.require_width(net, x, "x")
        self._require_right_scale(x, undone)
        return x

    def _require_right_scale(self, x: np.ndarray, undone: Scaling | None) -> None:
        """Refuse inputs that are on the wrong scale for every member, where each has its own training set."""
        for schema in self.train if isinstance(self.train, list) else [self.train]:
            if not (message := wrong_scale.mismatch(schema or _BARE, x, undone)):
                return
        raise ValueError(message)

    def __repr__(self) -> str:
        names = (
            "-".join(map(str, net.sizes)) if isinstance(net, Network) else "a learner"
            for net, *_ in self._members
        )
        shapes = ", ".join(dict.fromkeys(names))
        what = f"ensemble of {len(self.net)}: {shapes}" if isinstance(self.net, list) else shapes
        answers = f"classes {list(self.classes)}" if self.classes else "numeric targets"
        return f"Model({what}, {answers}{', standardizes its inputs' if self._schema.x_scaling else ''})"


def _usable(net: Network | Learner, train: Any) -> Schema | None:
    """In float64, which a run from `jit` has lost. A label that a file could not hold raises here."""
    if train is None or (isinstance(net, Learner) and not isinstance(train, Schema | Dataset)):
        return None
    if not isinstance(train, Schema):
        train = as_dataset(train, "train")
        if isinstance(net, Network):
            coding.require_fit(net, train, "train")
        train = with_statistics(train).schema
    for name in (*(train.classes or ()), *(train.columns or ())):
        if isinstance(name, Absent):
            name()
    return jax.tree.map(lambda a: np.asarray(a, np.float64), train)


def _is_one_row(x: Any, columns: tables.Names) -> bool:
    """A Series is a column, not a row, if the only input is named by a number that its index may hold."""
    return tables.is_named_row(x) and (len(columns) > 1 or isinstance(columns[0], str) or len(x) == 1)


def _copied(net: Network | Learner, params: Any) -> Any:
    params = params if isinstance(net, Learner) else jax.tree.map(np.array, as_params(net, params))
    if not is_finite(Form.split(params)[1]):
        raise ValueError("params holds values that are not finite: use those of a run that did not diverge.")
    return params


def _is_layer(params: Any) -> bool:
    """Whether the first entry is one."""
    first = params[0] if isinstance(params, list) and params else None
    return isinstance(first, tuple | list) and len(first) == 2 and hasattr(first[0], "shape")
