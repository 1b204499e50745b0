"""How long a run is, and when its checks are.

A run's clock counts epochs or steps (updates), whichever the user asked for. There is a check before
training, at the times that `check_every` names, and at the end.
"""

from typing import Any, NamedTuple

import numpy as np

from ncjax.arguments import whole_number
from ncjax.trees import array_module

_CHECKS_IN_STEPS = 100
"""A run that is counted in steps has about so many checks by default."""


class Schedule(NamedTuple):
    """A run of `length` epochs or, if `in_steps`, steps; with checks `every` so many, or at those times."""

    every: int | tuple[int, ...]
    length: int
    in_steps: bool = False

    @classmethod
    def of(cls, check_every: Any, epochs: object, steps: object, resumed: Schedule | None = None) -> Schedule:
        """Check the options as the user gave them. By default, a run that is `resumed` keeps its checks."""
        if (epochs is None) == (steps is None):
            raise TypeError("Say how long to train with either epochs= or steps=, and not both.")
        in_steps = epochs is None
        unit = "steps" if in_steps else "epochs"
        length = whole_number(unit, steps if in_steps else epochs, 0)
        if length >= 2**31:
            raise ValueError(f"{unit} must be under {2**31:,}, not {length:,}.")
        if resumed is not None and resumed.in_steps != in_steps:
            raise ValueError(
                f"The run to resume was counted in {resumed.unit}: pass {resumed.unit}=, or begin a new run "
                "from its end with start=."
            )
        if check_every is None:
            default = max(1, round(length / _CHECKS_IN_STEPS)) if in_steps else 1
            return cls(default if resumed is None else resumed.every, length, in_steps)
        if not np.iterable(check_every) or isinstance(check_every, str):
            return cls(whole_number("check_every", check_every, 1), length, in_steps)
        times = list(check_every)
        if any(isinstance(time, float) and not time.is_integer() for time in times):
            raise ValueError(
                f"check_every must list whole {unit}: round them, as np.geomspace(…).round() does."
            )
        listed = {whole_number(f"Each {unit[:-1]} in check_every", time, 0) for time in times}
        return cls(tuple(sorted({0, *listed})), length, in_steps)

    @property
    def unit(self) -> str:
        """What the clock counts: "epochs" or "steps"."""
        return "steps" if self.in_steps else "epochs"

    @property
    def checks(self) -> int:
        """The number of checks in the whole run."""
        return int(self.before(self.length)) + 1

    def before(self, time: Any) -> Any:
        """Return how many checks precede a time, which is also the number of the first at or after it."""
        if isinstance(self.every, int):
            return -(-time // self.every)
        return array_module(time).searchsorted(np.array(self.every), time)

    def at(self, checks: np.ndarray) -> np.ndarray:
        """Return the times of the checks with these numbers."""
        if isinstance(self.every, int):
            return np.minimum(checks.astype(np.int64) * self.every, self.length)
        return np.minimum(np.take([*self.every, self.length], checks, mode="clip"), self.length)
