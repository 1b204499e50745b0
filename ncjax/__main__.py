"""A demonstration on real data: `python -m ncjax`."""

import sys
import time
from pathlib import Path

import jax
import numpy as np

import ncjax as nc
from ncjax.extras import extra


def main() -> None:
    started, key, net = time.perf_counter(), jax.random.key(0), nc.Network((30, 8, 1))
    pyplot, (x, y) = extra("matplotlib.pyplot"), extra("sklearn.datasets").load_breast_cancer(return_X_y=True)
    train, valid, test = nc.standardize(*nc.split(key, nc.dataset(x, labels=y), (0.6, 0.2, 0.2)))
    print(f"Breast cancer: {len(train)} training, {len(valid)} validation and {len(test)} test patterns.")

    def report(title: str, rule: object, settings: dict, batch_size: int | None, patience: int) -> nc.Sweep:
        print(f"\n{title}", flush=True)
        begun, stop = time.perf_counter(), nc.stop.patience(patience)
        result = nc.sweep(
            key, net, rule, settings, train, epochs=200, batch_size=batch_size, validation=valid, stop=stop
        )
        print(result)
        print(
            "Best setting:", ", ".join(f"{name} = {value:.3g}" for name, value in result.best_setting.items())
        )
        print(f"Test accuracy of the best network: {result[result.best].model().score(test):.1%}")
        print(f"Time: {time.perf_counter() - begun:.1f} s, compilation included")
        return result

    rates = nc.grid(eta=np.geomspace(0.001, 10, 32), alpha=[0, 0.3, 0.5, 0.7, 0.9, 0.97], seed=range(10))
    descent = report("Backpropagation with momentum, one pattern at a time", nc.momentum, rates, 1, 20)
    temperatures = nc.grid(temperature=[0.0, 0.1, 0.3, 1.0], seed=range(16))
    annealing = report("Annealing, one weight at a time", nc.anneal, temperatures, None, 50)

    figure, (left, right) = pyplot.subplots(1, 2, figsize=(11, 4.2), layout="constrained")
    nc.plot.heatmap(descent, "eta", "alpha", ax=left).set_title("Backpropagation: validation error")
    nc.plot.curves(annealing, ax=right).set(title="Annealing", ylim=(1e-4, 0.3))
    figure.savefig(path := Path("ncjax-demo.png").resolve())
    print(f"\nSaved a figure to {path}")
    print(
        f"Trained {len(descent) + len(annealing):,} networks; {time.perf_counter() - started:.1f} s in all."
    )


if __name__ == "__main__":
    try:
        main()
    except ImportError as error:
        sys.exit(str(error))
