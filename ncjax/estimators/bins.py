"""This module spreads a measurement over several inputs, so that a small network can learn sharp bends."""

import numpy as np

from ncjax.trees import Array

_STRAIGHT = 2
"""A measurement is left straight within so many standard deviations of its mean."""


class Bins:
    """One measurement's inputs: its standardized value with the tails pulled in, and a ramp for each bin.

    The bins hold about equally many training rows. A bin's ramp is 0 below it, rises along it, and is level
    above it. This is the piecewise-linear encoding of Gorishniy, Rubachev and Babenko (2022).

    Attributes:
        ramps: How many ramps there are. Repeated values merge bins, and a single bin needs no ramp.
    """

    def __init__(self, values: np.ndarray, weights: Array | None, count: int) -> None:
        self._mean = np.average(values, weights=weights)
        self._spread = np.sqrt(np.average((values - self._mean) ** 2, weights=weights)) or 1.0
        # With this method every edge is a training value, and a weight of 2 equals a row that stands twice.
        edges = np.quantile(values, np.linspace(0, 1, count + 1), method="inverted_cdf", weights=weights)
        self._edges = np.unique(edges)
        self.ramps = len(self._edges) - 1 if len(self._edges) > 2 else 0
        # Together the ramps then vary about as much as the value does, however many were asked for.
        self._height = 2 / np.sqrt(count)

    def transform(self, values: np.ndarray) -> np.ndarray:
        """Return the inputs for these values, as `(rows, 1 + ramps)`.

        Outside the training range, each input goes on at its mean slope over that range. An outer bin's own
        slope would not do, since it rests on few rows and may be very steep.
        """
        low, high = self._edges[[0, -1]]
        inside = np.clip(values, low, high)
        slopes = np.diff(self._within_range(np.array([low, high])), axis=0) / ((high - low) or 1)
        return self._within_range(inside) + (values - inside)[:, None] * slopes

    def _within_range(self, values: np.ndarray) -> np.ndarray:
        standardized = (values - self._mean) / self._spread
        straight = np.clip(standardized, -_STRAIGHT, _STRAIGHT)
        starts, widths = self._edges[: self.ramps], np.diff(self._edges)[: self.ramps]
        ramps = self._height * np.clip((values[:, None] - starts) / widths, 0, 1)
        return np.column_stack([straight + np.tanh(standardized - straight), ramps])
