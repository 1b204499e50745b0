"""How a job is laid out on the hardware: one small rule, from the sizes of its arrays."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from ncjax.backend.products import FUSED, MATRIX, PLAIN, Products
from ncjax.backend.xla import LANES, SHORTEST_LOOP
from ncjax.kernel.vmap import options

PIECE = 2048
"""The most patterns that pass through a network at once, which bounds the memory of its activities."""

_CROWD = 20
"""From this many members on, the fewest lanes beat taking the members one at a time."""


def is_tuned(platform: str) -> bool:
    return platform == "cpu" and not options.value.plain


@jax.tree_util.register_static
@dataclass(frozen=True)
class Layout:
    """The default is the plain layout: matrix products in ordinary loops."""

    width: int
    """The most members that run side by side."""
    tuned: bool = False
    fused_updates: bool = False
    """The loop over batches is one kernel, with a member in each vector lane."""
    fused_checks: bool = False
    """So is the loop over epochs, checks included."""
    incremental: bool = False
    """Annealing updates cached sums."""

    @property
    def update_products(self) -> Products:
        return self._products(self.fused_updates)

    @property
    def check_products(self) -> Products:
        return self._products(self.fused_checks)

    def _products(self, fused: bool) -> Products:
        return FUSED if fused else MATRIX if self.tuned else PLAIN

    def places(self, patterns: int) -> int:
        """The size to which a batch is filled: the matrix library takes twice as long over a ragged one."""
        is_ragged = self.tuned and not self.fused_updates and patterns > 4
        return -(-patterns // LANES) * LANES if is_ragged else patterns

    def width_for(self, members: int, workers: int = 1) -> int:
        """The width that gives each worker equally many blocks, with the fewest places to spare."""
        width = even_share(members, workers, self.width)
        if not self.fused_updates or self.width == 1:
            return width
        return 1 if members < workers * _CROWD else max(-(-width // LANES) * LANES, SHORTEST_LOOP)


def even_share(items: int, workers: int, most: int) -> int:
    """The size, up to `most`, that cuts `items` into equally many shares for each worker."""
    return -(-items // (-(-items // (most * workers)) * workers))


class Shape(NamedTuple):
    """What the choice of layout depends on."""

    sizes: tuple[int, ...]
    weights: int
    patterns: int
    batch: int
    anneals: bool
    bytes: int
    """Roughly, the working memory of one member."""


def choose(shape: Shape, members: int, memory: int, tuned: bool, traced: bool = False) -> Layout:
    """The layout for a worker with `members` to train in `memory` bytes, perhaps `traced` by a user's `jit`.

    On a CPU, an update too small for the matrix library is fused into one kernel. If there is a crowd of
    small networks, they go side by side in vector lanes; otherwise one at a time. Larger updates are matrix
    products, over as many members as the cache holds. Checks are fused too if they are small.
    """
    sizes, weights, patterns, batch, anneals, size = shape
    fit = max(1, memory // (4 * size))
    if not tuned:
        return Layout(fit)
    units, work = sum(sizes[1:]), weights * batch
    crowd, tiny_set = members >= _CROWD, patterns * units <= 1000
    lanes = int(
        np.clip(2**13 // (weights + patterns * units * tiny_set) // LANES * LANES, SHORTEST_LOOP, 256)
    )
    if anneals and crowd and weights <= 300 and work <= 4000:
        return Layout(lanes, True, True, tiny_set)
    if anneals:
        return Layout(1, True, work <= 20_000, weights * patterns <= 20_000, incremental=True)
    # Lanes fetch their patterns one number at a time, which limits the batch.
    if crowd and weights <= 2000 and (batch <= np.clip(200 // sizes[0], 4, 32) or tiny_set):
        return Layout(lanes, True, True, tiny_set)
    most = 20_000 if batch == patterns else 300_000
    if batch <= 8 or (not crowd and batch * members <= 256 and work * members <= most):
        return Layout(1, True, True, weights * patterns <= 100_000)
    # XLA spreads a wide block over the cores. A sweep has its own threads, and keeps its blocks in the cache.
    footprint = units * min(batch, PIECE) + (2 * weights if batch < 32 else weights // 2)
    return Layout(min(fit, 128 if traced else int(np.clip(2**19 // footprint, 16, 128))), True)
