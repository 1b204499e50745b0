"""Training one network."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ncjax.backend.jaxprs import is_tracing
from ncjax.backend.trees import take
from ncjax.data.dataset import Data, as_dataset
from ncjax.network.coding import warn_if_saturated
from ncjax.network.network import Network, Params
from ncjax.runtime import devices
from ncjax.stop import Check
from ncjax.training.block import Origins
from ncjax.training.cohort import Cohort
from ncjax.training.driver import drive, require_room
from ncjax.training.job import Job, as_rule, make_job
from ncjax.training.resuming import require_resumable, require_same_errors
from ncjax.training.run import Run, described
from ncjax.training.traced import traced_run


def train(
    key: jax.Array,
    net: Network,
    rule: Any,
    data: Data,
    *,
    epochs: int,
    batch_size: int | None = None,
    validation: Data | None = None,
    stop: Any = None,
    check_every: int = 1,
    record: Callable[[Check], Any] | None = None,
    params: Params | None = None,
    resume: Run | None = None,
    init_scale: Any = None,
    shuffle: bool = True,
    reduction: str = "sum",
    progress: bool | None = None,
) -> Run:
    """Train one network. This is a pure function of its arguments, and works under `jit` and `vmap`.

    Args:
        key: Decides the starting weights, the order of presentation and any noise in the rule.
        net: The network's shape.
        rule: Any optax transform, such as `nc.momentum(0.1)`, `nc.anneal()` or `optax.adam(0.01)`.
        data: The training set: a `Dataset`, or a pair `(x, d)`.
        epochs: The most passes through the data, counted from the start of any resumed run.
        batch_size: 1 is pattern learning, and `None` epoch learning. A short last batch is used.
        validation: A held-out set, whose error picks the weights to keep.
        stop: A criterion from `nc.stop`, a function from a `Check` to a boolean, or a list of them.
        check_every: The epochs between checks. There is also one before training and one at the end.
        record: A function from a `Check` to any pytree; `run.records` stacks its results. It is
            traced, as a criterion is: use `jax.numpy`, and `&` and `|` in place of `and` and `or`.
        params: Starting weights, in place of random ones. Training keeps their precision.
        resume: An earlier `Run` to go on from. Criteria are tested afresh, and remember its history.
        init_scale: The starting weights are uniform on ± this; by default on ±1/√fan-in.
        shuffle: Whether each epoch has a new random order.
        reduction: "sum" adds up a batch's errors, and "mean" divides that by its size.
        progress: Whether to show a bar; by default for long work in a terminal or notebook.

    >>> xor = ([[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0])
    >>> net = nc.Network((2, 4, 1))
    >>> run = nc.train(jax.random.key(0), net, nc.momentum(0.5), xor, epochs=2000)
    >>> run.model().predict(xor[0]).round().tolist()
    [0.0, 1.0, 1.0, 0.0]
    """
    as_rule(rule)
    if resume is not None:
        if not isinstance(resume, Run) or np.ndim(resume.epochs):
            raise TypeError("resume must be one network's Run, from nc.train, nc.load(path) or result[i].")
        if params is not None:
            raise ValueError("resume goes on from the run's own weights: leave out params.")
        resume = replace(resume, net=None, schema=None)
    job = make_job(
        key,
        net,
        rule,
        data := as_dataset(data),
        epochs=epochs,
        batch_size=batch_size,
        validation=None if validation is None else as_dataset(validation, "validation"),
        stop=stop,
        check_every=check_every,
        record=record,
        params=params,
        own_params=None if resume is None else resume.last_params,
        init_scale=init_scale,
        shuffle=shuffle,
        reduction=reduction,
    )
    if resume is not None:
        require_resumable(job, resume)
        require_same_errors(job, resume)
    elif job.params is None:
        warn_if_saturated(net, job.train.x, job.init_scale)
    run = traced_run(job, resume) if is_tracing() else _hosted_run(job, resume, progress)
    return described(run, net, data.schema)


def _hosted_run(job: Job, resume: Run | None, progress: bool | None) -> Run:
    cohort = Cohort(job, Origins(previous=take(resume, None)), [devices.default()])
    require_room(cohort.result_bytes)
    drive([cohort], progress)
    return jax.device_put(take(cohort.ledger.run(), 0))
