"""Which members can share a program, and the numbers in which they differ."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from ncjax.arguments import number
from ncjax.backend.trees import Tree, nodes, take, unwrap_keys, wrap_keys
from ncjax.rules.rule import Rule
from ncjax.runtime.frozen import freeze
from ncjax.runtime.lifting import Lifted, Pinned
from ncjax.sweeps.members import OWN_NAMES
from ncjax.sweeps.settings import Columns, group_numbers, groups_of, take_rows
from ncjax.training.job import Job, Own, as_rule, is_rule
from ncjax.training.sealing import sealed_rule

_SHAPING = ("hidden", "batch_size", "patterns", "fold")

Variant = tuple[np.ndarray, Job, Own]
"""The numbers of some members, the job that they share, and their own settings."""
Maker = Callable[[list[ArrayLike]], Rule]


def cohort_rows(columns: Columns, length: int) -> list[np.ndarray]:
    """The members whose settings differ only in floats, seeds and weights."""
    static = []
    for name, column in columns.items():
        if name in _SHAPING or (name not in OWN_NAMES and column.dtype.kind not in "fO"):
            static.append(column)
        elif column.dtype == object and name != "params":
            static.append(_forms(_floated(name, column)))
    return groups_of(group_numbers(static, length))


def _forms(trees: Iterable[Tree]) -> np.ndarray:
    """A number for each tree, the same for those that differ only in their arrays and floats."""
    seen: dict[Hashable, int] = {}
    keys = ((frozen.identity, *map(np.shape, numbers)) for frozen, numbers in map(freeze, trees))
    return np.array([seen.setdefault(key, len(seen)) for key in keys])


def _floated(name: str, column: np.ndarray) -> list[Any]:
    """The cells. In a column that holds a float anywhere, whole numbers become floats too."""
    cells = column.tolist()
    if name in OWN_NAMES or any(isinstance(leaf, float) for leaf in jax.tree.leaves(cells)):
        return [
            jax.tree.map(lambda a: float(a) if type(a) is int else a, c) if type(c) in (int, tuple) else c
            for c in cells
        ]
    return cells


def variants(job: Job, columns: Columns, rows: np.ndarray) -> Iterator[Variant]:
    """Split one of `cohort_rows` by the program of each member's rule. `job.rule` is `make_rule`."""
    columns = take_rows(columns, rows)
    own = Own(_scales(job, columns, "slope"), _scales(job, columns, "init_scale"))
    if is_rule(job.rule):
        yield rows, job, own
        return
    frozen, numbers = freeze(
        {name: _stacked(name, c) for name, c in columns.items() if name not in OWN_NAMES}
    )

    def make(numbers: list[ArrayLike]) -> Rule:
        return as_rule(job.rule(**frozen.thaw(numbers)))

    narrow: list[Any] = [a.astype(job.dtype) if a.dtype.kind == "f" else a for a in map(np.asarray, numbers)]
    if (maker := _traced(job, make, take(narrow, 0))) is not None:
        for row in _extremes(numbers):  # In the compiled program, the settings go unchecked.
            make(_values(numbers, row))
        yield rows, replace(job, rule=maker), own._replace(rule=narrow)
        return
    for some, template, differing in _one_by_one(job, make, numbers, len(rows)):
        yield rows[some], replace(job, rule=template), take(own, some)._replace(rule=differing)


def _scales(job: Job, columns: Columns, name: str) -> np.ndarray | None:
    if name not in columns or (name == "init_scale" and columns[name][0] is None):
        return None
    column = _stacked(name, columns[name])
    for row in _extremes([column]) if np.ndim(column) == 1 else [None]:
        number(name, columns[name][0] if row is None else column[row], positive=name == "slope")
    return column.astype(job.dtype)


def _stacked(name: str, column: np.ndarray) -> Tree:
    """A column as one cell, with arrays over the members in place of its floats."""
    if column.dtype.kind == "f" or (name in OWN_NAMES and column.dtype.kind in "iu"):
        return column
    frozen, numbers = zip(*map(freeze, _floated(name, column if column.dtype == object else column[:1])))
    return frozen[0].thaw([np.stack(each) for each in zip(*numbers)])


def _extremes(numbers: list[Any]) -> set[int]:
    """The rows with each setting's least and greatest value. A member with NaN just diverges."""
    columns = [column for column in numbers if column.ndim == 1]
    usable = np.flatnonzero(~np.isnan(sum(columns, np.zeros(1))))
    return {usable[end(c[usable])] for c in columns for end in (np.argmin, np.argmax) if usable.size}


def _values(numbers: list[Any], row: int) -> list[ArrayLike]:
    return [a.item() if a.ndim == 0 else a for a in take(numbers, row)]


def _traced(job: Job, make: Maker, numbers: list[ArrayLike]) -> Lifted | Pinned | None:
    """`make` for any values of the settings, or `None` if it has to see them."""

    def sealed(numbers: list[ArrayLike]) -> Tree:
        return sealed_rule(job, make(numbers))

    try:
        lifted = Lifted.of(sealed, numbers)
    except Exception:  # NumPy, `if` and `isinstance` fail each in their own way. A true fault will recur.
        return None
    return Pinned(sealed, lifted) if nodes(lifted.results, Pinned) else lifted


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Template:
    """A rule, some of whose numbers each member replaces with its own."""

    rule: Tree
    places: tuple[int, ...] = field(metadata={"static": True})

    def __call__(self, own: list[ArrayLike]) -> Tree:
        (frozen, numbers), given = freeze(self.rule), dict(zip(self.places, own))
        return wrap_keys(frozen.thaw([given.get(i, a) for i, a in enumerate(numbers)]))


def _one_by_one(
    job: Job, make: Maker, numbers: list[Any], length: int
) -> Iterator[tuple[np.ndarray, _Template, list[ArrayLike]]]:
    """Make a rule for each distinct row of settings, and join those that differ only in numbers."""
    distinct = group_numbers([column for a in numbers for column in a.reshape(length, -1).T], length)
    firsts = np.unique(distinct, return_index=True)[1]
    rules = [unwrap_keys(sealed_rule(job, make(_values(numbers, row)))) for row in firsts]
    forms = _forms(rules)
    for alike, rows in zip(groups_of(forms), groups_of(forms[distinct])):
        stacked = [np.stack(each) for each in zip(*(freeze(rules[i])[1] for i in alike))]
        places = tuple(i for i, a in enumerate(stacked) if (a != a[:1]).any())
        which = np.searchsorted(alike, distinct[rows])
        yield rows, _Template(rules[alike[0]], places), [stacked[i][which] for i in places]
