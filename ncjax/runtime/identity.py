"""What tells one computation from another: nested tuples to compare, or their digest to keep in a file."""

import dataclasses
import hashlib
import re
from collections.abc import Hashable
from functools import singledispatch

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from ncjax.trees import is_key


@dataclasses.dataclass(frozen=True)
class _Opaque:
    """A class, a callback or the like. It equals only itself, but another process knows it by its name."""

    key: Hashable
    value: object = dataclasses.field(compare=False)

    def __repr__(self) -> str:
        return re.sub(r"0x[0-9a-fA-F]+", "", repr(self.value))


@singledispatch
def identity(value: object) -> Hashable:
    """Equal for values that compute the same. It holds no array, and does not change when `value` does."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return identity([type(value), *(getattr(value, field.name) for field in dataclasses.fields(value))])
    if isinstance(value, jax.Array):
        return identity((value.dtype, jax.random.key_data(value)) if is_key(value) else np.asarray(value))
    try:
        hash(value)
    except TypeError:
        return _Opaque(id(value), value)
    return _Opaque((type(value), value), value)


@identity.register
def _plain(value: str | int | float | None) -> Hashable:
    return repr(value)  # 1, 1.0 and True are equal, and NaN is not.


@identity.register
def _sequence(value: tuple | list) -> Hashable:
    return tuple(map(identity, value))


@identity.register
def _mapping(value: dict) -> Hashable:
    return identity(list(value.items()))


@identity.register
def _array(value: np.ndarray | np.generic) -> Hashable:
    return str(value.dtype), value.shape, hashlib.sha256(np.ravel(value).view(np.uint8).data).hexdigest()


@identity.register
def _structure(value: PyTreeDef) -> Hashable:
    return identity(value.node_data()), *map(_structure, value.children())


def digest(value: object) -> str:
    return hashlib.sha256(repr(identity(value)).encode()).hexdigest()
