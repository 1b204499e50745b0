"""A network's shape, and its parameters."""

import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ncjax.arguments import number, one_of, random_key, whole_number
from ncjax.network.activations import ACTIVATIONS, Activation
from ncjax.network.losses import LOSSES, Loss
from ncjax.storage import stored


@stored
class Layer(NamedTuple):
    """One layer's parameters, `(out, in)` and `(out,)`. Its sums are s = `weights` · x − `thresholds`."""

    weights: Any
    thresholds: Any


Params = tuple[Layer, ...]


@stored
@dataclass(frozen=True)
class Network:
    """The shape of a network, without weights. It is a pytree whose only leaf is `slope`.

    Attributes:
        sizes: The number of inputs, then of units in each layer; `(n, m)` is a single layer.
        activation: For hidden units: "logistic", "tanh", "linear", "softsign", "relu", "step" or an
            `Activation`.
        output: For output units: any of those, or "softmax".
        slope: λ, which scales the sum in every unit but linear ones.
        loss: "squared", "cross_entropy" (for logistic or softmax outputs) or a `Loss`.

    >>> nc.Network((4, 8, 3), activation="tanh").weight_count
    67
    """

    sizes: tuple[int, ...]
    activation: str | Activation = "logistic"
    output: str | Activation = "logistic"
    slope: Any = 1.0
    loss: str | Loss = "squared"

    def __post_init__(self) -> None:
        if not np.iterable(self.sizes) or len(self.sizes) < 2:
            raise ValueError(f"sizes needs inputs and outputs at least, as in (4, 8, 3), not {self.sizes!r}.")
        object.__setattr__(self, "sizes", tuple(whole_number("Each of sizes", n, 1) for n in self.sizes))
        object.__setattr__(self, "slope", number("slope", self.slope, positive=True))
        for name, unit in (("activation", self.activation), ("output", self.output)):
            if not isinstance(unit, Activation):
                one_of(name, unit, ACTIVATIONS)
        if not isinstance(self.loss, Loss):
            one_of("loss", self.loss, LOSSES)
        if any(unit is ACTIVATIONS["softmax"] and n < 2 for unit, n in zip(self.units, self.sizes[1:])):
            raise ValueError("softmax needs two or more outputs. For one, use 'logistic'.")
        if self.activation == "softmax":
            raise ValueError("softmax is for the output layer only: pass output='softmax'.")
        if self.loss == "cross_entropy" and self.output not in ("logistic", "softmax"):
            raise ValueError(f"cross_entropy needs output='logistic' or 'softmax', not {self.output!r}.")

    @classmethod
    def restored(
        cls, sizes: tuple[int, ...], activation: Any, output: Any, slope: Any, loss: Any
    ) -> "Network":
        """Without the checks, since the network in a `Run` of many members has a slope for each."""
        return _unflatten((sizes, activation, output, loss), [slope])

    @property
    def units(self) -> tuple[Activation, ...]:
        """Each layer's activation."""
        names = [self.activation] * (len(self.sizes) - 2) + [self.output]
        return tuple(ACTIVATIONS[name] if isinstance(name, str) else name for name in names)

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """Each layer's `(out, in)`."""
        return [(units, fan_in) for fan_in, units in itertools.pairwise(self.sizes)]

    @property
    def weight_count(self) -> int:
        """The number of weights and thresholds."""
        return sum(units * (fan_in + 1) for units, fan_in in self.shapes)


def _unflatten(form: tuple[Any, ...], leaves: Any) -> Network:
    net = object.__new__(Network)  # JAX puts arbitrary objects in place of leaves, so skip the checks.
    vars(net).update(zip(("sizes", "activation", "output", "loss", "slope"), (*form, *leaves)))
    return net


jax.tree_util.register_pytree_node(
    Network, lambda net: ([net.slope], (net.sizes, net.activation, net.output, net.loss)), _unflatten
)


def init(key: jax.Array, net: Network, scale: Any = None) -> Params:
    """Random parameters, uniform on ±`scale`; by default on ±1/√fan-in.

    >>> params = nc.init(jax.random.key(0), nc.Network((4, 8, 3)))
    >>> [layer.weights.shape for layer in params]
    [(8, 4), (3, 8)]
    """
    require_network(net)
    draws = jax.random.uniform(random_key(key), (net.weight_count,), minval=-1, maxval=1)
    layers = []
    for layer, (_, fan_in) in zip(unravel(net, draws), net.shapes):
        limit = jnp.asarray(1 / math.sqrt(fan_in) if scale is None else number("scale", scale), draws.dtype)
        layers.append(Layer(limit * layer.weights, limit * layer.thresholds))
    return tuple(layers)


def unravel(net: Network, flat: jax.Array) -> Params:
    """The parameters in a vector that holds each layer's weights and then its thresholds."""
    layers = []
    for units, fan_in in net.shapes:
        end = units * fan_in
        layers.append(Layer(flat[:end].reshape(units, fan_in), flat[end : end + units]))
        flat = flat[end + units :]
    return tuple(layers)


def index_ranges(net: Network) -> list[range]:
    """Each layer's places in that vector."""
    ends = itertools.accumulate((units * (fan_in + 1) for units, fan_in in net.shapes), initial=0)
    return [range(*pair) for pair in itertools.pairwise(ends)]


def require_network(net: Any) -> None:
    if not isinstance(net, Network):
        raise TypeError(f"net must be an nc.Network, such as nc.Network((4, 8, 3)), not {net!r}.")


def as_params(net: Network, params: Any) -> Params:
    """`params` as layers of one floating type, after checking that they fit the network."""
    require_network(net)
    if not isinstance(params, tuple | list) or not all(
        isinstance(layer, tuple | list) and len(layer) == 2 for layer in params
    ):
        raise TypeError("params must be a tuple of nc.Layer(weights, thresholds), such as run.params.")
    arrays = [[a if isinstance(a, jax.Array) else np.asarray(a) for a in layer] for layer in params]
    found, expected = [(w.shape, t.shape) for w, t in arrays], [(s, s[:1]) for s in net.shapes]
    if found != expected:
        raise ValueError(
            f"params has the shapes {found}, but a network of sizes {net.sizes} needs {expected}. "
            "A member of a sweep has result[i].params, and the network result.model(i).net."
        )
    floats = [a.dtype for a in jax.tree.leaves(arrays) if jnp.issubdtype(a.dtype, jnp.floating)]
    dtype = jax.dtypes.canonicalize_dtype(np.result_type(np.float32, *floats) if floats else float)
    return tuple(Layer(w.astype(dtype), t.astype(dtype)) for w, t in arrays)
