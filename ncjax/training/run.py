"""What training returns."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from ncjax.backend.jaxprs import is_traced
from ncjax.data.dataset import Schema
from ncjax.network.model import Model
from ncjax.network.network import Network
from ncjax.storage import stored
from ncjax.training.status import Status, Statuses, tally

_TOO_LARGE = (
    "its steps were likely too large: lower the rate or the temperature, or use nc.standardize. A batch's "
    "errors are summed, so many patterns need a smaller rate, a batch_size or reduction='mean'."
)


@stored
@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Run:
    """The result of training. From a sweep or `vmap`, every array has a leading axis of members.

    Attributes:
        params: The weights at the check with the lowest validation error (training error, without one).
        best_epoch: The epoch of that check.
        best_error: That error, per pattern.
        last_params: The weights when the run ended.
        state: The rule's state then.
        epochs: The number of epochs then.
        train_error: E per pattern at each check. After a stop the last value repeats; after divergence it
            is `inf`.
        validation_error: Likewise, or `None` without a validation set.
        records: What `record` returned at each check, stacked.
        status_code: `status` as an array.
        check_every: The epochs between checks.
        max_epochs: The epochs that were asked for.
        net: The network that was trained.
        schema: The training set's columns, classes and scaling. It and `net` are `None` in a checkpoint, in
            the runs of networks of several shapes, and in a `Run` that was saved in format version 1.
    """

    params: Any
    best_epoch: Any
    best_error: Any
    last_params: Any
    state: Any
    epochs: Any
    train_error: Any
    validation_error: Any
    records: Any
    status_code: Any
    check_every: int = field(metadata={"static": True})
    max_epochs: int = field(metadata={"static": True})
    net: Network | None = None
    schema: Schema | None = None

    def model(self) -> Model:
        """The best weights as a `Model`, which takes raw inputs and gives labels or targets."""
        if is_traced(self.status_code) or np.ndim(self.status_code):
            raise ValueError(
                "model() needs one finished run, outside jit and vmap. Of many, use result.model(i), or "
                "jax.tree.map(lambda a: a[i], runs).model()."
            )
        if self.net is None or self.schema is None:
            raise ValueError(
                "This run does not know its network and data, as it comes from a checkpoint, an old file or "
                "networks of several shapes: use result.model(i), or nc.Model(net, run.params, train)."
            )
        if self.status is Status.DIVERGED:
            raise ValueError("A diverged run makes no model: lower the rate, or use nc.standardize.")
        return Model(replace(self.net), self.params, self.schema)  # Made anew, its slope is a plain float.

    @property
    def status(self) -> Any:
        """A `Status`, or an array that compares equal to them; outside a trace, to their names too."""
        if is_traced(code := self.status_code):
            return code
        return np.asarray(code).view(Statuses) if np.ndim(code) else Status(int(code))

    @property
    def check_epochs(self) -> np.ndarray:
        """The epoch of each check in the histories."""
        return np.minimum(np.arange(self.train_error.shape[-1]) * self.check_every, self.max_epochs)

    @property
    def acceptance_rate(self) -> Any:
        """The share of its proposals that `anneal` or `metropolis` kept; `None` for other rules."""
        states = jax.tree.leaves(self.state, is_leaf=lambda node: hasattr(node, "proposed"))
        if not (states := [state for state in states if hasattr(state, "proposed")]):
            return None
        proposed: Any = sum(state.proposed for state in states)
        return sum(state.accepted for state in states) / proposed.clip(1)

    def __repr__(self) -> str:
        if is_traced(self.status_code) or not isinstance(
            self.status_code, np.ndarray | np.generic | jax.Array
        ):
            return f"Run(best_error={self.best_error}, ...)"
        if np.ndim(self.status_code):
            return f"Run({np.size(self.status_code):,} members: {tally(self.status_code)})"
        watched = "training" if self.validation_error is None else "validation"
        kept = "" if self.acceptance_rate is None else f", {self.acceptance_rate:.0%} of moves kept"
        cause = f"\n{why_stalled(self)}" if self.status is Status.STALLED else ""
        return (
            f"Run({self.status} after {self.epochs} epochs, "
            f"best {watched} error {self.best_error:.4g} at epoch {self.best_epoch}{kept}){cause}"
        )


def described(run: Run, net: Network, schema: Schema) -> Run:
    """The run with what `model` needs. Like its other leaves, the slope is an array that can be indexed."""
    return replace(run, net=jax.tree.map(lambda a: a if is_traced(a) else np.float64(a), net), schema=schema)


def why_stalled(run: Run) -> str:
    """The likely cause, from the shape of one run's history."""
    first, lowest, highest = run.train_error[0], run.train_error.min(), run.train_error.max()
    if lowest < first:
        return f"Its outputs ended saturated at one answer for all patterns, so {_TOO_LARGE}"
    if first == 0:
        return "Its training error was 0 from the start, so there was nothing to learn."
    if highest - first <= 0.001 * abs(first):
        return (
            "Its training error never fell, and hardly moved. It started at a minimum or saturated, or the "
            "rate is too small: try a larger rate, other starting weights, or nc.standardize."
        )
    return f"Its training error never fell below its start. Unless it started at a minimum, {_TOO_LARGE}"
