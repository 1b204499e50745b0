"""Digests that tell one job from another, across processes."""

from collections.abc import Sequence

import jax
import numpy as np

from ncjax.runtime.frozen import freeze
from ncjax.runtime.identity import digest
from ncjax.training.cohort import Cohort


def fingerprint(cohorts: Sequence[Cohort], rows: list[np.ndarray]) -> dict[str, str]:
    """A digest for each aspect of the job, under the name that a refusal gives it."""
    jobs = [cohort.sealed for cohort in cohorts]
    options = [(j.epochs, j.batch_size, j.check_every, j.shuffle, j.reduction, j.init_scale) for j in jobs]
    aspects = {
        "key": (jobs[0].key, jax.config.jax_threefry_partitionable),  # type: ignore[attr-defined]
        "data": [[(s.x, s.d) for s in (j.train, j.validation) if s is not None] for j in jobs],
        "settings": jax.tree.leaves([rows, [(c.own, c.origins, c.job.params) for c in cohorts]]),
        "epochs or other options": (options, jax.process_count()),
        "network, rule, criteria or record": freeze([(j.net, j.rule, j.criteria, j.record) for j in jobs]),
    }
    return {name: digest(aspect) for name, aspect in aspects.items()}
