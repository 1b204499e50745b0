"""Backpropagation, hill climbing, annealing and the hybrid on parity; small, large and shrinking steps."""

from functools import partial

import numpy as np
import optax
from common import KEY, command_line, panels, parity, save_figure, show, timed

import ncjax as nc

small = command_line(__doc__).parse_args().small
seeds, epochs, sizes = (range(4), 20, [2]) if small else (range(200), 2000, [2, 3, 4])


def hybrid(eta):
    return optax.chain(nc.momentum(eta), nc.metropolis(temperature=0.01))


def solve(bits, rule, settings):
    """A run succeeds once every output is within 0.4 of its target."""
    net, stop = nc.Network((bits, bits, 1)), nc.stop.within(0.4)
    return nc.sweep(KEY, net, rule, nc.grid(**settings, seed=seeds), parity(bits), epochs=epochs, stop=stop)


def at_best_eta(bits, rule):
    summary = solve(bits, rule, {"eta": np.geomspace(0.03, 10, 11)}).summary()
    return {"eta": summary.eta[summary.converged.idxmax()]}


def row(bits, name, rule, settings):
    result, seconds = timed(partial(solve, bits, rule, settings))
    solved = result.runs.status == nc.Status.CONVERGED
    needed = np.median(result.runs.epochs[solved]) if solved.any() else np.nan
    return {
        "bits": bits,
        "method": name,
        "solved": solved.mean(),
        "median epochs": needed,
        "seconds": seconds,
    }


STEPS = {"step": [0.3, 8.0, 8.0], "final_step": [0.3, 8.0, 1.6]}
methods, steps = [], []
for bits in sizes:
    methods += [
        row(bits, "backpropagation, best η", nc.momentum, at_best_eta(bits, nc.momentum)),
        row(bits, "hill climbing", nc.anneal, {"temperature": 0.0}),
        row(bits, "annealing, untuned", nc.anneal, {}),
        row(bits, "hybrid, best η", hybrid, at_best_eta(bits, hybrid)),
    ]
    for name, first, final in zip(["fixed, small", "fixed, large", "shrinking"], *STEPS.values()):
        steps.append(row(bits, name, nc.anneal, {"step": first, "final_step": final}))
show(f"Parity with as many hidden units as bits: {len(seeds)} seeds, {epochs} epochs at most", methods)
show("Annealing's steps", steps)

ax, bits = panels(1, 3), sizes[-1]
nc.plot.curves(solve(bits, nc.anneal, {"temperature": [0.0, 0.02, 0.2]}), ax=ax[0]).set_title(
    f"{bits}-bit parity"
)
model = (solved := solve(2, nc.anneal, {})).model(solved.best)
nc.plot.boundary(model, parity(2), ax=ax[1]).set_title("An annealed solution of XOR")
nc.plot.hinton(model.params, ax=ax[2]).set_title("Its weights")
save_figure()
