"""A tree of values as the manifest's JSON nodes, with its arrays set aside; and the way back."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from ncjax.backend.trees import is_key

T = TypeVar("T", bound=type)
Node = dict[str, Any] | bool | int | float | str | None
Arrays = dict[str, np.ndarray]

_TYPES: dict[str, type] = {}


def stored(cls: T) -> T:
    """Let a dataclass, named tuple or enumeration load as itself. Its name and fields join the format."""
    _TYPES[cls.__name__] = cls
    return cls


def _fields(value: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value._asdict()


def encode(value: Any, arrays: Arrays) -> Node:
    def each(values: Any) -> list[Any]:
        return [encode(item, arrays) for item in values]

    name = type(value).__name__
    if _TYPES.get(name) is type(value):
        if isinstance(value, int):
            return {"enum": name, "value": int(value)}
        return {"type": name, "fields": {k: encode(v, arrays) for k, v in _fields(value).items()}}
    if is_key(value):
        return {"key": encode(jax.random.key_data(value), arrays), "impl": str(jax.random.key_impl(value))}
    if isinstance(value, np.ndarray) and value.dtype == object:
        return {"objects": each(value.flat), "shape": value.shape}
    if isinstance(value, np.ndarray | np.generic | jax.Array) and not value.dtype.hasobject:
        entry = f"array{len(arrays)}"
        arrays[entry] = array = np.asarray(value)
        extended = {"dtype": array.dtype.name} if array.dtype.isbuiltin == 2 else {}  # Such as bfloat16.
        return {"scalar" if isinstance(value, np.generic) else "array": entry, **extended}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, dict):
        pairs = [each(pair) for pair in value.items()]
        return {"dict": pairs, "ordered": isinstance(value, OrderedDict)}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": each(value)}
    if callable(value):
        return {"function": getattr(value, "__name__", name)}
    if not jax.tree_util.all_leaves([value]):
        return {"leaves": each(jax.tree.leaves(value))}
    raise TypeError(f"Cannot save a {name}: convert it to arrays, numbers, strings, dicts, lists or tuples.")


def decode(node: Node, arrays: Arrays, like: Any) -> Any:
    def each(nodes: list[Any], likes: Any) -> list[Any]:
        if like is not None and len(likes) != len(nodes):
            raise ValueError(f"`like` has {len(likes)} entries where the file has {len(nodes)}.")
        return [decode(n, arrays, None if like is None else likes[i]) for i, n in enumerate(nodes)]

    match node:
        case {"array": entry} | {"scalar": entry}:
            array = arrays[entry].view(jnp.dtype(node["dtype"])) if "dtype" in node else arrays[entry]
            return array if "array" in node else array[()]
        case {"key": bits, "impl": impl}:
            return jax.random.wrap_key_data(decode(bits, arrays, None), impl=impl)
        case {"objects": items, "shape": shape}:
            return np.fromiter(each(items, getattr(like, "flat", ())), object).reshape(shape)
        case {"enum": name, "value": value}:
            return _TYPES[name](value)
        case {"type": name, "fields": fields}:
            return _TYPES[name](**{k: decode(v, arrays, getattr(like, k, None)) for k, v in fields.items()})
        case {"bytes": digits}:
            return bytes.fromhex(digits)
        case {"dict": pairs, "ordered": ordered}:
            likes = like if isinstance(like, dict) else {}
            keys = [decode(key, arrays, None) for key, _ in pairs]
            values = [decode(item, arrays, likes.get(key)) for key, (_, item) in zip(keys, pairs)]
            return (OrderedDict if ordered else dict)(zip(keys, values))
        case {"list": items} | {"tuple": items}:
            values = each(items, like if isinstance(like, list | tuple) else ())
            make: Callable[[Any], Any] = list if "list" in node else getattr(like, "_make", tuple)
            return make(values)
        case {"leaves": items}:
            values = each(items, jax.tree.leaves(like))
            return tuple(values) if like is None else jax.tree.unflatten(jax.tree.structure(like), values)
        case {"function": name}:
            if not callable(like):
                raise ValueError(f"The file needs the function {name!r}: pass like=, an object that has it.")
            return like
        case dict() | list():
            raise LookupError(f"Unknown node {node}.")
    return node
