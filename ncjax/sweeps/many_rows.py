"""Calling a function of the settings for many rows, and finding which results can share a program.

The meaning is one real call for each distinct row. That takes milliseconds, so the function is first traced
once for all rows that differ only in floats, arrays and keys. The trace serves if real calls bear it out.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import numpy as np

from ncjax.results.columns import Columns, Row, group_numbers, groups_of, numbered, row_of, take_rows
from ncjax.tracing.agreement import agree
from ncjax.tracing.cache_keys import cache_key
from ncjax.tracing.functions import TracedFunction
from ncjax.tracing.per_member import PerMember, first_of, joined, of_member, of_members
from ncjax.tracing.static_parts import split_numbers
from ncjax.trees import Tree, is_key, is_real, nodes, take, unwrap_keys, wrap_keys
lazy from ncjax.tracing.column_tracers import ColumnTracer, over_rows

type Make = Callable[[Row], tuple[Tree, Tree]]
"""From one row to a tree that training needs, and to a description of it that training does not."""
_MOST_REAL_CALLS = 16
"""The most rows at which a traced function is checked, since a tuple may hold hundreds of settings."""
_borne_out: deque[Hashable] = deque(maxlen=32)


class Alike(NamedTuple):
    """Members whose trees differ only in numbers, and one tree with a `PerMember` wherever they do."""

    members: np.ndarray
    tree: Tree


def for_each_row(
    make: Make, columns: Columns, size: int, name: Hashable = None
) -> tuple[list[Alike], np.ndarray]:
    """Return the trees that `make` gives for the `size` rows, and each row's description.

    A `name` promises that every `make` of that name treats the settings alike. Operations that real calls
    have borne out twice are then not checked again, even on arrays of other shapes.
    """
    if not columns:
        tree, description = make({})
        return [Alike(np.arange(size), tree)], np.repeat(np.fromiter([description], object), size)
    floated = {setting: _floated(c) if c.dtype == object else c for setting, c in columns.items()}
    untraceable = [column for setting, column in floated.items() if not _is_numeric(setting, column)]
    forms = [_forms(column) if column.dtype == object else column for column in untraceable]
    found, descriptions = [], np.empty(size, object)
    for members in groups_of(group_numbers(forms, size)):
        alike, descriptions[members] = _of_one_form(
            make, take_rows(columns, members), take_rows(floated, members), members, name
        )
        found += alike
    return found, descriptions


def _of_one_form(
    make: Make, columns: Columns, floated: Columns, members: np.ndarray, name: Hashable
) -> tuple[list[Alike], np.ndarray]:
    """Do as `for_each_row` does, for members whose `floated` settings differ only in numbers."""
    numbers = [array for setting, column in floated.items() for array in _numbers(setting, column)]
    # A real call can tell 1 from 1.0, so their types count among the settings that rows differ in.
    types = [numbered(c, _types) for c in columns.values() if c.dtype == object and numbers]
    rows = group_numbers([c for a in numbers + types for c in a.reshape(len(a), -1).T], len(members))
    firsts = np.unique(rows, return_index=True)[1]
    if numbers and (traced := _traced(make, row_of(floated, 0), take(numbers, firsts), rows)):
        (tree, description), checked = traced, firsts[_extremes(take(numbers + types, firsts))]
        if _is_borne_out(make, tree, {i: row_of(columns, i) for i in checked}, name):
            if not nodes(description, PerMember):
                return [Alike(members, tree)], np.fromiter([wrap_keys(description)], object)
            each = (wrap_keys(of_member(description, i)) for i in firsts)
            return [Alike(members, tree)], np.fromiter(each, object)[rows]
    trees, descriptions = zip(*(make(row_of(columns, i)) for i in firsts))
    alike = [Alike(members[some], tree) for some, tree in zip(groups_of(rows), trees)]
    return alike, np.fromiter(descriptions, object)[rows]


def _is_borne_out(make: Make, tree: Tree, rows: dict[int, Row], name: Hashable) -> bool:
    """Return whether real calls for the rows with these numbers give what the traced tree has for them."""
    operations = tuple(function.operation_names for function in nodes(tree, TracedFunction))
    question = name and (name, operations, cache_key(list(rows.values())))
    if _borne_out.count(question) > 1:  # One shape could agree by chance, as a division by a width of 1 does.
        return True
    if not all(agree(of_member(tree, i), unwrap_keys(make(row)[0])) for i, row in rows.items()):
        return False
    if question:
        _borne_out.append(question)
    return True


def _traced(make: Make, first: Row, numbers: list[np.ndarray], rows: np.ndarray) -> tuple[Tree, Tree] | None:
    """Return what one call for all rows gives, or `None` if `make` needs real settings."""

    def varied(leaf: Any) -> Any:
        return PerMember(np.asarray(leaf.rounded()), rows) if isinstance(leaf, ColumnTracer) else leaf

    try:
        with over_rows() as tracer:
            tables, row = iter(numbers), {}
            for name, cell in first.items():
                leaves, structure = jax.tree.flatten(cell)
                leaves = [tracer(next(tables), a) if name == "key" or _is_number(a) else a for a in leaves]
                row[name] = jax.tree.unflatten(structure, leaves)
            made = unwrap_keys(make(row))
    except Exception:  # NumPy, `if` and `float` fail each in their own way. A true fault will recur.
        return None
    return jax.tree.map(varied, made)


def _is_numeric(name: str, column: np.ndarray) -> bool:
    """Return whether a column can be traced as it is. That named `key` holds the seeds of the keys."""
    return column.dtype.kind == "f" or name == "key"


def _is_number(leaf: Any) -> bool:
    """Return whether a tracer can stand for this leaf of a setting. A subclass may behave otherwise."""
    if isinstance(leaf, jax.Array):
        return not is_key(leaf)
    if type(leaf) in (np.ndarray, np.float32, np.float64):
        return leaf.dtype.kind in "biu" or is_real(leaf)
    return type(leaf) is float


def merged(groups: list[Alike]) -> list[Alike]:
    """Join the groups whose trees differ only in numbers."""
    if len(groups) == 1:
        return groups
    by_cache_key: dict[Hashable, list[Alike]] = defaultdict(list)
    for group in groups:
        static, numbers = split_numbers(unwrap_keys(group.tree))
        by_cache_key[static.cache_key, *((a.shape, a.dtype) for a in first_of(numbers))].append(group)
    return list(map(_joined, by_cache_key.values()))


def _joined(groups: list[Alike]) -> Alike:
    statics, numbers = zip(*(split_numbers(unwrap_keys(group.tree)) for group in groups))
    sizes = [len(group.members) for group in groups]
    tree = statics[0].with_numbers([joined(leaves, sizes) for leaves in zip(*numbers)])
    members = np.concatenate([group.members for group in groups])
    order = np.argsort(members)
    return Alike(members[order], of_members(tree, order))


def _floated(column: np.ndarray) -> np.ndarray:
    """Return the cells with a float for each whole number that stands where another cell has a float.

    Then `[None, 0.5, 1]` needs one trace and one program for its two numbers.
    """
    flat = {id(cell): jax.tree.flatten(cell) for cell in column}
    places = {(tree, k) for leaves, tree in flat.values() for k, a in enumerate(leaves) if type(a) is float}
    changed = {}
    for number, (leaves, tree) in flat.items():
        if whole := [k for k, a in enumerate(leaves) if type(a) is int and (tree, k) in places]:
            changed[number] = jax.tree.unflatten(
                tree, [float(a) if k in whole else a for k, a in enumerate(leaves)]
            )
    return np.fromiter((changed.get(id(cell), cell) for cell in column), object) if changed else column


def _types(cell: Any) -> tuple[type, ...]:
    return tuple(map(type, jax.tree.leaves(cell)))


def _forms(column: np.ndarray) -> np.ndarray:
    """Return a number for each cell, the same for those that differ only in their arrays and floats."""

    def form(cell: Any) -> tuple[Any, ...]:
        leaves, structure = jax.tree.flatten(cell)
        return cache_key(structure), *(
            (type(a), np.shape(a), getattr(a, "dtype", None)) if _is_number(a) else cache_key(a)
            for a in leaves
        )

    return numbered(column, form)


def _numbers(name: str, column: np.ndarray) -> list[np.ndarray]:
    """Return an array over the members for each float or array in a column's cells, which have one form."""
    if _is_numeric(name, column):
        return [column.astype(np.uint32 if name == "key" else float)]
    if column.dtype != object:
        return []
    cells = (filter(_is_number, jax.tree.leaves(cell)) for cell in column)
    return [np.array(each) for each in zip(*cells)]


def _extremes(numbers: list[np.ndarray]) -> np.ndarray:
    """Return the rows with each setting's least and greatest value. A member with NaN just diverges."""
    # For an array, its sum stands in.
    columns = [a if a.ndim == 1 else a.reshape(len(a), -1).sum(1, float) for a in numbers]
    usable = np.flatnonzero(~np.isnan(np.stack(columns)).any(0))
    rows: list[int] = []
    for column in (column[usable] for column in columns if usable.size):
        # In a grid, the row with one setting's extreme often has the others' too.
        for row in (np.argmin(column), len(column) - 1 - np.argmax(column[::-1])):
            if column[row] not in column[rows] and len(rows) < _MOST_REAL_CALLS:
                rows.append(int(row))
    return usable[rows]
