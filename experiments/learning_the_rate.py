"""Gradient descent on η itself, through the whole of training, lands where a sweep finds the best."""

import jax
import jax.numpy as jnp
import numpy as np
from common import KEY, THEORY, command_line, load, panels, save_figure, show

import ncjax as nc

seeds, epochs, steps = (2, 2, 3) if command_line(__doc__).parse_args().small else (16, 20, 60)
net, (train, valid) = nc.Network((4, 8, 3)), load("iris", (0.7, 0.3))
options = dict(epochs=epochs, batch_size=15, validation=valid, check_every=epochs)
settings = nc.grid(eta=np.geomspace(0.003, 10, 120), seed=range(seeds))
table = nc.sweep(KEY, net, nc.delta_rule, settings, train, **options).summary("validation_error")


def outcome(log_eta):
    """The logarithm of what the sweep measures: the mean last validation error of the same seeds."""

    def last(seed):
        key, rule = jax.random.fold_in(KEY, seed), nc.delta_rule(jnp.exp(log_eta))
        return nc.train(key, net, rule, train, **options).validation_error[-1]

    return jnp.log(jax.vmap(last)(jnp.arange(seeds)).mean())


descend, path, errors = jax.jit(jax.vmap(jax.value_and_grad(outcome))), [np.log([0.005, 0.05, 3.0])], []
for step in range(steps):  # By the sign alone, in shrinking steps: the slope spans many powers of ten.
    error, slope = descend(path[-1])
    path.append(path[-1] - 0.5 * 0.93**step * np.sign(np.nan_to_num(slope)))
    errors.append(error)
etas, errors = np.exp(path[:-1]), np.exp(errors)
show("The sweep's best", table[["eta", "mean"]][:3])
show(f"After {steps} steps down the gradient", {"first η": etas[0], "last η": etas[-1], "mean": errors[-1]})

left, right = panels(1, 2)
left.loglog(*table.sort_values("eta")[["eta", "mean"]].to_numpy().T, label="the sweep", **THEORY)
left.plot(etas, errors, "o", markersize=4, label=[f"descent from {eta:.3g}" for eta in etas[0]])
left.set(title=f"Iris after {epochs} epochs", xlabel="η", ylabel="mean last validation error")
right.semilogy(etas)
right.axhline(table.eta[0], **THEORY)
right.set(title="From below, η lands on the sweep's best", xlabel="step down the gradient", ylabel="η")
left.legend()
save_figure()
