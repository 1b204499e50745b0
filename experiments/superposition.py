"""Sparse features share dimensions, if a ReLU can clear their interference (Elhage and others 2022)."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from common import KEY, THEORY, command_line, panels, save_figure, show

import ncjax as nc

seeds, epochs = (1, 60) if command_line(__doc__).parse_args().small else (16, 200)
features, dimensions, densities = 20, 5, np.geomspace(1, 0.01, 11)
importance = 0.9 ** np.arange(features)


def autoencoder(output):
    def init(key):
        return 0.1 * jax.random.normal(key, (features, dimensions)), jnp.zeros(features)

    def error(params, x):
        s = params[0] @ (x @ params[0]) + params[1]
        return importance @ ((jax.nn.relu(s) if output == "relu" else s) - x) ** 2

    return nc.Learner(init, error)


def data(density):
    def sample(key):
        size, chance = jax.random.uniform(key, (2, features))
        return (size * (chance < density),)

    return nc.stream(sample, patterns=1024)


def held(check):
    return (jnp.linalg.norm(check.params[0], axis=1) > 0.5).sum()


rule = optax.adam(optax.cosine_decay_schedule(0.01, 16 * epochs))
settings = nc.grid(output=["relu", "linear"], density=densities, seed=range(seeds))
result = nc.sweep(
    KEY, autoencoder, rule, settings, data, epochs=epochs, batch_size=64, check_every=epochs, record=held
)
table = result.summary("records").pivot(index="density", columns="output", values="mean")
show(
    f"Features held in {dimensions} dimensions: the mean number with a vector longer than ½",
    table.reset_index(),
)

ax = panels(1, 3)
ax[0].semilogx(1 / table.index, table, "o-", label=[f"{output} output" for output in table])
ax[0].axhline(dimensions, label="one for each dimension", **THEORY)
ax[0].set(title="Sparser features, more of them held", xlabel="1 / density", ylabel="features held")
ax[0].set(yticks=range(0, features + 1, 5))
ax[0].legend()
for panel, density in zip(ax[1:], densities[[0, 7]]):
    some = result[(settings["output"] == "relu") & (settings["density"] == density)]
    w = some[some.best].last_params[0]
    image = panel.imshow(w @ w.T, cmap="RdBu_r", vmin=-1.2, vmax=1.2)
    ticks = range(0, features, 5)
    panel.set(
        title=f"Density {density:.2g}", xlabel="feature, most important first", xticks=ticks, yticks=ticks
    )
ax[2].figure.colorbar(image, label="product of two features' vectors")
save_figure()
