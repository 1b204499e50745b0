"""A soft committee machine waits on a plateau until its units specialise (Saad and Solla 1995)."""

import jax
import jax.numpy as jnp
import numpy as np
from common import KEY, THEORY, command_line, panels, save_figure, show

import ncjax as nc

seeds, epochs = (6, 600) if command_line(__doc__).parse_args().small else (32, 1000)
n, k, etas, examples = 50, 2, np.array([0.05, 0.1, 0.2, 0.4, 0.8]), 5  # An epoch has 5 for each input.
plateau = k / 6 - k**2 / np.pi * np.arcsin(1 / (2 * k))  # Where all units are alike, for small η.


def committee(w, x):
    return jax.scipy.special.erf(w @ x / np.sqrt(2)).sum()


def data(key):
    """Each seed has its own teacher, with orthonormal weights."""
    teacher = jax.random.orthogonal(key, k, m=n)
    return nc.stream(lambda key: ((x := jax.random.normal(key, (n,))), committee(teacher, x)), examples * n)


student = nc.Learner(
    lambda key: 0.001 * jax.random.normal(key, (k, n)), lambda w, x, d: jnp.square(committee(w, x) - d) / 2
)
settings = nc.grid(eta=etas, seed=range(seeds))
options = dict(epochs=epochs, batch_size=1, stop=nc.stop.target(1e-4))
result = nc.sweep(KEY, student, lambda eta: nc.delta_rule(eta / n), settings, data, **options)

errors = result.runs.train_error.reshape(len(etas), seeds, -1)
is_on = (plateau / 2 < errors) & (errors < 2 * plateau)
lengths = np.median(is_on.sum(2), 1)
heights = [np.median(each[on]) if on.any() else np.nan for each, on in zip(errors, is_on)]
table = {"η": etas, "epochs": lengths, "η × epochs": etas * lengths, "height": heights, "theory": plateau}
show("The plateau: the error is within a factor of 2 of the theory's. Medians over seeds", table)

left, right = panels(1, 2)
left.axhline(plateau, label="plateau in theory", **THEORY)
nc.plot.curves(result, "train_error", log_epochs=True, ax=left)
left.set(title="Online learning, each seed with its own teacher", ylabel="generalisation error")
right.loglog(etas, lengths, "o", label="measured")
right.plot(etas, lengths[0] * etas[0] / etas, label="1/η, through the first point", **THEORY)
right.set(title="The plateau's length goes as 1/η", xlabel="η", ylabel="epochs on the plateau")
right.set_xticks(etas, map(str, etas))
right.tick_params("x", which="minor", labelbottom=False)
right.legend()
save_figure()
