"""A small η crawls, a large one zig-zags, and momentum smooths. Then the η x α map, and the effect of λ."""

import numpy as np
from common import KEY, command_line, load, panels, save_figure, show

import ncjax as nc

small = command_line(__doc__).parse_args().small
ax = panels(2, 3)

# One weight and one threshold, in a long and narrow valley.
x = np.linspace(0, 4, 20)[:, None]
unit, line, start = nc.Network((1, 1), output="linear"), (x, 0.5 * x - 1), (nc.Layer([[-1.0]], [-2.0]),)
walks = {"eta": [0.002, 0.0155, 0.0155], "alpha": [0, 0, 0.5]}
paths = nc.sweep(
    KEY, unit, nc.momentum, walks, line, epochs=30, params=start, record=lambda check: check.params
)
for panel, run, title in zip(ax, paths, ["A small η crawls", "A large η zig-zags", "Momentum smooths"]):
    nc.plot.trajectory(unit, run.records, line, ax=panel).set_title(title)
show("A line fitted for 30 epochs", paths.to_frame()[["eta", "alpha", "train_error"]])

net, (train, _) = nc.Network((4, 8, 3)), load("iris", (0.7, 0.3))
etas, seeds = np.geomspace(0.001, 30, 6 if small else 32), range(2 if small else 10)
options = dict(epochs=5 if small else 100, batch_size=1)
settings = nc.grid(eta=etas, alpha=[0, 0.3, 0.5, 0.7, 0.9, 0.97, 0.99], seed=seeds)
rates = nc.sweep(KEY, net, nc.momentum, settings, train, **options)
nc.plot.heatmap(rates, "eta", "alpha", "train_error", ax=ax[3]).set_title("Iris: momentum shifts the best η")
best = rates.summary("train_error").drop_duplicates("alpha").sort_values("alpha")
show("Iris: the best η for each α, and its mean last error", best[["alpha", "eta", "mean"]])

settings = nc.grid(eta=etas, slope=[0.25, 0.5, 1, 2, 4, 8], seed=seeds)
slopes = nc.sweep(KEY, net, nc.delta_rule, settings, train, **options)
nc.plot.heatmap(slopes, "eta", "slope", "train_error", ax=ax[4]).set_title("The best η falls as 1/λ²")
best = slopes.summary("train_error").drop_duplicates("slope").sort_values("slope")
show("Iris: the best η for each λ, and its mean last error", best[["slope", "eta", "mean"]])

some = np.isin(rates.settings["eta"], etas[:: len(etas) // 3]) & (rates.settings["alpha"] == 0)
nc.plot.curves(rates[some], log_epochs=True, ax=ax[5]).set_title("Iris, without momentum")
save_figure(dpi=66, colours=128)
