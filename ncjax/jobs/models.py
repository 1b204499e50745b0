"""Checking a user's model, and finding where its starting weights come from."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jax.typing import ArrayLike

from ncjax.arguments import noting, number
from ncjax.batch_learner import BatchLearner
from ncjax.data.sources import narrowed
from ncjax.jobs.batch_trainee import batch_trainee
from ncjax.jobs.data import Sources, pattern_of
from ncjax.jobs.trainees import learner_trainee, network_trainee
from ncjax.learner import Form, Learner, Shapes, Trainee
from ncjax.network.learner import underlying
from ncjax.network.network import Layer, Network, Params, as_params, init
from ncjax.storage import Absent
from ncjax.tracing.functions import TracedFunction
from ncjax.training.job import Init
from ncjax.trees import Tree, is_array, is_finite, is_traced

_MOST = 10**8
"""The limit on a model's weights, and on the activities that a network holds at once."""


def as_model(net: object) -> Network | Learner:
    """Return the model, or raise if it is none. For a learner that was made from a network, return that."""
    if not isinstance(net, Network | Learner):
        raise TypeError(
            f"net must be an nc.Network, such as nc.Network((4, 8, 3)), or an nc.Learner, not {net!r}."
        )
    return underlying(net)


def _require_real(shapes: Shapes) -> None:
    """Refuse complex arrays among the parameters, which look like weights but would not be trained."""
    params = shapes.form.join(*shapes.params)
    arrays = jax.tree.leaves(params[0] if shapes.form.has_state else params)
    if any(
        isinstance(a, jax.ShapeDtypeStruct) and jnp.issubdtype(a.dtype, jnp.complexfloating) for a in arrays
    ):
        raise TypeError(
            "The params hold a complex array, which ncjax cannot train. Keep its real and "
            "imaginary parts as two arrays. If it is a constant, close over it instead."
        )


def traced_model(
    net: Network | Learner,
    given: Network | Learner,
    shapes: Shapes,
    sources: Sources,
    has_labels: bool,
    batch_size: int | None,
) -> Trainee:
    """Return `net` as training takes it. `given` is what the user passed, and says how a network learns."""
    if not 0 < shapes.weight_count <= _MOST:
        raise ValueError(
            f"The params' arrays hold {shapes.weight_count:,} floating-point numbers: give 1 to {_MOST:,}. "
            "Python's own floats are not trained, but jnp.array(0.0) is."
        )
    if isinstance(net, Network):
        return network_trainee(net, given, shapes.dtype, has_labels)
    _require_real(shapes)
    pattern, held_out = pattern_of(sources[0]), pattern_of(sources[1] or sources[0])
    if held_out != pattern:
        raise ValueError(f"validation has patterns of {held_out}, but data of {pattern}: make them alike.")
    described = [jax.tree.map(lambda a: a.shape, entry) for entry in pattern]
    if isinstance(net, BatchLearner):
        with noting(f"A BatchLearner's functions get a batch, here of patterns with the shapes {described}."):
            return batch_trainee(net, shapes, sources, batch_size)
    with noting(f"A Learner's functions get one pattern at a time, here of the shapes {described}."):
        return learner_trainee(net, shapes, pattern)


class Origin(NamedTuple):
    """Where the starting weights come from: random draws of some scale, the user, or an earlier run."""

    init_scale: ArrayLike | None = None
    params: Tree = None
    earlier: Tree = None
    """The weights of a run to resume or start from. Only their types count here: they are put in later."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RandomWeights:
    """The `Init` of a network that has no `init` of the user's."""

    net: Network
    scale: ArrayLike | None

    def __call__(self, key: jax.Array) -> tuple[Params, list[jax.Array]]:
        return init(key, self.net, self.scale), []


def starting_weights(key: jax.Array, net: Network | Learner, origin: Origin) -> tuple[Init, Shapes]:
    """Return the function from a member's key to its starting weights, and their shapes."""
    scale, params, earlier = origin
    if isinstance(net, Learner) and scale is not None:
        raise ValueError("init_scale is for a Network: give a Learner's init the scale.")
    if any(isinstance(leaf, Absent) for leaf in jax.tree.leaves(params)):
        raise ValueError("params comes from a file, which could not hold its functions: load it with like=.")
    begin, shapes = _random_start(key, net, scale) if params is None else _given_start(net, params)
    if earlier is None:
        return begin, shapes
    _require_same_shapes(earlier, shapes)
    earlier = earlier if isinstance(net, Network) else _restructured(earlier, shapes.form)
    old_begin, old_shapes = _given_start(net, earlier, must_be_finite=False)
    # The first is preferred because its program has been compiled already.
    return (begin, shapes) if old_shapes == shapes else (old_begin, old_shapes)


def _random_start(key: jax.Array, net: Network | Learner, scale: ArrayLike | None) -> tuple[Init, Shapes]:
    """Return the model's own way to draw its weights, and their shapes."""
    if isinstance(net, Network) and net.init is None:  # Nothing of the user's, so nothing to trace.
        like = partial(jax.ShapeDtypeStruct, dtype=jnp.result_type(float))
        layers = tuple(Layer(like(s), like(s[:1]) if net.thresholds else None) for s in net.shapes)
        scale = None if scale is None else number("init_scale", scale)
        return RandomWeights(Network(net.sizes, thresholds=net.thresholds), scale), Shapes.of(layers)
    shapes = []

    def begin(key: jax.Array) -> Tree:
        params = init(key, net, scale) if isinstance(net, Network) else _checked_pair(net, net.init(key))
        shapes.append(Shapes.of(params, _has_state(net)))
        return Form.split(params, _has_state(net))[1:]

    with noting("ncjax called the model's init with a random key, for the starting parameters."):
        return TracedFunction.of(begin, key), shapes[0]


def _given_start(net: Network | Learner, params: Tree, must_be_finite: bool = True) -> tuple[Init, Shapes]:
    """Return a function that ignores its key and gives these weights, and their shapes."""
    params = as_params(net, params) if isinstance(net, Network) else _checked_pair(net, params)
    params = jax.tree.map(lambda a: narrowed(a, "params") if is_array(a) else a, params)
    arrays = Form.split(params, _has_state(net))[1:]
    if must_be_finite and not is_traced(params) and not is_finite(arrays[0]):
        raise ValueError("params holds values that are not finite: start from a run that did not diverge.")
    return Partial(_given, arrays), Shapes.of(params, _has_state(net))


def _has_state(net: Network | Learner) -> bool:
    return isinstance(net, Learner) and net.has_state


def _checked_pair(learner: Learner, params: Tree) -> Tree:
    """Return a learner's parameters. With a state they are a pair, whose state is made of arrays."""
    if not learner.has_state:
        return params
    if not isinstance(params, tuple) or len(params) != 2:
        raise ValueError(
            f"With has_state=True, init must return the pair (params, state), and params= must be one too, "
            f"not a {type(params).__name__}."
        )
    return params[0], jax.tree.map(lambda a: a if is_array(a) else jnp.asarray(a), params[1])


def _given(params: Tree, key: jax.Array) -> Tree:
    return params


def _require_same_shapes(earlier: Tree, shapes: Shapes) -> None:
    """Raise unless an earlier run's parameters have the shapes that this model gives its own."""
    found, wanted = (
        [a.shape if is_array(a) else None for a in jax.tree.leaves(params)]
        for params in (earlier, shapes.form.join(*shapes.params))
    )
    if found != wanted:
        raise ValueError(
            f"The run to resume or start from has other parameters than this model: their shapes are "
            f"{list(filter(None, found))}, not {list(filter(None, wanted))}. Pass the same model."
        )


def _restructured(params: Tree, form: Form) -> Tree:
    """Put parameters into a form leaf by leaf, since those from a file have lost their types."""
    return form.join(*form.parts(jax.tree.leaves(params)))


def require_small(net: Network, patterns_at_once: int) -> None:
    """Refuse a huge network. Training holds several copies of its weights and of its activities."""
    units, at_once = sum(net.sizes[1:]), max(16, patterns_at_once)
    if net.weight_count > _MOST or units * at_once > _MOST:
        raise ValueError(
            f"A network of sizes {net.sizes} is too large: it has {net.weight_count:,} weights and {units:,} "
            f"units, and the limits are {_MOST:,} weights and, on this data, {_MOST // at_once:,} units. "
            "Use smaller layers."
        )


def require_one_origin(**options: object) -> None:
    """Refuse more than one of these options, each of which says where the starting weights come from."""
    if len(given := [name for name, value in options.items() if value is not None]) > 1:
        raise ValueError(f"{given[0]} and {given[1]} both decide the starting weights: leave out {given[0]}.")
