"""The delta rule against node and weight perturbation, in a linear layer (Werfel, Xie and Seung 2005)."""

import jax
import numpy as np
import optax
from common import KEY, THEORY, command_line, panels, save_figure, show

import ncjax as nc

seeds = range(16 if command_line(__doc__).parse_args().small else 2000)
n, m, sigma, epochs = 8, 4, 0.001, 20
net, teacher = nc.Network((n, m), output="linear", thresholds=False), jax.random.normal(KEY, (m, n))
ways = {  # Each update multiplies the expected squared distance by 1 − 2η + cη².
    "delta rule": (net, optax.identity(), n + 2),
    "node perturbation": (nc.node_perturbation(net, sigma), optax.identity(), (m + 2) * (n + 2)),
    "weight perturbation": (net, nc.weight_perturbation(sigma=sigma), (m * n + 2) * (n + 2)),
}


def sample(key):
    x = jax.random.normal(key, (n,))
    return x, teacher @ x


def distances(learner, estimate, etas, updates):
    """The mean squared distance from the teacher, as a share of the first, for each rate and check."""

    def rule(eta):
        return optax.chain(estimate, nc.delta_rule(eta))

    def distance(check):
        return ((check.params[0].weights - teacher) ** 2).sum() / (teacher**2).sum()

    options = dict(epochs=epochs, batch_size=1, init_scale=0, record=distance)
    result = nc.sweep(
        KEY, learner, rule, nc.grid(eta=etas, seed=seeds), nc.stream(sample, updates), **options
    )
    return result.runs.records.reshape(len(etas), len(seeds), -1).mean(1)


(left, right), rows = panels(1, 2), []
for name, (learner, estimate, c) in ways.items():
    etas = np.linspace(0.2, 1.8, 9) / c
    measured, t = distances(learner, estimate, etas, c // 10), c // 10 * np.arange(epochs + 1)
    formula = (1 - 2 * etas + c * etas**2)[:, None] ** t
    left.loglog(t[1:], measured[4, 1:], "o", markersize=4, label=f"{name}, c = {c}")
    left.plot(t[1:], formula[4, 1:], **THEORY)
    right.semilogx(etas, measured[:, -1], "o", markersize=4)
    right.plot(etas, formula[:, -1], **THEORY)
    curvature, slope, _ = np.polyfit(etas, measured[:, -1] ** (1 / t[-1]), 2)
    miss = 100 * np.abs(measured[4] / formula[4] - 1).max()
    rows.append(
        {"way": name, "best η": -slope / 2 / curvature, "1/c": 1 / c, "curve's largest miss, %": miss}
    )
show(f"{n} inputs and {m} outputs, {len(seeds)} seeds", rows)
left.plot([], [], label="(1 − 2η + cη²)ᵗ", **THEORY)
left.set(title="Learning at η = 1/c", xlabel="updates, t", ylabel="mean squared distance, relative")
right.set(title="The best rate is 1/c", xlabel="η", ylabel="the same after 2c updates")
left.figure.legend(loc="outside lower center", ncols=4, frameon=False)
save_figure()
