"""What a row of settings means: the arguments of `train` that its member gets."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from ncjax.data.folds import Folds, count
from ncjax.jobs.assembly import Stage, rule_stage, watcher_stage
from ncjax.jobs.data import CheckedData, Sources
from ncjax.jobs.models import Origin, as_model, require_one_origin
from ncjax.jobs.rules import as_rule, is_rule
from ncjax.learner import Learner
from ncjax.network.network import Network
from ncjax.network.resizing import network_for
from ncjax.results.columns import Columns, Row, row_of
from ncjax.results.run import Run
from ncjax.results.sweep import Sweep
from ncjax.rules.rule import Rule
from ncjax.sweeps.earlier import as_start, require_same_rows
from ncjax.sweeps.makers import OWN_NAMES, Maker, key_for, rule_names, wants_key
from ncjax.sweeps.settings import seeds_of, with_folds
from ncjax.sweeps.stacked_params import with_unstacked_params
from ncjax.sweeps.subsets import subsets
from ncjax.trees import Tree, is_array, is_traced, unwrap_keys, wrap_keys

_DATA_TAG, _NET_TAG, _RULE_TAG = (np.uint32(2**32 - k) for k in (3, 4, 5))
"""Folded into a member's key for the functions that make its data, its model and its rule."""
_EARLIER_GROUP = "group in the earlier sweep"
"""The name of a column that no function can have as a parameter."""


class Rows:
    """The arguments of a call of `sweep`, as far as they can differ between its rows.

    Attributes:
        columns: The settings, with a row for each fold.
        seeds: Each member's seed.
        own: The settings to which the sweep gives its own meaning, since no function has taken them.
        start: The sweep to start from, with a member for each row; or `None`.
        defaults: `batch_size`, `init_scale` and `params`, for a sweep whose settings do not have them.
    """

    def __init__(
        self,
        key: jax.Array,
        net: object,
        make_rule: Any,
        settings: object,
        data: object,
        *,
        validation: object,
        folds: Folds | None,
        resume: Sweep | None,
        start: Sweep | Run | None,
        watched: list[str],
        defaults: Row,
    ) -> None:
        self.key, self.make_rule, self.folds, self.resume, self.defaults = (
            key,
            make_rule,
            folds,
            resume,
            defaults,
        )
        self.net, self.data = Maker(net, key, _NET_TAG), Maker(data, key, _DATA_TAG)
        self.validation = Maker(validation, key, _DATA_TAG)
        makers = {"net": self.net, "data": self.data, "validation": self.validation}
        names_fold = any("fold" in maker.signature.parameters for maker in makers.values())
        columns = with_unstacked_params(settings, self.net)
        self.columns = with_folds(columns, None if folds is None else count(folds), names_fold)
        self.seeds = seeds_of(self.columns)
        self._rule_names, self._watched = rule_names(make_rule, self.columns, makers, watched), watched
        taken = {name for maker in makers.values() for name in maker.names(self.columns)} - {"seed", "fold"}
        if defaults["batch_size"] is None:  # Otherwise a table would show batches that were never made.
            taken.discard("batch_size")
        self.own = {name: self.columns[name] for name in OWN_NAMES if name in self.columns.keys() - taken}
        self.first_net = as_model(self.net(row_of(self.net.columns(self.columns, self.seeds), 0)))
        self._checked: dict[tuple[int, int], tuple[CheckedData, Sources]] = {}
        self.start = as_start(start, len(self), repeats=len(self) // len(next(iter(columns.values()))))
        self._require_one_origin()
        if resume is not None:
            require_same_rows(resume, self.columns)

    def __len__(self) -> int:
        return len(self.seeds)

    @property
    def earlier(self) -> Sweep | None:
        """The sweep to resume or to start from, if there is one."""
        return self.resume or self.start

    def data_columns(self) -> Columns:
        """Return the settings that a member's data depends on."""
        named = self.data.columns(self.columns, self.seeds) | self.validation.columns(
            self.columns, self.seeds
        )
        return named | self._own_columns("fold", "patterns")

    def data_for(self, row: Row) -> tuple[Sources, CheckedData]:
        """Return the sources that a row trains on, and the whole sets that they come from."""
        data, validation = self.data(row), self.validation(row)
        # Rows that differ only in their fold or subset get the very same arrays, which are then kept once.
        checked = {} if is_traced(row) else self._checked
        if (name := (id(data), id(validation))) not in checked:
            sets = CheckedData.of(self.first_net, data, validation)
            checked[name] = sets, sets.sources()
        sets, sources = checked[name]
        patterns = row["patterns"] if "patterns" in self.own else None
        return subsets(self.key, sets.train, sources, self.folds, row.get("fold"), patterns), sets

    def network_columns(self) -> Columns:
        """Return the settings that a member's model depends on."""
        return self.net.columns(self.columns, self.seeds) | self._own_columns("hidden", "slope")

    def columns_for(self, stage: Stage) -> Columns:
        """Return the settings that a stage of making the job depends on."""
        if stage is rule_stage:
            keys = {"key": self.seeds} if wants_key(self.make_rule) else {}
            return keys | {name: self.columns[name] for name in self._rule_names}
        if stage is watcher_stage:
            return {name: self.columns[name] for name in self._watched if name in self.columns}
        columns = self.network_columns() | self._own_columns("init_scale", "batch_size")
        for name in self.own.keys() & {"slope", "init_scale"}:  # As floats, all their values share a trace.
            columns[name] = columns[name].astype(float) if columns[name].dtype.kind in "iu" else columns[name]
        if self.earlier is not None:  # The members of one of its groups have weights of one shape.
            return columns | {_EARLIER_GROUP: self.earlier.part}
        if "params" in self.own:
            starts = self.own["params"]
            is_learner = isinstance(self.first_net, Learner)
            columns["params"] = np.fromiter(map(_floats_hidden, starts), object) if is_learner else starts
        return columns

    def _own_columns(self, *names: str) -> Columns:
        return {name: self.own[name] for name in names if name in self.own}

    def _require_one_origin(self) -> None:
        """Refuse starting weights that come from two places."""
        params, scale = (self.own.get(name, self.defaults[name]) for name in ("params", "init_scale"))
        if self.defaults["params"] is not None and "params" in self.own:
            raise ValueError("The members have their own weights, from the settings: leave out params=.")
        # A sweep that is resumed gets the settings that it began with, whatever they say of weights.
        require_one_origin(params=self.defaults["params"], resume=self.resume, start=self.start)
        if self.resume is None:
            require_one_origin(init_scale=scale, params=params, start=self.start)


@dataclass
class RowArguments:
    """The `Arguments` of one row. Each is made on demand, so the row needs only one stage's settings."""

    rows: Rows
    row: Row

    @cached_property
    def given_model(self) -> Network | Learner:
        return self.rows.net(self.row)

    @property
    def model(self) -> Network | Learner:
        own = {name: value for name, value in self.row.items() if name in self.rows.own}
        return network_for(as_model(self.given_model), own)

    @property
    def shown_model(self) -> Network | Learner | None:
        return None if self.rows.net.is_function else self.rows.first_net

    @property
    def origin(self) -> Origin:
        if (earlier := self.rows.earlier) is not None:
            return Origin(earlier=earlier[np.argmax(earlier.part == self.row[_EARLIER_GROUP])].last_params)
        params = self._setting("params")
        is_hidden = "params" in self.rows.own and isinstance(self.rows.first_net, Learner)
        return Origin(self._setting("init_scale"), _floats_shown(params) if is_hidden else params)

    @property
    def batch_size(self) -> object:
        return self._setting("batch_size")

    @property
    def rule(self) -> Rule:
        make_rule = self.rows.make_rule
        if is_rule(make_rule):
            return make_rule
        if wants_key(make_rule) and "key" not in self.rows.columns:
            return as_rule(
                make_rule(**self.row | {"key": key_for(self.rows.key, self.row["key"], _RULE_TAG)})
            )
        return as_rule(make_rule(**self.row))

    def _setting(self, name: str) -> Any:
        return self.row[name] if name in self.rows.own else self.rows.defaults[name]


@dataclass(frozen=True)
class _NotANumber:
    """Wraps a value so that it is taken neither for a number nor for a pytree."""

    value: object


def _floats_hidden(params: Tree) -> Tree:
    """Hide Python's floats among a learner's parameters, which would be trained if they were traced."""
    return jax.tree.map(lambda a: np.asarray(a) if is_array(a) else _NotANumber(a), unwrap_keys(params))


def _floats_shown(params: Tree) -> Tree:
    return wrap_keys(jax.tree.map(lambda a: a.value if isinstance(a, _NotANumber) else a, params))
