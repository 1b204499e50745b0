"""A linear network of two layers learns one mode after another (Saxe, McClelland and Ganguli 2014)."""

import numpy as np
from common import KEY, THEORY, command_line, panels, save_figure, show

import ncjax as nc

eta, epochs = (0.002, 6000) if command_line(__doc__).parse_args().small else (0.001, 12_000)
s, start, rng = np.array([4.0, 2.0, 1.0, 0.5]), 0.001, np.random.default_rng(0)
u, v, r, x = (np.linalg.qr(rng.normal(size=shape))[0] for shape in [(5, 4), (8, 4), (6, 4), (32, 8)])
x *= np.sqrt(len(x))  # Whitened, so that the input–output correlation is u s vᵀ.
net = nc.Network((8, 6, 5), "linear", "linear", thresholds=False)
balanced = nc.Layer(np.sqrt(start) * r @ v.T, None), nc.Layer(np.sqrt(start) * u @ r.T, None)


def strengths(check):
    modes = u.T @ check.params[1].weights @ check.params[0].weights @ v
    return {f"s = {value:g}": modes[i, i] for i, value in enumerate(s)}


options = dict(epochs=epochs, reduction="mean", params=balanced, record=strengths)
run = nc.train(KEY, net, nc.delta_rule(eta), (x, x @ v * s @ u.T), **options)
g = np.exp(2 * s * eta * run.check_epochs[:, None])
formula, names = s * g / (g - 1 + s / start), [f"s = {value:g}" for value in s]
misses = [np.abs(run.records[name] / curve - 1).max() for name, curve in zip(names, formula.T)]
show(
    f"Each mode against the formula, at η = {eta}", {"mode": names, "largest miss, %": 100 * np.array(misses)}
)

left, right = panels(1, 2)
left.plot(run.check_epochs, formula, **THEORY)[0].set_label("formula")
nc.plot.curves(run, names, log_epochs=True, ax=left)
left.set(title="Strong modes come first", ylabel="strength", yscale="linear", xlim=(0.1 / eta, epochs))
right.plot(run.check_epochs, ((s - formula) ** 2).sum(1) / 2, label="formula", **THEORY)
nc.plot.curves(run, "train_error", log_epochs=True, ax=right)
right.set(title="So the error falls in steps", xlim=(0.1 / eta, epochs), ylim=(0.01, 20))
save_figure()
