"""Any tree in two parts: the numbers that a compiled program takes, and the form that it is compiled for."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from ncjax.runtime.identity import identity
from ncjax.runtime.varied import Varied
from ncjax.trees import Tree

_NUMBERS = (jax.Array, np.ndarray, np.generic, float, Varied)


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


def freeze(tree: Tree, narrow: bool = True) -> tuple[Frozen, list[Any]]:
    """With `narrow`, Python's and NumPy's numbers get the types that JAX would give them."""
    leaves, structure = jax.tree.flatten(tree)
    others = [None if isinstance(a, _NUMBERS) else a for a in leaves]
    numbers = [_narrowed(a) if narrow else a for a in leaves if isinstance(a, _NUMBERS)]
    return Frozen(structure, others), numbers


def _narrowed(number: Any) -> Any:
    if isinstance(number, Varied):
        return Varied(_narrowed(number.table), number.rows)
    if isinstance(number, jax.Array):
        return number
    return np.asarray(number, jax.dtypes.canonicalize_dtype(np.result_type(number)))
