"""What a row of settings means: its names, and the member's seed, network and data."""

import difflib
import inspect
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ncjax.arguments import whole_number
from ncjax.data.dataset import Dataset
from ncjax.data.splits import fold_numbers, stratified_order
from ncjax.network.network import Network
from ncjax.sweeps.settings import Columns, require_few
from ncjax.training.job import is_rule

OWN_NAMES = ("seed", "slope", "init_scale", "hidden", "batch_size", "patterns", "fold", "params")
_FOLDS, _SUBSET = np.uint32(2**32 - 1), np.uint32(2**32 - 2)


def with_folds(columns: Columns, folds: int | None) -> Columns:
    """The settings with every row repeated for each fold, unless they have a `fold` column."""
    if "fold" in columns:
        if folds is None:
            raise ValueError("The settings have a fold column: say how many folds there are, with folds=.")
        if max(whole_number("fold", fold, 0) for fold in np.unique(columns["fold"])) >= folds:
            raise ValueError(f"With folds={folds}, the fold column must hold numbers from 0 to {folds - 1}.")
    if folds is None or "fold" in columns:
        return columns
    require_few(folds * len(next(iter(columns.values()))))
    repeated = {name: np.repeat(column, folds) for name, column in columns.items()}
    return {**repeated, "fold": np.arange(len(next(iter(repeated.values())))) % folds}


def seeds(columns: Columns, length: int) -> np.ndarray:
    column = columns.get("seed", np.zeros(length, int))
    if column.dtype.kind not in "iuf" or not ((column % 1 == 0) & (column >= 0) & (column < 2**32)).all():
        raise ValueError("The seed setting must hold whole numbers from 0 to 2**32 - 1, such as range(10).")
    return column.astype(np.uint32)


def require_known_names(make_rule: Any, columns: Columns) -> None:
    names = [name for name in columns if name not in OWN_NAMES]
    if not is_rule(make_rule) and not callable(make_rule):
        raise TypeError(f"make_rule must be a function such as nc.momentum, or a rule, not {make_rule!r}.")
    signature = inspect.Signature() if is_rule(make_rule) else inspect.signature(make_rule)
    accepted = list(signature.parameters)
    takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    if unknown := [name for name in names if name not in accepted and not takes_any]:
        close = difflib.get_close_matches(str(unknown[0]), [*accepted, *OWN_NAMES], 1)
        theirs = (
            "a finished rule takes none"
            if is_rule(make_rule)
            else f"the rule takes {', '.join(accepted) or 'none'}"
        )
        raise TypeError(
            f"Unknown setting {unknown[0]!r}.{f' Did you mean {close[0]!r}?' if close else ''} "
            f"The sweep takes {', '.join(OWN_NAMES)}; {theirs}."
        )
    try:
        signature.bind(**dict.fromkeys(names))
    except TypeError as error:
        raise TypeError(
            f"make_rule is {error}. Add it to the settings; {', '.join(OWN_NAMES)} do not reach it."
        ) from None


def network_for(net: Network, row: dict[str, Any]) -> Network:
    """The network with a member's own hidden layers and slope. `hidden` 0 or `()` means none."""
    hidden = row.get("hidden", net.sizes[1:-1])
    hidden = hidden if isinstance(hidden, tuple) else (hidden,) if whole_number("hidden", hidden, 0) else ()
    return replace(net, sizes=(net.sizes[0], *hidden, net.sizes[-1]), slope=row.get("slope", net.slope))


def sets_for(
    key: jax.Array, data: Dataset, validation: Dataset | None, folds: int | None, fold: Any, patterns: Any
) -> tuple[Dataset, Dataset | None]:
    """A member's training and validation sets, which depend on the key and not on the seed."""
    if folds is not None:
        held_out = fold_numbers(jax.random.fold_in(key, _FOLDS), data, folds) == fold
        data, validation = data[~held_out], data[held_out]
    if patterns is not None:
        if (count := whole_number("patterns", patterns, 1)) > len(data):
            raise ValueError(f"patterns={count} is more than the {len(data)} that there are to train on.")
        data = data[np.sort(stratified_order(jax.random.fold_in(key, _SUBSET), data)[:count])]
    return data, validation
