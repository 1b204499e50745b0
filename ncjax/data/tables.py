"""This module checks a user's arrays, lists and frames, and converts them to float64 matrices and codes."""

import numbers
import reprlib
import unicodedata
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ncjax.trees import Array, is_traced

type TableLike = object
"""Unchecked input: an array, a list of rows, or a pandas, polars or Arrow frame or column.

They share no interface, so only the few functions that probe one for its attributes take it as `Any`.
"""
type Label = Hashable
"""The name of a class, a group or a column."""
type Names = tuple[Label, ...]
_LOADERS = ("collect", "compute", "to_table", "read_all", "fetchdf")
"""The methods that load a lazy table, in polars, Dask, Arrow (a data set and a reader) and DuckDB."""
_MOST_ODD_CLASSES = 20
"""More distinct numbers than these are measurements, unless something marks them as classes."""


def require_in_memory(table: object, name: str) -> None:
    """Refuse a lazy frame, whose query might run once for each column, and give its rows in another order."""
    kind = type(table)
    if hasattr(kind, "__array__") and not hasattr(kind, "columns"):
        return
    if loader := next((method for method in _LOADERS if hasattr(kind, method)), None):
        raise TypeError(f"{name} is a lazy {kind.__name__}, which holds no rows yet: pass {name}.{loader}().")


def column_names(table: Any) -> Names | None:
    """Return the column names of a frame or of the first of a list of named rows, or else `None`."""
    if hasattr(type(table), "column_names"):  # An Arrow table's `columns` are its arrays.
        return tuple(table.column_names)
    if hasattr(table, "columns"):
        return tuple(map(_plain, table.columns))
    if isinstance(table, list | tuple) and table and is_named_row(table[0]):
        return tuple(map(_plain, _by_name(table[0]).keys()))
    return None


def is_named_row(row: object) -> bool:
    """Return whether a row names its cells, as a pandas Series, a dict or a named tuple does."""
    return hasattr(row, "_asdict") or (hasattr(row, "keys") and not hasattr(type(row), "columns"))


def _by_name(row: Any) -> Mapping[Label, object]:
    """Return a row's cells by name, or an empty mapping if they have no names."""
    return row._asdict() if hasattr(row, "_asdict") else row if is_named_row(row) else {}


def require_columns(given: Names, wanted: Names, name: str) -> None:
    """Refuse a table, called `name`, unless each `wanted` column is among the `given` ones just once."""
    counts = Counter(given)
    if missing := [column for column in wanted if not counts[column]]:
        raise ValueError(
            f"{name} lacks the column(s) {missing}: it has {reprlib.repr(list(given))}. Add or rename them, "
            "or encode the table as you did for training."
        )
    if repeated := [column for column in wanted if counts[column] > 1]:
        raise ValueError(f"{name} has several columns named {repeated[0]!r}: rename or drop all but one.")


def _columns(table: Any, names: Names, name: str) -> list[TableLike]:
    """Return the columns with these names.

    They are taken one at a time, since each has its own type, and a frame reads a list of boolean names as a
    mask.
    """
    if hasattr(table, "columns"):
        require_columns(column_names(table) or (), names, name)
        return [table[column] for column in names]
    rows = list(map(_by_name, table))
    for i, row in enumerate(rows):
        require_columns(tuple(row.keys()), names, f"Row {i} of {name}")
    return [[row[column] for row in rows] for column in names]


def numeric(table: TableLike, name: str, wanted: Names | None = None) -> Array:
    """Return `table`, or its `wanted` columns, as a finite float64 array. A tracer goes unchecked."""
    if isinstance(table, jax.core.Tracer):
        return table
    require_in_memory(table, name)
    names = column_names(table)
    if names:
        names = wanted or names
        columns = zip(names, _columns(table, names, name))
        cells = np.stack([floats(_cells(a, name), name, f", column {c!r}") for c, a in columns], axis=1)
    else:
        cells = floats(_cells(table, name), name, "")
    if not np.isfinite(cells).all():
        index = np.argwhere(~np.isfinite(np.atleast_1d(cells)))[0]
        what = "a missing value (NaN)" if np.isnan(np.atleast_1d(cells)[*index]) else "an infinite value"
        raise ValueError(f"{name} has {what} in {locate(index, names)}: fill it in, or drop the row.")
    return cells


def inputs(table: TableLike, name: str = "x", wanted: Names | None = None) -> Array:
    """Return `table`, or its `wanted` columns, as checked numbers of shape `(patterns, inputs)`."""
    x = jnp.asarray(table) if is_traced(table) else numeric(table, name, wanted)
    if x.size == 0:
        raise ValueError(
            f"{name} is empty (shape {x.shape}): it needs at least one row and one column. "
            "If it was read from a file, check the separator."
        )
    if x.ndim != 2:
        raise ValueError(
            f"{name} must have shape (patterns, inputs), not {x.shape}. "
            "For a single input use x.reshape(-1, 1), and for a single pattern [x] or frame.iloc[[i]]."
        )
    return x


def locate(index: Sequence[int] | np.ndarray, names: Sequence[Label] | None = None) -> str:
    """Describe the cell at `index` for an error message, as in "row 3, column 'age'"."""
    if len(index) == 1:
        return f"row {index[0]}"
    return f"row {index[0]}, column {repr(names[index[1]]) if names else index[1]}"


def _cells(table: Any, name: str) -> np.ndarray:
    """Return a table as a NumPy array whose cells keep their types, with `None` for masked ones."""
    require_in_memory(table, name)
    if hasattr(table, "toarray"):
        raise TypeError(f"{name} is a sparse matrix: pass {name}.toarray().")
    if isinstance(table, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(table), np.array(None), table.data)
    if hasattr(type(table), "column_names"):
        return np.column_stack([_cells(column, name) for column in table.columns])
    try:
        cells = np.asarray(table := unchunked(table))
    except ValueError as error:
        raise ValueError(f"The rows of {name} have unequal lengths: give each the same columns.") from error
    # NumPy turns every cell of a list into text if one is, which would hide the culprit.
    return np.asarray(table, object) if cells.dtype.kind in "US" else cells


def unchunked(column: Any) -> TableLike:
    """Join an Arrow column's chunks, from which NumPy would get some category in index of a missing one."""
    return column.combine_chunks() if hasattr(type(column), "combine_chunks") else column


def floats(cells: np.ndarray, name: str, column: str = "") -> np.ndarray:
    """Return cells as float64, with NaN for missing ones. `name` and `column` are for the error message."""
    if cells.dtype.kind in "biuf" or jnp.issubdtype(cells.dtype, jnp.floating):
        return cells.astype(np.float64)
    found = np.full(cells.shape, np.nan)
    for index, cell in np.ndenumerate(cells):
        is_time = isinstance(cell, np.timedelta64)  # NumPy counts it among the integers.
        if isinstance(cell, numbers.Number | np.bool_) and not (is_time or isinstance(cell, complex)):
            found[index] = cell
        elif not is_missing(cell):
            what = "text" if isinstance(cell, str | bytes) else f"a {type(cell).__name__}"
            raise ValueError(
                f"{name} has {what}, {cell!r}, in {locate(index or (0,))}{column}. Convert it to numbers: "
                "one-hot columns for categories, or nc.dataset(x, labels=...) for class labels."
            )
    return found


def is_missing(cell: object) -> bool:
    """Return whether a cell is `None`, or does not equal itself, as NaN, NaT and pandas' NA do not."""
    same = cell == cell
    return cell is None or not (same is True or same is np.True_)


def _plain(value: Label) -> Label:
    """Return a NumPy scalar as Python's own, unless it is a time. Any other value stays as it is."""
    return value.item() if isinstance(value, np.generic) and value.dtype.kind not in "mM" else value


def _sort_key(label: Label) -> tuple[bool, Label]:
    """Return a sort key that puts numbers first, in order, and then all else in the order of its text."""
    is_number = isinstance(label, numbers.Real)
    return not is_number, label if is_number else str(label)


def require_one_spelling(labels: Sequence[Label], name: str, remedy: str) -> None:
    """Refuse text that would make a class of a blank cell, or two classes of one word."""
    spellings: dict[str, str | bytes] = {}
    for label in (label for label in dict.fromkeys(labels) if isinstance(label, str | bytes)):
        text = label if isinstance(label, str) else label.decode(errors="surrogateescape")
        if not (word := unicodedata.normalize("NFKC", text).strip().casefold()):
            raise ValueError(
                f"{name} has the empty label {label!r} in row {labels.index(label)}: fill it in, or drop the "
                f"row. {remedy}"
            )
        if (first := spellings.setdefault(word, label)) != label:
            raise ValueError(
                f"The {name} {first!r} in row {labels.index(first)} and {label!r} in row "
                f"{labels.index(label)} differ only in case, surrounding spaces or Unicode form: "
                f"spell them alike. {remedy}"
            )


def require_no_measurements(distinct: list[Any], rows: int, name: str, remedy: str) -> None:
    """Refuse labels that are numbers with too many distinct values to be classes."""
    try:
        values = np.array([float(label) for label in distinct])
    except TypeError, ValueError, OverflowError:
        return
    if (count := len(values)) < _MOST_ODD_CLASSES / 2:
        return
    is_many, are_rare = count > _MOST_ODD_CLASSES, 3 * count > rows
    if (values != np.round(values)).any():
        are_measurements = is_many or are_rare
    else:
        # Classes that are numbered may each have a single pattern, and a small set may lack some of them.
        span = np.ptp(values) + 1
        are_numbered = count == span or (0 <= values.min() < 10 and 2 * count > span)
        are_measurements = is_many and are_rare and not are_numbered
    if are_measurements:
        raise ValueError(
            f"{name} has {count} different numbers in {rows} rows, such as {distinct[0]!r}, so they look "
            f"like measurements and not classes. {remedy}"
        )


def weights(given: TableLike, name: str = "weights") -> Array:
    """Return a checked weight for each row, `(patterns,)`. No weight is negative, and not all are 0."""
    cells = jnp.asarray(given) if is_traced(given) else numeric(given, name)
    cells = _one_column(cells, name, "Give one for each pattern.")
    if is_traced(cells):
        return cells
    if (rows := np.flatnonzero(cells < 0)).size:
        raise ValueError(
            f"{name} has the negative value {cells[rows[0]]:g} in row {rows[0]}: use 0 to leave a row out."
        )
    if not cells.any():
        raise ValueError(f"The values of {name} are all zero: at least one pattern has to count.")
    return cells


def group_codes(groups: TableLike) -> np.ndarray:
    """Return each row's index among the sorted groups."""
    values, distinct = named(groups, "groups", "To group by several, join them into one.")
    require_one_spelling(values, "groups", "If that is meant, number the groups.")
    code = {group: i for i, group in enumerate(sorted(distinct, key=_sort_key))}
    return np.array([code[value] for value in values], np.int32)


def _one_column(cells: Array, name: str, remedy: str) -> Array:
    if cells.ndim != 1 and cells.shape[1:] != (1,):
        raise ValueError(f"{name} must be one column, not shape {cells.shape}. {remedy}")
    return cells.ravel()


def named(column: TableLike, name: str, remedy: str) -> tuple[list[Label], list[Label]]:
    """Return the values of a column of labels or groups, and the distinct ones among them."""
    values = list(map(_plain, _one_column(_cells(column, name), name, remedy)))
    distinct = list(dict.fromkeys(values))
    if any(map(is_missing, distinct)):
        row = next(i for i, value in enumerate(values) if is_missing(value))
        raise ValueError(f"{name} has a missing value in row {row}: fill it in, or drop the row.")
    return values, distinct


def label_codes(labels: TableLike, classes: Any) -> tuple[np.ndarray, Names]:
    """Return each label's index among the classes, and the classes, by default the sorted labels."""
    values, distinct = named(labels, "labels", "For one-hot targets use nc.dataset(x, d).")
    if classes is None:
        require_one_spelling(values, "labels", "If that is meant, list the classes in classes=.")
        remedy = "Use nc.dataset(x, d) for numeric targets. If they are classes, list them in classes=."
        require_no_measurements(distinct, len(values), "labels", remedy)
        classes = sorted(distinct, key=_sort_key)
    classes = tuple(map(_plain, classes if isinstance(classes, list | tuple) else _cells(classes, "classes")))
    code = {label: i for i, label in enumerate(classes)}
    if len(code) < len(classes):
        raise ValueError(f"classes names a class twice: {classes}.")
    if unknown := [label for label in distinct if label not in code]:
        row = values.index(unknown[0])
        raise ValueError(
            f"The label {unknown[0]!r} in row {row} is not among the classes {classes}. "
            "Correct it, drop the row, or train with classes= that list it."
        )
    return np.array([code[value] for value in values], np.int32), classes
