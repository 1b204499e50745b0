"""How a cohort's members are dealt into calls of one shape. Who shares a call changes nobody's result."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ncjax.runtime.varied import Varied
from ncjax.storage import stored

SHARED, BY_ROW, OWN = range(3)
"""A number is the same for all members, for those in one row of a call, or for none."""

_WORTH_A_CALL, _LONGEST_EPOCH = 2**26, 2**28
"""In weights × patterns × members × epochs, of which a core does some 10¹⁰ a second."""
_LANES, _MOST, _HISTORY_BYTES = 16, 1024, 2**23


@stored
class Plan(NamedTuple):
    """A call takes `rows` × `width` members, and holds the readings of `capacity` checks.

    The members of a row have one seed and one set of data, so they share their order and their batches.
    """

    rows: int
    width: int
    capacity: int
    kinds: tuple[int, ...]
    """For each of the job's numbers."""
    is_wide: bool = False
    """Whether the members train inside a wider network, whose program other cohorts share."""


def families(numbers: Sequence[Any], seeds: np.ndarray) -> np.ndarray:
    """A number for each member, equal for those that have the same seed and the same large arrays."""
    family = np.unique(seeds, return_inverse=True)[1]
    large = {id(a.rows): a.rows for a in numbers if isinstance(a, Varied) and a.table[0].size > 16}
    for rows in large.values():
        family = np.unique(family * (rows.max() + 1) + rows, return_inverse=True)[1]
    return family


def plan(
    numbers: Sequence[Any],
    family: np.ndarray,
    work: float,
    ample: int,
    most: int,
    reading: int,
    cores: int,
    stops: bool,
) -> Plan:
    """The plan for so many CPU `cores` or, with none, an accelerator.

    With `ample` members to a call the host's part counts for little, and none has more than `most`.
    `work` is one member's in an epoch, and `reading` its bytes at a check. If a member `stops` on its
    own, rows are one vector wide, so that a seed's last few members leave little of a call empty.
    """
    counts, worthwhile = np.bincount(family), np.clip(_WORTH_A_CALL / 16 / work, _LANES * cores, _MOST)
    worthwhile = max(worthwhile, min(ample, _LONGEST_EPOCH / work, 16 * _MOST))
    wanted = int(max(1, min(most, worthwhile) if cores else most))
    width = _even_share(int(np.median(counts)), min(wanted, _LANES) if stops else wanted)
    if width < 4 or width * np.sum(-(-counts // width)) > 1.5 * len(family):
        width = 1
    rows = _even_share(int(np.sum(-(-counts // width))), max(1, wanted // width))
    capacity = np.clip(8 * _WORTH_A_CALL / (work * rows * width), 128, 2**14)
    capacity = min(capacity, max(2, _HISTORY_BYTES // (rows * width * reading)))
    return Plan(rows, width, int(capacity), tuple(kind_of(a, family) for a in numbers))


def _even_share(items: int, most: int) -> int:
    """The size, up to `most`, that cuts `items` evenly. Of several shares, each fills whole vectors."""
    size = -(-items // -(-items // most))
    return size if size == items or most < _LANES else min(-(-size // _LANES) * _LANES, most)


def kind_of(number: Any, family: np.ndarray) -> int:
    if not isinstance(number, Varied):
        return SHARED
    typical = np.empty(family.max() + 1, number.rows.dtype)
    typical[family] = number.rows
    return BY_ROW if (typical[family] == number.rows).all() else OWN


def calls(plan: Plan, members: np.ndarray, family: np.ndarray) -> np.ndarray:
    """Member numbers, `(calls, rows, width)`. A spare place has `~i`, for a member i of its row."""
    if plan.width > 1:
        members = members[np.argsort(family[members], kind="stable")]
    kin = family[members] if plan.width > 1 else np.arange(len(members))
    _, firsts, counts = np.unique(kin, return_index=True, return_counts=True)
    each = -(-counts // plan.width)
    owner = np.repeat(np.arange(len(counts)), each)
    row_in_family = np.arange(len(owner)) - (np.cumsum(each) - each)[owner]
    places = row_in_family[:, None] * plan.width + np.arange(plan.width)
    rows = members[firsts[owner, None] + np.minimum(places, counts[owner, None] - 1)]
    rows = np.where(places < counts[owner, None], rows, ~rows)
    spare = np.full((-len(rows) % plan.rows, plan.width), ~rows[-1, 0])
    return np.concatenate([rows, spare]).reshape(-1, plan.rows, plan.width)


def occupants(places: np.ndarray) -> np.ndarray:
    return np.where(places < 0, ~places, places)
