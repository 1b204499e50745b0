"""This module encodes a tree of values as the manifest's JSON nodes plus arrays, and decodes it again."""

import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Mapping, MutableSequence, Sequence
from contextlib import suppress
from datetime import date, datetime
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from ncjax.storage.migrations import migrated
from ncjax.trees import Tree, is_key

type Node = Any
"""A JSON value: an atom, or an object whose keys tell its kind."""
type Arrays = dict[str, np.ndarray]

_TYPES: dict[str, type] = {}
_RESULTS = ("Run", "Sweep")
"""These hold work, so no function or label inside them may keep them from being saved or loaded."""


def stored[T: type](cls: T) -> T:
    """Let a dataclass, named tuple or enumeration load as itself. Its name and fields join the format.

    A field that a later version adds has a default, which is what older files get. A class method `restored`
    takes the constructor's place.
    """
    _TYPES[cls.__name__] = cls
    return cls


class Absent:
    """A stand-in, in a loaded result, for a function or a label that no file can hold. Calling it raises."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self, *_: object, **__: object) -> NoReturn:
        raise ValueError(
            f"The file could not hold {self}: load it with like=, a result of the same form, "
            "such as the same call with epochs=0 gives."
        )

    def __repr__(self) -> str:
        return repr(self.__name__)


class Writer:
    """An encoder of values as JSON nodes. It collects their arrays in `arrays`, under the nodes' names."""

    def __init__(self) -> None:
        self.arrays: Arrays = {}
        self._absent: dict[int, tuple[int, object]] = {}  # Holding each object keeps its id its own.

    def encode(self, value: Tree, in_result: bool = False) -> Node:
        """Return the node for a value. `in_result` says that the value is inside a `Run` or a `Sweep`."""

        def each(values: Iterable[Tree]) -> list[Node]:
            return [self.encode(item, in_result) for item in values]

        name = type(value).__name__
        if _TYPES.get(name) is type(value):
            if isinstance(value, int):
                return {"enum": name, "value": int(value)}
            in_result, fields = in_result or name in _RESULTS, _fields(value)
            return {"type": name, "fields": dict(zip(fields, each(fields.values())))}
        if is_key(value):
            return {"key": self.encode(jax.random.key_data(value)), "impl": str(jax.random.key_impl(value))}
        if isinstance(value, np.ma.MaskedArray):
            raise TypeError("Cannot save a masked array: save its .data and its .mask.")
        if isinstance(value, np.ndarray) and value.dtype == object:
            return {"objects": each(value.flat), "shape": value.shape}
        if isinstance(value, np.ndarray | np.generic | jax.Array) and not value.dtype.hasobject:
            return self._array("scalar" if isinstance(value, np.generic) else "array", np.asarray(value))
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, bytes | bytearray):
            return {"bytes": value.hex()}
        if type(value) in (date, datetime):
            return {name: value.isoformat()}
        if isinstance(value, Mapping) and (kind := _dict_type(value)):
            node = {"dict": [each(pair) for pair in value.items()], "ordered": kind is OrderedDict}
            return node | {"frozen": True} if kind is frozendict else node
        if isinstance(value, tuple | MutableSequence):
            return {"tuple" if isinstance(value, tuple) else "list": each(value)}
        is_leaf = jax.tree_util.all_leaves([value])
        if callable(value) and (is_leaf or isinstance(value, functools.partial)):  # A module has weights.
            return self._stand_in(value, getattr(value, "__name__", name), in_result)
        if not is_leaf:
            return {"leaves": each(jax.tree.leaves(value))}
        if in_result and not isinstance(value, np.ndarray):
            return self._stand_in(value, str(value), in_result)
        raise TypeError(
            f"Cannot save a {name}: convert it to arrays, numbers, strings, dicts, lists or tuples, "
            "or use pickle for it."
        )

    def _array(self, kind: str, array: np.ndarray) -> Node:
        """Add an array to `arrays`, and return the node that names it."""
        entry = f"array{len(self.arrays)}"
        if array.dtype.isbuiltin == 2:  # Such as bfloat16, which NumPy's header cannot name.
            self.arrays[entry] = array.view(f"V{array.itemsize}")
            return {kind: entry, "dtype": array.dtype.name}
        if _has_extended_field(array.dtype):
            raise TypeError(f"Cannot save an array of {array.dtype}: save a dict of its fields.")
        self.arrays[entry] = array
        return {kind: entry}

    def _stand_in(self, value: object, name: str, in_result: bool) -> Node:
        """Return the node for a value that no file can hold.

        Its number tells which stand-ins are one object, so that a sweep's settings group as they did.
        """
        number, _ = self._absent.setdefault(id(value), (len(self._absent), value))
        return {"absent": name, "number": number} if in_result else {"function": name}


class Reader:
    """A decoder of the nodes that a `Writer` made, given their arrays."""

    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays
        self._absent: dict[int, Absent] = {}

    def decode(self, node: Node, like: Tree = None) -> Tree:
        """Return the value of a node. `like`, of the same form, supplies what the file could not hold."""
        match node:
            case {"array": entry} | {"scalar": entry}:
                array = self._arrays[entry]
                array = array.view(jnp.dtype(node["dtype"])) if "dtype" in node else array
                return array if "array" in node else array[()]
            case {"key": bits, "impl": impl}:
                return jax.random.wrap_key_data(self.decode(bits), impl=impl)
            case {"objects": items, "shape": shape}:
                return np.fromiter(self._each(items, getattr(like, "flat", None)), object).reshape(shape)
            case {"enum": name, "value": value}:
                return _TYPES[name](value)
            case {"type": name, "fields": fields}:
                name, fields = migrated(name, fields)
                build = getattr(_TYPES[name], "restored", _TYPES[name])
                return build(**{k: self.decode(v, getattr(like, k, None)) for k, v in fields.items()})
            case {"bytes": digits}:
                return bytes.fromhex(digits)
            case {"date": text} | {"datetime": text}:
                return (date if "date" in node else datetime).fromisoformat(text)
            case {"dict": pairs, "ordered": ordered}:
                kind = frozendict if node.get("frozen") else OrderedDict if ordered else dict
                return self._mapping(kind, pairs, like if isinstance(like, Mapping) else {})
            case {"list": items} | {"tuple": items}:
                values = self._each(items, like if isinstance(like, tuple | MutableSequence | None) else ())
                return values if "list" in node else getattr(like, "_make", tuple)(values)
            case {"leaves": items} if like is None:
                return tuple(self._each(items, None))
            case {"leaves": items}:
                leaves, structure = jax.tree.flatten(like)
                return jax.tree.unflatten(structure, self._each(items, leaves))
            case {"absent": name, "number": number}:
                return self._absent.setdefault(number, Absent(name)) if like is None else like
            case {"function": name}:
                return like if callable(like) else Absent(name)()
            case dict() | list():
                raise LookupError(f"Unknown node {node}.")
        return node

    def _mapping(self, kind: type, pairs: list[Node], like: Mapping[Hashable, Tree]) -> Tree:
        """Decode a mapping as a `kind`, or as another library's pytree if `like` is one with these keys."""
        keys = [self.decode(key) for key, _ in pairs]
        mapping = kind((key, self.decode(item, like.get(key))) for key, (_, item) in zip(keys, pairs))
        if _is_foreign_pytree(like) and set(like) == set(keys):
            return jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(mapping))
        return mapping

    def _each(self, nodes: list[Node], likes: Sequence[Tree] | None) -> list[Tree]:
        if likes is not None and len(likes) != len(nodes):
            raise ValueError(
                f"`like` has {len(likes)} entries where the file has {len(nodes)}: give it the same form, "
                "with as many members. An ensemble of n is nc.Model([learner] * n, [params] * n, train)."
            )
        return [self.decode(node, None if likes is None else likes[i]) for i, node in enumerate(nodes)]


def structure_when_loaded(tree: Tree) -> Hashable:
    """Return the structure that a part of a result would have if it were saved, and loaded without `like`."""
    writer = Writer()
    return jax.tree.structure(Reader(writer.arrays).decode(writer.encode(tree, in_result=True)))


def _dict_type(mapping: Mapping[Hashable, Tree]) -> type | None:
    """Choose which of Python's dicts a mapping is saved as.

    A run resumes by the order of its leaves, so another library's pytree must become a dict with the same
    leaves in the same order. If there is none, the result is `None`, and it is saved as other pytrees are.
    """
    if not _is_foreign_pytree(mapping):
        return next((kind for kind in (OrderedDict, frozendict) if isinstance(mapping, kind)), dict)
    leaves = [id(leaf) for leaf in jax.tree.leaves(mapping)]
    for kind in (dict, OrderedDict):
        with suppress(ValueError):  # JAX sorts a dict's keys, and not all keys can be sorted.
            if [id(leaf) for leaf in jax.tree.leaves(kind(mapping))] == leaves:
                return kind
    return None


def _is_foreign_pytree(mapping: Mapping[Hashable, Tree]) -> bool:
    return type(mapping) not in (dict, OrderedDict, frozendict) and not jax.tree_util.all_leaves([mapping])


def _fields(value: Any) -> dict[str, Tree]:
    """Return the fields of a dataclass or a named tuple, by name."""
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value._asdict()


def _has_extended_field(dtype: np.dtype) -> bool:
    """Return whether a structured dtype has a field, such as a bfloat16, that NumPy cannot name."""
    fields = [dtype[name].base for name in dtype.names or ()]
    return any(field.isbuiltin == 2 or _has_extended_field(field) for field in fields)
