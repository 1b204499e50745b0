"""The estimators' search is one sweep of one shape, since compiling takes most of a small table's time."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ncjax import stop
from ncjax.arguments import number, whole_number
from ncjax.data.dataset import Dataset
from ncjax.data.folds import Folds, count
from ncjax.network.network import Layer, Network, Params
from ncjax.results.model import Model
from ncjax.results.sweep import Sweep
from ncjax.sweeps.settings import grid
from ncjax.sweeps.sweep import sweep
from ncjax.training.status import Status

type Hidden = int | tuple[int, ...] | list[int | tuple[int, ...]]
"""The units in one hidden layer or in each of several; or a list of these to try."""
type Candidates = float | Sequence[float] | np.ndarray
"""A number, or several to try."""


class Recipe(NamedTuple):
    """The settings to search, and the options to train with. All but the last are estimators' parameters."""

    hidden: Hidden
    learning_rate: Candidates
    weight_decay: Candidates
    batch_size: int | None
    epochs: int
    patience: int
    bins: int
    seeds: int
    first_layer_rate: float
    """The first layer's share of the learning rate."""


# Each recipe has 16 settings, which fill the kernel's vectors. A small table has too few rows to choose the
# first layer's many weights freely, so they move slowly. A large table repays a second layer.
_SMALL = Recipe(
    hidden=32,
    learning_rate=[0.015, 0.04],
    weight_decay=[0.003, 0.05],
    batch_size=32,
    epochs=200,
    patience=15,
    bins=20,
    seeds=1,
    first_layer_rate=1 / 8,
)
_LARGE = Recipe(
    hidden=(32, 16),
    learning_rate=[0.01, 0.03],
    weight_decay=np.geomspace(0.003, 1, 8),
    batch_size=256,
    epochs=200,
    patience=15,
    bins=0,
    seeds=1,
    first_layer_rate=1,
)
_TINY_ROWS, _SMALL_ROWS = 64, 2000
_BIN_DECAYS = [0, 0.05, 0.5, 3]
"""The first lets a network follow every bend in a measurement's effect, and the last all but ignores bins."""


def recipe_for(rows: int, given: dict[str, Any]) -> Recipe:
    """Return the recipe for a table of this length, with those `given` parameters that are not `None`."""
    recipe = _SMALL if rows <= _SMALL_ROWS else _LARGE
    if rows <= _TINY_ROWS:
        # Two batches would gain little, and in a single one a weight of 2 equals a row that stands twice.
        recipe = recipe._replace(batch_size=None)
    return recipe._replace(**{name: given[name] for name in recipe._fields if given.get(name) is not None})


def search(key: jax.Array, net: Network, data: Dataset, folds: Folds, recipe: Recipe, ramps: int) -> Sweep:
    """Sweep the recipe's settings over all folds and seeds. The last `ramps` inputs are those of bins."""
    settings = grid(
        hidden=[recipe.hidden] if isinstance(recipe.hidden, tuple) else recipe.hidden,
        learning_rate=[number("learning_rate", a, positive=True) for a in np.ravel(recipe.learning_rate)],
        weight_decay=[number("weight_decay", a) for a in np.ravel(recipe.weight_decay)],
        **({"bin_decay": _BIN_DECAYS} if ramps else {}),
        seed=range(whole_number("seeds", recipe.seeds, 1) * count(folds)),
    )
    # Each fold has a seed of its own, since folds that start apart make a better ensemble.
    fold_of_seed = {"fold": settings["seed"] % count(folds)}
    return sweep(
        key,
        net,
        _adamw(recipe.first_layer_rate, first_ramp=net.sizes[0] - ramps),
        settings | fold_of_seed,
        data,
        epochs=whole_number("epochs", recipe.epochs, 1),
        batch_size=recipe.batch_size,
        stop=stop.patience(whole_number("patience", recipe.patience, 1)),
        folds=folds,
    )


def _adamw(first_layer_rate: float, first_ramp: int) -> Callable[..., optax.GradientTransformation]:
    """Return a maker of AdamW in which the first layer has its own rate, and the ramps a further decay."""

    def make_rule(
        learning_rate: float, weight_decay: float, bin_decay: float = 0.0
    ) -> optax.GradientTransformation:
        def adjust_first_layer(steps: Any, params: Any) -> Params:
            weights, thresholds = (first_layer_rate * step for step in steps[0])
            is_ramp = jnp.arange(weights.shape[1]) >= first_ramp
            return Layer(weights + bin_decay * is_ramp[None] * params[0].weights, thresholds), *steps[1:]

        return optax.chain(
            # Training ends within a few hundred updates, so the moments have shorter memories than usual.
            # With the usual `eps`, the size of the rows' weights would show once the gradient is small.
            optax.scale_by_adam(b1=0.8, b2=0.99, eps=1e-12),
            optax.stateless(adjust_first_layer),
            optax.add_decayed_weights(weight_decay),
            optax.scale_by_learning_rate(learning_rate),
        )

    return make_rule


def best_ensemble(result: Sweep) -> Model:
    """Return the ensemble of the best quarter of the settings, by the mean of their members' `best_error`.

    Which setting comes first is partly luck, so the mean of several predicts better than the first alone.
    """
    diverged = result.gathered("status_code") == Status.DIVERGED
    errors = np.bincount(result.setting_numbers, np.where(diverged, np.inf, result.gathered("best_error")))
    best = np.argsort(errors, kind="stable")[: math.ceil(len(errors) / 4)]
    members = np.flatnonzero(np.isin(result.setting_numbers, best) & ~diverged)
    # If all of those diverged, `model` looks for other members, or says that there are none.
    return result.model(members if len(members) else None)
