"""The test error peaks at the width that can just fit the training set (Belkin and others 2019)."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from common import KEY, THEORY, command_line, panels, save_figure, show

import ncjax as nc

small = command_line(__doc__).parse_args().small
widths, seeds, epochs = ([2, 8], 2, 10) if small else ([1, 2, 4, 7, 10, 16, 32, 64], 32, 3000)
inputs, patterns = 6, 80


def labelled(key, count, noise):
    """Whether the first input lies in its middle half, which takes two units. `noise` of them are wrong."""
    x = jax.random.normal(key, (count, inputs))
    is_wrong = jnp.arange(count) < noise * count
    return x, jnp.where((jnp.abs(x[:, 0]) < 0.67) ^ is_wrong, 1.0, -1.0)


net, test = nc.Network((inputs, 1, 1), "tanh", "linear"), labelled(KEY, 1000, 0)
settings = nc.grid(hidden=widths, noise=[0.0, 0.1, 0.2], seed=range(seeds))
# Nothing is chosen by it here, so the test set can stand where the validation set would.
options = dict(
    epochs=epochs, check_every=np.geomspace(1, epochs, 12).round(), validation=test, reduction="mean"
)
result = nc.sweep(
    KEY, net, optax.adam(0.01), settings, lambda key, noise: labelled(key, patterns, noise), **options
)

medians = (
    result.to_frame().groupby(["hidden", "noise"])[["train_error", "validation_error", "best_error"]].median()
)
show(f"Medians over {seeds} seeds", medians.reset_index())
ax = panels(1, 3)
titles = {
    "train_error": "Last training error",
    "validation_error": "Last test error",
    "best_error": "Lowest test error, as by early stopping",
}
for panel, (name, title) in zip(ax, titles.items()):
    table = medians[name].unstack().clip(1e-6)
    panel.loglog(table, "o-", label=[f"{noise:.0%} of labels wrong" for noise in table])
    panel.axvline((patterns - 1) / (inputs + 2), label="as many weights as patterns", **THEORY)
    panel.set(title=title, xlabel="hidden units", ylabel="error per pattern")
    panel.set_xticks(widths, map(str, widths))
    panel.tick_params("x", which="minor", bottom=False, labelbottom=False)
for panel in ax[1:]:
    panel.set(yscale="linear", ylim=(0, 1.8))
ax[0].figure.legend(*ax[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
save_figure()
