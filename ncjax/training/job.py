"""All that stays fixed during a run, checked and put in the form that the loop takes."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from ncjax.arguments import number, one_of, random_key, whole_number
from ncjax.backend.jaxprs import is_traced
from ncjax.backend.layout import PIECE
from ncjax.backend.xla import LANES
from ncjax.data.dataset import Dataset
from ncjax.network import coding
from ncjax.network.network import Network, Params, as_params, require_network
from ncjax.rules.rule import Rule
from ncjax.stop import Criterion, as_criteria
from ncjax.training.batches import Patterns

_STATIC = {"static": True}
_MOST_WEIGHTS, _MOST_ACTIVITIES = 10**8, 10**8


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Job:
    key: jax.Array
    net: Network
    rule: Any
    train: Patterns
    validation: Patterns | None
    criteria: tuple[Criterion, ...]
    record: Any
    params: Params | None
    init_scale: Any
    epochs: Any
    batch_size: int = field(metadata=_STATIC)
    check_every: int = field(metadata=_STATIC)
    shuffle: bool = field(metadata=_STATIC)
    reduction: str = field(metadata=_STATIC)

    @property
    def dtype(self) -> Any:
        return self.train.x.dtype

    @property
    def batches(self) -> int:
        """Updates per epoch."""
        return -(-self.train.size // self.batch_size)

    @property
    def shuffles(self) -> bool:
        return self.shuffle and self.batches > 1

    @property
    def checks(self) -> int:
        return self.checks_before(int(self.epochs)) + 1

    def checks_before(self, epoch: Any) -> Any:
        """How many checks precede `epoch`, which is also the number of the first one at or after it."""
        return -(-epoch // self.check_every)


class Own(NamedTuple):
    """What sets members apart, on the leading axis. `None` leaves it to the job."""

    slope: np.ndarray | None = None
    init_scale: np.ndarray | None = None
    rule: list[Any] | None = None
    """The numbers from which `job.rule`, then a function, makes the rule."""


def vary(job: Job, own: Own) -> Job:
    """One member's job."""
    return replace(
        job,
        net=job.net if own.slope is None else replace(job.net, slope=own.slope),
        init_scale=job.init_scale if own.init_scale is None else own.init_scale,
        rule=job.rule if own.rule is None else job.rule(own.rule),
    )


def make_job(
    key: Any,
    net: Network,
    rule: Any,
    data: Dataset,
    *,
    epochs: int,
    batch_size: int | None,
    validation: Dataset | None,
    stop: Any,
    check_every: int,
    record: Any,
    params: Params | None,
    init_scale: Any,
    shuffle: bool,
    reduction: str,
    own_params: Params | None = None,
    prepared: dict[Any, Patterns] | None = None,
) -> Job:
    """`own_params` are weights that a member brings along. Here they only set the precision.

    Jobs that pass the same dict as `prepared` share one copy of each set.
    """
    require_network(net)
    _require_small(net, max(len(data), 0 if validation is None else len(validation)))
    require_one_start(params is not None, init_scale is not None)
    params = None if params is None else starting_weights(net, params)
    if record is not None and not callable(record):
        raise TypeError(f"record must be a function of a Check, such as lambda c: c.params, not {record!r}.")
    if not isinstance(shuffle, bool | np.bool_):
        raise TypeError(f"shuffle must be True or False, not {shuffle!r}.")
    criteria = as_criteria(stop)
    if validation is None and any(criterion.needs_validation for criterion in criteria):
        raise ValueError("generalization_loss, quotient and up watch the validation error: pass validation=.")
    if validation is not None:
        data.schema.require_same(validation.schema, "validation")
    weights = params if own_params is None else as_params(net, own_params)
    dtype = jax.dtypes.canonicalize_dtype(float) if weights is None else weights[0].weights.dtype

    def patterns(data: Dataset, name: str) -> Patterns:
        if prepared is None:
            return _patterns(net, data, dtype, name)
        if (data, dtype) not in prepared:
            prepared[data, dtype] = jax.device_put(_patterns(net, data, dtype, name))
        return prepared[data, dtype]

    return Job(
        random_key(key),
        net,
        rule,
        patterns(data, "data"),
        None if validation is None else patterns(validation, "validation"),
        criteria,
        record,
        params,
        None if init_scale is None else number("init_scale", init_scale),
        np.int32(whole_number("epochs", epochs, 0)),
        len(data) if batch_size is None else min(whole_number("batch_size", batch_size, 1), len(data)),
        whole_number("check_every", check_every, 1),
        bool(shuffle),
        one_of("reduction", reduction, ("sum", "mean")),
    )


def _require_small(net: Network, patterns: int) -> None:
    """Training holds several copies of the weights, and of every unit's activities."""
    units, at_once = sum(net.sizes[1:]), int(np.clip(patterns, LANES, PIECE))
    if net.weight_count > _MOST_WEIGHTS or units * at_once > _MOST_ACTIVITIES:
        raise ValueError(
            f"A network of sizes {net.sizes} is too large: it has {net.weight_count:,} weights and {units:,} "
            f"units, and the limits are {_MOST_WEIGHTS:,} weights and, on this data, "
            f"{_MOST_ACTIVITIES // at_once:,} units. Use smaller layers."
        )


def require_one_start(has_params: bool, has_scale: bool) -> None:
    if has_params and has_scale:
        raise ValueError(
            "init_scale is the size of random weights, which params replaces: pass only one of them."
        )


def starting_weights(net: Network, params: Any) -> Params:
    params = as_params(net, params)
    if not is_traced(params) and not all(np.isfinite(np.asarray(a)).all() for a in jax.tree.leaves(params)):
        raise ValueError("params holds values that are not finite: start from a run that did not diverge.")
    return params


def _patterns(net: Network, data: Dataset, dtype: Any, name: str) -> Patterns:
    x, d = coding.patterns(net, data, dtype, name)
    coding.require_reachable(net, d, name)
    return Patterns.of(x, d)


def is_rule(rule: Any) -> bool:
    return hasattr(rule, "init") and hasattr(rule, "update")


def as_rule(rule: Any) -> Rule:
    if not is_rule(rule):
        raise TypeError(f"A rule is an optax transform, such as nc.momentum(0.1), not {rule!r}.")
    return rule
