"""From the data that a user passes to the sources that training draws on."""

import warnings
from collections.abc import Mapping
from copy import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ncjax.batch_learner import BatchLearner
from ncjax.data.dataset import Dataset, Schema, as_dataset, counted, dataset
from ncjax.data.scaling import with_statistics
from ncjax.data.sources import Source, Stream, Table, as_table
from ncjax.data.wrong_scale import validation_mismatch
from ncjax.jobs.examples import COUNT, key_shape
from ncjax.learner import Learner, Patterns
from ncjax.network import coding
from ncjax.network.network import Network
from ncjax.tracing.cache_keys import cache_key
from ncjax.tracing.functions import TracedFunction
from ncjax.trees import Tree, is_array, is_traced

type Data = Dataset | Stream | Table
"""A set as the user knows it. Only a learner's may be a bare `Table`."""
type Sources = tuple[Source, Source | None]
"""The training set and any validation set, as the loop takes them."""
_FEWEST_ROWS_FOR_A_SCALE = 20
"""A training set of fewer rows says too little about its scale to judge another set by."""
_ROWS_TO_TELL_A_SCALE = 2000
"""The first so many rows of a validation set are enough to show which scale it is on."""


class CheckedData(NamedTuple):
    """A training set and any validation set, checked. A stream's `sample` has been traced."""

    train: Data
    validation: Data | None

    @classmethod
    def of(cls, net: Network | Learner, data: object, validation: object) -> CheckedData:
        """Check the sets as the user gave them. A network's tables become datasets."""

        def checked(given: object, name: str) -> Data:
            if isinstance(given, Stream):
                return _traced_stream(given)
            wants_dataset = isinstance(net, Network) or isinstance(given, Dataset)
            return _dataset(given, name) if wants_dataset else as_table(given, name)

        if data is None:
            if not isinstance(net, BatchLearner) or validation is not None:
                raise TypeError(
                    "data=None is for an nc.BatchLearner whose loss takes no data, without validation=."
                )
            return cls(Table(()), None)
        train = checked(data, "data")
        train = with_statistics(train) if isinstance(train, Dataset) else train
        return cls(train, None if validation is None else checked(validation, "validation"))

    @property
    def schema(self) -> Schema | None:
        """The training set's columns, classes and scaling, if it is a dataset."""
        return self.train.schema if isinstance(self.train, Dataset) else None

    @property
    def has_labels(self) -> bool:
        """Whether the training set has classes, and not targets."""
        return _has_labels(self.train)

    def sources(self) -> Sources:
        """Return the sets as arrays or streams. A dataset's patterns of weight 0 are left out."""
        train, validation = self
        if isinstance(train, Dataset) and isinstance(validation, Dataset):
            train.schema.require_same(validation.schema, "validation")
        if isinstance(train, Dataset) and len(train) >= _FEWEST_ROWS_FOR_A_SCALE:
            _check_scale(train.schema, validation)
        return (
            as_table(train, "data") if isinstance(train, Dataset) else train,
            as_table(validation, "validation") if isinstance(validation, Dataset) else validation,
        )

    def require_fit(self, net: Network | Learner) -> None:
        """Raise unless the model can take the sets. A network must have their widths and range."""
        if isinstance(net, BatchLearner) and any(getattr(data, "weights", None) is not None for data in self):
            raise ValueError(
                "A BatchLearner's loss is a plain mean, so it takes no weighted patterns: pass the weights "
                "as one more array of the data, and use them in the loss."
            )
        if not isinstance(net, Network):
            return
        if Stream in map(type, self) and any(map(_has_labels, self)):
            raise ValueError(
                "A stream gives a Network targets, so the other set needs them too, and not labels."
            )
        for data, name in zip(self, ("data", "validation")):
            if isinstance(data, Stream):
                if (count := len(pattern := pattern_of(data))) != 2:
                    raise ValueError(f"A Network needs patterns (x, d), but {name} samples {count} array(s).")
                if any(isinstance(entry, dict) for entry in pattern):
                    raise TypeError(f"A Network needs patterns (x, d) of arrays, but {name} samples a dict.")
                coding.require_fit(net, dataset(*(np.zeros((1, *a.shape)) for a in pattern)), name)
            elif isinstance(data, Dataset):
                coding.require_reachable(net, data, name)
                coding.require_fit(net, data, name)


def _check_scale(schema: Schema, validation: Data | None) -> None:
    """Refuse validation inputs that look raw beside a set that `standardize` scaled.

    Beside any other set, another scale only brings a warning, since a test of extrapolation, or the end of a
    series with a trend, looks the same.
    """
    if isinstance(validation, Table):
        x = validation.arrays[0]
    elif isinstance(validation, Dataset) and not validation.schema.x_scaling:
        x = counted(validation).x
    else:  # A stream has no values yet, and a scaled set's own scaling has been compared.
        return
    if not is_array(x) or is_traced((x, schema.x_statistics)):
        return
    if message := validation_mismatch(schema, np.asarray(x)[:_ROWS_TO_TELL_A_SCALE].astype(np.float64)):
        if schema.x_scaling:
            raise ValueError(message)
        warnings.warn(message, skip_file_prefixes=(str(Path(__file__).parents[1]),))


def _dataset(given: Any, name: str) -> Dataset:
    """Return a dataset. Inputs that are fit to train on as they are do not go to float64 and back."""
    x = given[0] if isinstance(given, tuple) and len(given) == 2 else None
    if type(x) is np.ndarray and x.dtype == np.float32 and x.ndim == 2 and x.size and np.isfinite(x).all():
        return replace(as_dataset((x[:, :1], given[1]), name), x=x)
    return as_dataset(given, name)


def _traced_stream(stream: Stream) -> Stream:
    """Return the stream with its `sample` traced. One that draws with NumPy gives two different traces."""
    trace = partial(TracedFunction.of, partial(_sampled, stream), key_shape(), COUNT)
    sample = trace()
    if not sample.reads(range(1)) and cache_key(sample) != cache_key(trace()):
        raise ValueError(
            "A stream's sample is traced once, so what it draws without its key would be the same in every "
            "pattern: draw with jax.random and the key, not with NumPy."
        )
    return replace(stream, sample=sample)


def _sampled(stream: Stream, key: jax.Array, step: jax.Array) -> Patterns:
    """Call the user's `sample`, and return its pattern as a tuple of arrays and dicts of arrays."""
    pattern = stream.sample(key, step=step) if stream.drifts else stream.sample(key)
    if not isinstance(pattern, tuple | Mapping):
        kind = type(pattern).__name__
        raise TypeError(
            f"A stream's sample must return a tuple, such as (x, d) or (x,), or a dict, not a {kind}."
        )

    def as_arrays(entry: Tree) -> Tree:
        return (
            {k: as_arrays(v) for k, v in entry.items()} if isinstance(entry, Mapping) else jnp.asarray(entry)
        )

    return tuple(map(as_arrays, pattern if isinstance(pattern, tuple) else (pattern,)))


def _has_labels(data: Data | None) -> bool:
    return isinstance(data, Dataset) and data.d is None


def pattern_of(source: Source) -> Patterns:
    """Return the shapes and types of one pattern."""
    if isinstance(source, Stream):
        return source.sample.results  # type: ignore[attr-defined]
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), source.arrays)
