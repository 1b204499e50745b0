"""Which settings and members did best."""

import numpy as np

from ncjax.sweeps.settings import Columns
from ncjax.training.status import Status


class Ranking:
    """`setting` numbers each member's setting from 0: members share one if only seed and fold differ.

    After `halving`, settings rank first by the `rung` that their members reached.
    """

    def __init__(
        self,
        setting: np.ndarray,
        values: np.ndarray,
        status: np.ndarray,
        rung: np.ndarray | None,
        descending: bool = False,
    ) -> None:
        self.setting, self._values, self._status = setting, values, status
        self._diverged, self._counts = status == Status.DIVERGED, np.bincount(setting)
        self._scores = np.where(self._diverged, np.inf, -values if descending else values)
        finite = np.where(self._diverged, 0, self._scores)
        lost = self._mean(self._diverged)
        reached = np.zeros_like(lost) if rung is None else self._mean(rung)
        self.settings = np.lexsort((self._mean(finite), lost, -reached, lost == 1))
        """Best first. Divergence is infinitely bad, and among settings that have it, less is better."""
        self.places = np.argsort(self.settings)[setting]
        """That of each member's setting."""

    def members(self, by_setting: bool) -> np.ndarray:
        """Those that did not diverge, best first, or with the best settings' members first."""
        if self._diverged.all():
            raise ValueError(
                "Every member diverged, so none is best: lower the rates, or use nc.standardize."
            )
        order = np.lexsort((self._scores, self.places) if by_setting else (self._scores,))
        return order[~self._diverged[order]]

    def examples(self) -> np.ndarray:
        """A member of each setting, best setting first."""
        return np.unique(self.setting, return_index=True)[1][self.settings]

    def statistics(self, epochs: np.ndarray, lost: float) -> Columns:
        """A row for each setting, best first. `lost` stands for the value of a member that diverged."""
        mean = self._mean(values := np.where(self._diverged, lost, self._values))
        with np.errstate(invalid="ignore"):
            spread = np.sqrt(self._mean((values - mean[self.setting]) ** 2))
        table = {
            "mean": mean,
            "std": spread,
            "converged": self._mean(self._status == Status.CONVERGED),
            "diverged": self._mean(self._diverged),
            "epochs": self._median(epochs),
            "members": self._counts,
        }
        return {name: column[self.settings] for name, column in table.items()}

    def _mean(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.setting, values) / self._counts

    def _median(self, values: np.ndarray) -> np.ndarray:
        ordered = values[np.lexsort((values, self.setting))].astype(float)
        starts = np.cumsum(self._counts) - self._counts
        return (ordered[starts + (self._counts - 1) // 2] + ordered[starts + self._counts // 2]) / 2
