"""Fixed random feedback learns, since the weights align with it (Lillicrap and others 2016; Nøkland 2016)."""

import jax
import jax.numpy as jnp
import numpy as np
from common import KEY, THEORY, command_line, panels, save_figure, show

import ncjax as nc

seeds, epochs = (2, 4) if command_line(__doc__).parse_args().small else (64, 1000)
rng = np.random.default_rng(0)
x = rng.normal(size=(64, 6))
data = x, 1 / (1 + np.exp(-x @ rng.normal(size=(6, 3))))
net = nc.Network((6, 10, 10, 3), "tanh")  # With one hidden layer, direct feedback is the same as plain.
options = dict(epochs=epochs, batch_size=4, check_every=np.geomspace(1, epochs, 31).round())


def aligned(key, direct):
    """A run with its own feedback, which records each hidden layer's angle to backpropagation's update."""
    learner = nc.feedback_alignment(key, net, direct)

    def angles(check):
        each = jax.vmap(learner.gradient, (None, 0, 0))(check.params, *data)
        pairs = [(a.weights.sum(0), b.weights) for a, b in zip(each, nc.backprop(net, check.params, data))]
        cosines = [jnp.vdot(a, b) / jnp.linalg.norm(a) / jnp.linalg.norm(b) for a, b in pairs[:2]]
        return {f"layer {i}": jnp.degrees(jnp.arccos(cosine)) for i, cosine in enumerate(cosines, 1)}

    return nc.train(key, learner, rule, data, record=angles, **options)


rule, keys, ax, rows = nc.delta_rule(0.2), jax.random.split(KEY, seeds), panels(1, 3), []
ways = {
    "backpropagation": jax.vmap(lambda key: nc.train(key, net, rule, data, **options))(keys),
    "plain feedback": jax.vmap(lambda key: aligned(key, direct=False))(keys),
    "direct feedback": jax.vmap(lambda key: aligned(key, direct=True))(keys),
}
errors = {name: np.median(runs.train_error, 0) for name, runs in ways.items()}
show(f"Median errors after {epochs} epochs", {name: error[-1:] for name, error in errors.items()})
for name, runs in ways.items():
    ax[0].loglog(runs.check_epochs[1:], errors[name][1:], label=name)
ax[0].set(title="Random feedback learns", xlabel="epoch", ylabel="training error per pattern")
ax[0].legend()
for panel, (name, runs) in zip(ax[1:], list(ways.items())[1:]):
    for layer, degrees in runs.records.items():
        first, last = np.median(degrees, 0)[[0, -1]]
        rows.append({"way": name, "layer": layer, "first": first, "last": last})
    panel.axhline(90, label="claim: from 90°, it falls", **THEORY)
    nc.plot.curves(runs, list(runs.records), ax=panel)
    panel.set(title=name.capitalize(), ylabel="angle to backpropagation, °", ylim=(0, 120))
show("The median angle to backpropagation's update, in degrees", rows)
save_figure()
