"""Modular addition is learned by heart first, and understood much later (Power and others 2022)."""

import jax
import numpy as np
import optax
from common import KEY, THEORY, command_line, panels, save_figure, show

import ncjax as nc

small = command_line(__doc__).parse_args().small
p, hidden, seeds, epochs = (5, 4, 1, 10) if small else (17, 48, 4, 4000)
fractions, decays = [0.5, 0.6, 0.7, 0.8], [0.0, 0.1, 0.3, 1.0]
pairs = np.indices((p, p)).reshape(2, -1).T
table = nc.dataset(pairs, labels=pairs.sum(1) % p)


def init(key):
    return tuple(jax.random.normal(key, (3, p, hidden)) / np.sqrt(p))


def outputs(w, pair):
    """Two layers, with one-hot inputs and squaring units (Gromov 2023)."""
    a, b = pair.astype(int)
    return w[2] @ (w[0][a] + w[1][b]) ** 2


def squared(w, pair, answer):
    return ((outputs(w, pair) - jax.nn.one_hot(answer, p)) ** 2).sum() / 2


def mistakes(check):
    def is_wrong(pair, answer):
        return outputs(check.params, pair).argmax() != answer

    return {"training": check.data.mean(is_wrong), "held out": check.validation.mean(is_wrong)}


def part(i):
    return lambda key, fraction: nc.split(key, table, (fraction, 1 - fraction))[i]


learner = nc.Learner(init, squared)
settings = nc.grid(fraction=fractions, weight_decay=decays, learning_rate=0.01, seed=range(seeds))
options = dict(epochs=epochs, check_every=np.geomspace(1, epochs, 60).round(), reduction="mean")
result = nc.sweep(
    KEY, learner, optax.adamw, settings, part(0), validation=part(1), record=mistakes, **options
)


def first_epoch(errors):
    """With at most 5% of the answers wrong; NaN for never."""
    return np.where((errors <= 0.05).any(1), result.runs.check_epochs[(errors <= 0.05).argmax(1)], np.nan)


frame = result.to_frame().assign(
    epochs_to_fit=first_epoch(result.runs.records["training"]),
    epochs_to_generalise=first_epoch(result.runs.records["held out"]),
)
names = ["epochs_to_fit", "epochs_to_generalise", "held out"]
show(
    f"Addition modulo {p}",
    frame.groupby(["fraction", "weight_decay"])[names].mean(skipna=False).reset_index(),
)

ax = panels(1, 3)
is_shown = frame.fraction == fractions[1]
ax[0].axvline(frame.epochs_to_fit[is_shown].median(), label="fitted", **THEORY)
nc.plot.curves(result[is_shown], ["training", "held out"], ax=ax[0])
ax[0].set(
    title=f"On {fractions[1]:.0%}: a fit first, the rule later",
    ylabel="share of answers wrong",
    yscale="linear",
)
nc.plot.heatmap(result, "fraction", "weight_decay", "held out", ax=ax[1]).set_title(
    "Held-out answers wrong at the end"
)
nc.plot.heatmap(result, "fraction", "weight_decay", frame.epochs_to_generalise, ax=ax[2])
ax[2].set_title("Decay and data hasten it; white: not all seeds")
save_figure()
