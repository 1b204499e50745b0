"""The runs of a sweep's parts as one `Run`, with the members on its leading axis."""

from collections.abc import Hashable
from copy import replace
from dataclasses import fields
from typing import NoReturn

import jax
import numpy as np

from ncjax.results.run import Run
from ncjax.trees import Tree, is_array, unwrap_keys, wrap_keys
lazy from ncjax.results.sweep import Sweep


def merged_run(sweep: Sweep) -> Run:
    """Stack every field that has one shape for all members. Any other field raises when it is read."""
    merged = _stacked_descriptions(sweep)
    if len(sweep.parts) == 1:
        return replace(sweep.parts[0], **merged)
    merged |= {name: getattr(sweep.parts[0], name) for name in ("check_every", "max_epochs", "max_steps")}
    if any(run.steps is None for run in sweep.parts):  # Some members come from an old file.
        merged |= dict.fromkeys(["steps", "best_step", "steps_per_epoch"])
    for name in [field.name for field in fields(Run) if field.name not in merged]:
        values = [unwrap_keys(getattr(run, name)) for run in sweep.parts]
        if len(set(map(_form, values))) == 1:
            merged[name] = wrap_keys(jax.tree.map(sweep.in_member_order, *values))
    if len(merged) == len(fields(Run)):
        return Run(**merged)
    ragged = object.__new__(_RaggedRun)
    vars(ragged).update(merged, rates=sweep.acceptance_rates())
    return ragged


def _stacked_descriptions(sweep: Sweep) -> dict[str, Tree]:
    """Return the members' `net` and `schema`, stacked as `vmap` would, in views that take no memory."""
    are_shared = sweep.net is not None and not any(
        isinstance(a, np.ndarray) for a in (sweep.net, sweep.schema)
    )
    firsts = np.unique(sweep.part, return_index=True)[1]
    if not are_shared or len({jax.tree.structure(sweep.network(i)) for i in firsts}) > 1:
        return {"net": None, "schema": None}

    def slopes(first: float) -> np.ndarray:
        return np.broadcast_to(np.asarray(sweep.network_settings.get("slope", first), float), len(sweep))

    return {
        "net": jax.tree.map(slopes, sweep.network(0)),
        "schema": jax.tree.map(lambda a: np.broadcast_to(a, (len(sweep), *a.shape)), sweep.schema),
    }


def _form(tree: Tree) -> Hashable:
    """Return a key that is equal for trees that can be stacked."""
    return jax.tree.structure(tree), *(a.shape[1:] if is_array(a) else a for a in jax.tree.leaves(tree))


class _RaggedRun(Run):
    """The runs of members of different shapes. It lacks the fields that cannot be stacked."""

    rates: np.ndarray | None

    def __getattr__(self, name: str) -> NoReturn:
        if name in Run.__dataclass_fields__:
            raise ValueError(
                f"The members' {name} differ in shape, or in a part that is no array, so they cannot be "
                f"stacked: use result[i].{name}."
            )
        raise AttributeError(name)

    @property
    def acceptance_rate(self) -> np.ndarray | None:
        return self.rates
