"""What the experiments share: their command line, data, tables and figure."""

import argparse
import itertools
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from matplotlib import pyplot
from PIL import Image

import ncjax as nc

KEY = jax.random.key(0)
THEORY = dict(color="black", linestyle=":", zorder=3)
"""How a formula or a published claim is drawn over a measurement."""


def command_line(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--small", action="store_true", help="a quick trial, too small to draw conclusions")
    return parser


def load(name, fractions):
    """One of scikit-learn's bundled data sets, split and standardized."""
    from sklearn import datasets  # It takes a second, which most experiments can save.

    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    return nc.standardize(*nc.split(KEY, nc.dataset(x, labels=y), fractions))


def parity(bits):
    x = np.array(list(itertools.product([0, 1], repeat=bits)))
    return x, x.sum(1) % 2


def each(measure, net, params, data):
    """A measure such as `nc.accuracy`, for every member."""
    return np.asarray(jax.vmap(measure, (None, 0, None))(net, params, data))


def timed(work):
    """The result and the seconds of a second call, which leaves compilation out."""
    work()
    started = time.perf_counter()
    return work(), time.perf_counter() - started


def show(title, table):
    print(
        f"\n{title}\n{pd.DataFrame(table).to_string(index=False, float_format='{:.4g}'.format)}", flush=True
    )


def panels(rows, columns):
    return pyplot.subplots(rows, columns, figsize=(5 * columns, 3.8 * rows), layout="constrained")[1].ravel()


def save_figure(dpi=80, colours=256):
    """With a palette, since the gallery keeps these files."""
    path = Path("figures", Path(sys.argv[0]).stem + ".png").resolve()
    path.parent.mkdir(exist_ok=True)
    pyplot.savefig(path, dpi=dpi)
    picture = Image.open(path).convert("RGB")
    picture.quantize(colours, Image.Quantize.FASTOCTREE).save(path, optimize=True)
    print(f"\nSaved {path}")
