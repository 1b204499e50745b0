"""Making a `Job` from the arguments of `train`, or of one row of a sweep.

A job is made in stages, since each needs the shapes that the earlier ones found. `assemble` takes them for
one row. A sweep takes the same stages, each for the distinct values of the settings that it reads.
"""

from collections.abc import Callable, Mapping
from copy import replace
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import jax
import numpy as np

from ncjax.arguments import whole_number
from ncjax.data.sources import Source, Stream
from ncjax.jobs.models import Origin, require_small, starting_weights, traced_model
from ncjax.jobs.options import TrainOptions
from ncjax.jobs.rules import TracedRule, traced_rule
from ncjax.jobs.watchers import traced_watchers
from ncjax.kernel.vmap import kernel_is_expected
from ncjax.learner import Learner, Shapes, Trainee
from ncjax.network.network import Network
from ncjax.rules.rule import Rule
from ncjax.stop import Check, Criterion
from ncjax.training.job import Init, Job
from ncjax.trees import Tree

_PIECE = 2048
"""The patterns in a piece of a long batch."""
_KERNEL_PIECES = {5_000: 32, 200_000: 96}
"""For up to so many weights, a kernel takes pieces so short that their activities stay in the cache."""


class Arguments(Protocol):
    """The arguments that can differ between the rows of a sweep, apart from the data."""

    @property
    def given_model(self) -> Network | Learner:
        """The model as the user gave it."""

    @property
    def model(self) -> Network | Learner:
        """The model to train: a network with the row's layers and slope, or the user's own learner."""

    @property
    def shown_model(self) -> Network | Learner | None:
        """The model that a `Check` shows, if the trainee has none to show."""

    @property
    def row(self) -> Mapping[str, object]:
        """The settings, of which a criterion or `record` gets those that it names."""

    @property
    def origin(self) -> Origin:
        """Where the starting weights come from."""

    @property
    def batch_size(self) -> object:
        """The batch size, not yet checked."""

    @property
    def rule(self) -> Rule:
        """The rule as the user gave it."""


class Parts(NamedTuple):
    """What the stages have made so far. A field is `None` until its stage has run."""

    train: Source
    validation: Source | None
    has_labels: bool
    init: Init | None = None
    trainee: Trainee | None = None
    shapes: Shapes | None = None
    batch_size: int | None = None
    rule: Rule | TracedRule | None = None
    criteria: tuple[Criterion, ...] = ()
    record: Callable[[Check], Tree] | None = None


@dataclass(frozen=True)
class Draft:
    """A job that is being made."""

    key: jax.Array
    options: TrainOptions
    parts: Parts

    @property
    def shapes(self) -> Shapes:
        """The shapes of the parameters, which are known after the model's stage."""
        assert self.parts.shapes is not None
        return self.parts.shapes

    def job(self) -> Job:
        """Return the job as far as it has been made, which is possible after the model's stage."""
        parts, options = self.parts, self.options
        assert parts.init is not None and parts.trainee is not None and parts.batch_size is not None
        return Job(
            key=self.key,
            seed=None,
            init=parts.init,
            trainee=parts.trainee,
            rule=parts.rule,
            train=parts.train,
            validation=parts.validation,
            criteria=parts.criteria,
            record=parts.record,
            length=np.int32(options.schedule.length),
            horizon=np.int32(options.schedule.length),
            in_steps=options.schedule.in_steps,
            batch_size=parts.batch_size,
            piece=_piece(self.shapes.weight_count, options.strict),
            checks_every_tick=options.schedule.every == 1,
            shuffle=options.shuffle,
            reduction=options.reduction,
            dtype=self.shapes.dtype,
        )

    def adding(self, parts: NewParts) -> Draft:
        """Return the draft with what a stage has made."""
        return replace(self, parts=self.parts._replace(**parts))


type NewParts = dict[str, Tree]
"""Some fields of `Parts`, by name."""
type Stage = Callable[[Arguments, Draft], NewParts]


def model_stage(arguments: Arguments, draft: Draft) -> NewParts:
    """Trace the model's functions, and settle the shapes of its parameters and its batches."""
    net, (train, validation, has_labels) = arguments.model, draft.parts[:3]
    if isinstance(net, Network):
        require_small(net, patterns_at_once=min(max(len(train), len(validation or ())), _PIECE))
    init, shapes = starting_weights(draft.key, net, arguments.origin)
    asked = None if arguments.batch_size is None else whole_number("batch_size", arguments.batch_size, 1)
    batch_size = _batch_size(asked, train)
    trainee = traced_model(net, arguments.given_model, shapes, (train, validation), has_labels, asked)
    return {"init": init, "trainee": trainee, "shapes": shapes, "batch_size": batch_size}


def rule_stage(arguments: Arguments, draft: Draft) -> NewParts:
    """Turn the rule into a pytree whose leaves are its numbers, such as η."""
    return {"rule": traced_rule(draft.job(), draft.shapes, arguments.rule)}


def watcher_stage(arguments: Arguments, draft: Draft) -> NewParts:
    """Trace the functions that look at a `Check`: the user's criteria, and `record`."""
    criteria, record = draft.options.criteria, draft.options.record
    if draft.parts.validation is None and any(criterion.needs_validation for criterion in criteria):
        raise ValueError("generalization_loss, quotient and up watch the validation error: pass validation=.")
    criteria, record = traced_watchers(
        draft.job(), draft.shapes, criteria, record, arguments.shown_model, arguments.row
    )
    return {"criteria": criteria, "record": record}


STAGES: tuple[Stage, ...] = (model_stage, rule_stage, watcher_stage)


def assemble(arguments: Arguments, draft: Draft) -> Draft:
    """Take a draft that has only its data through all the stages."""
    for stage in STAGES:
        draft = draft.adding(stage(arguments, draft))
    return draft


def _batch_size(asked: int | None, train: Source) -> int:
    size = asked or len(train)
    if isinstance(train, Stream) and size > len(train):
        raise ValueError(
            f"batch_size={size} is more than the stream's {len(train)} patterns an epoch: "
            f"use nc.stream(sample, patterns={size}) or more, or a smaller batch."
        )
    return min(size, len(train))


def _piece(weights: int, strict: bool) -> int:
    """Return how many patterns of a long batch pass through the model at a time."""
    if not kernel_is_expected(strict):
        return _PIECE
    return next((piece for most, piece in _KERNEL_PIECES.items() if weights <= most), _PIECE)
