"""Any tree in two parts: the numbers that a compiled program takes, and the form that it is compiled for."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import jax
import numpy as np
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from ncjax.backend.trees import Tree
from ncjax.runtime.identity import identity
from ncjax.runtime.lifting import Pinned

_NUMBERS = (jax.Array, np.ndarray, np.number, float)


@dataclass(frozen=True, eq=False)
class Frozen:
    """What is left of a tree without its arrays and floats."""

    structure: PyTreeDef
    others: list[object]
    """The leaves, with `None` in the place of each number."""

    @cached_property
    def identity(self) -> Hashable:
        return identity((self.structure, self.others))

    def thaw(self, numbers: Sequence[ArrayLike]) -> Tree:
        rest = iter(numbers)
        return self.structure.unflatten([next(rest) if a is None else a for a in self.others])


identity.register(Frozen, lambda frozen: frozen.identity)


def freeze(tree: Tree) -> tuple[Frozen, list[ArrayLike]]:
    leaves, structure = jax.tree.flatten(tree, lambda node: isinstance(node, Pinned))
    others = [None if isinstance(a, _NUMBERS) else a for a in leaves]
    return Frozen(structure, others), [a for a in leaves if isinstance(a, _NUMBERS)]
