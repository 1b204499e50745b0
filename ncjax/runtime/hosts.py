"""Sharing work between the hosts of a `jax.distributed` job: a fixed split, and one exchange at the end."""

from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from ncjax.trees import is_array, unwrap_keys, wrap_keys

_MESSAGE_BYTES = 2**26


def share(members: int) -> np.ndarray:
    """This host's members: every n-th, which spreads the costly settings. The last may stand in twice."""
    hosts = jax.process_count()
    return np.minimum(np.arange(-(-members // hosts)) * hosts + jax.process_index(), members - 1)


def copies() -> int:
    """How many times its own share a host holds at the end."""
    return 1 if jax.process_count() == 1 else jax.process_count() + 1


def gather(tree: Any, members: int) -> Any:
    """The arrays of all members, from each host's arrays of its `share`."""
    if jax.process_count() == 1:
        return tree
    tree = jax.tree.map(lambda a: _gather(np.asarray(a))[:members] if is_array(a) else a, unwrap_keys(tree))
    return wrap_keys(tree)


def _gather(own: np.ndarray) -> np.ndarray:
    everyone = np.empty((len(own), jax.process_count(), *own.shape[1:]), own.dtype)
    rows = max(1, _MESSAGE_BYTES // max(1, everyone[0].nbytes))  # It passes through a device's memory.
    for first in range(0, len(own), rows):
        everyone[first : first + rows] = multihost_utils.process_allgather(
            own[first : first + rows]
        ).swapaxes(0, 1)
    return everyone.reshape(len(own) * jax.process_count(), *own.shape[1:])
