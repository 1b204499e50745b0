"""All that stays fixed during one member's run."""

from collections.abc import Callable
from copy import replace
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from ncjax.data.sources import Source, Stream, Table
from ncjax.learner import Trainee
from ncjax.noise import Noise
from ncjax.stop import Check, Criterion
from ncjax.trees import STATIC, Tree, map_nodes

type Count = np.integer | jax.Array
"""A whole number that may change without a new compilation."""
type Init = Callable[[jax.Array], tuple[Tree, list[jax.Array]]]
"""From a key to the weights to train, and any arrays that are just carried along."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Job:
    """A pytree of numbers, its functions included, so that members can differ in any of them.

    Attributes:
        seed: In a sweep, what is folded into the key.
        length: The time on the member's clock at which the run ends.
        horizon: The time over which a rule spreads its schedule. In a rung of halving it exceeds `length`.
        in_steps: Whether the clock counts steps, and not epochs.
        piece: A batch of more than twice so many patterns passes through the trainee in such pieces.
        shares: The cores that share each batch. If there are several, only the passes are kernels.
        checks_every_tick: Whether there is a check at every time on the clock.
        dtype: The type of the errors.
        shares_moves: Whether an annealer's noise may come from `key`, so that a seed's chains draw it once.
        rule_noise: Inside the loop, the rule's random numbers, if it draws once for each update.
    """

    key: jax.Array
    seed: Any
    init: Init
    trainee: Trainee
    rule: Any
    train: Source
    validation: Source | None
    criteria: tuple[Criterion, ...]
    record: Callable[[Check], Tree] | None
    length: Count
    horizon: Count
    in_steps: bool = field(metadata=STATIC)
    batch_size: int = field(metadata=STATIC)
    piece: int = field(metadata=STATIC)
    checks_every_tick: bool = field(metadata=STATIC)
    shuffle: bool = field(metadata=STATIC)
    reduction: str = field(metadata=STATIC)
    dtype: np.dtype = field(metadata=STATIC)
    shares: int = field(default=1, metadata=STATIC)
    shares_moves: bool = field(default=True, metadata=STATIC)
    rule_noise: Noise | None = None

    def with_gathered_tables(self) -> Job:
        """Return the job with the rows of any fold or subset copied out, ready to be indexed by batch."""
        train, validation = map_nodes(Table.gathered, (self.train, self.validation), Table)
        return replace(self, train=train, validation=validation)

    @property
    def batches(self) -> Any:
        """The number of updates in an epoch."""
        return -(-self.train.size // self.batch_size)

    @property
    def learns_by_epoch(self) -> bool:
        """Whether a batch is the whole training set."""
        return self.batch_size >= len(self.train)

    @property
    def drifts(self) -> bool:
        """Whether the patterns of a stream depend on the number of updates so far."""
        return any(isinstance(source, Stream) and source.drifts for source in (self.train, self.validation))

    @property
    def errors_depend_on_step(self) -> bool:
        """Whether the same weights can have other errors at another time."""
        return self.drifts or getattr(self.trainee, "reads_step", False)

    def steps_at(self, time: Any) -> Any:
        """Return the updates that have been made by a time on the clock."""
        return time if self.in_steps else time * self.batches

    def epochs_at(self, time: Any) -> Any:
        """Return the whole epochs that have been made by a time on the clock."""
        return time // self.batches if self.in_steps else time
