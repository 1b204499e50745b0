"""PROBEN1, sonar and the MONK's problems: our results beside the published ones.

docs/published.md says where to get the files, and how the protocols differ.
"""

import argparse
import re
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from common import KEY, each, panels, save_figure, show

import ncjax as nc

# Hidden layers; then the test set's squared error percentage and classification error, each with its sd.
PROBEN1 = {
    "cancer1": ((4, 2), 1.32, 0.13, 1.38, 0.49),
    "card1": ((32,), 10.35, 0.29, 14.05, 1.03),
    "diabetes1": ((32,), 16.99, 0.91, 24.10, 1.91),
    "glass1": ((16, 8), 9.24, 0.32, 32.70, 5.34),
    "heart1": ((32,), 14.19, 0.64, 19.72, 0.96),
    "thyroid1": ((16, 8), 1.28, 0.12, 2.38, 0.35),
    "building1": ((16,), 1.36, 0.63, np.nan, np.nan),
}
SONAR = {0: 73.1, 2: 85.7, 3: 87.6, 6: 89.3, 12: 90.4, 24: 89.2}
MONKS = {1: (3, 100), 2: (2, 100), 3: (4, 93.5)}


def read_proben1(path):
    lines = path.read_text("utf-8-sig").strip().splitlines()
    header = {name.strip(): int(value) for name, value in (line.split("=") for line in lines[:7])}
    sizes = [header[f"{part}_examples"] for part in ("training", "validation", "test")]
    inputs, table = header["bool_in"] + header["real_in"], np.loadtxt(lines[7:])
    if table.shape != (shape := (sum(sizes), inputs + header["bool_out"] + header["real_out"])):
        raise ValueError(f"its header promises a table of {shape}, but it has {table.shape}")
    return [nc.dataset(part[:, :inputs], part[:, inputs:]) for part in np.split(table, np.cumsum(sizes)[:2])]


def read_sonar(path):
    """The returns, and which of them are marked for training."""
    records = re.findall(r"(\*?)C[MR]\d+:\s*\{([^}]*)\}", path.read_text("utf-8-sig"))
    if len(records) != (count := 111 if path.suffix == ".mines" else 97):
        raise ValueError(f"it should hold {count} records, not {len(records)}")
    return np.array([numbers.split() for _, numbers in records], float), np.array(
        [bool(mark) for mark, _ in records]
    )


def read_monks(path):
    table = np.loadtxt(path, int, usecols=range(7), encoding="utf-8-sig")
    if len(table) < 122:
        raise ValueError(f"it has only {len(table)} rows")
    one_hot = [table[:, [i]] == np.arange(1, count + 1) for i, count in enumerate((3, 3, 2, 3, 4, 2), 1)]
    return nc.dataset(np.hstack(one_hot), labels=table[:, 0])


def read(reader, path):
    try:
        return reader(path)
    except (OSError, ValueError, KeyError) as error:
        sys.exit(f"Cannot read {path}: {error}. It must be the file as published; see docs/published.md.")


def proben1(folder, ax):
    for name, (hidden, error, error_sd, wrong, wrong_sd) in PROBEN1.items():
        train, valid, test = read(read_proben1, folder / f"{name}.dt")
        net = nc.Network((train.x.shape[1], *hidden, train.d.shape[1]), "softsign", "linear")
        stop = [nc.stop.generalization_loss(5, strip=1), nc.stop.progress(0.1, strip=2)]
        options = dict(epochs=3000, check_every=5, validation=valid, stop=stop, init_scale=0.01)
        result = nc.sweep(KEY, net, nc.rprop(0.0125, min_step=0), {"seed": range(60)}, train, **options)
        ours = 200 * np.median(each(nc.error, net, result.runs.params, test)) / test.d.size
        missed = (
            np.nan
            if np.isnan(wrong)
            else 100 - 100 * np.median(each(nc.accuracy, net, result.runs.params, test))
        )
        if name == "diabetes1":
            nc.plot.curves(result, ax=ax).set_title(name)
        squared = {"squared error %": ours, "published": error, "sds off": (ours - error) / error_sd}
        yield {
            "set": name,
            **squared,
            "wrong %": missed,
            "published ": wrong,
            "sds off ": (missed - wrong) / wrong_sd,
        }


def sonar(folder, ax):
    (mines, marked_mines), (rocks, marked_rocks) = (
        read(read_sonar, folder / f"sonar.{k}") for k in ("mines", "rocks")
    )
    data = nc.dataset(np.vstack([mines, rocks]), labels=["mine"] * len(mines) + ["rock"] * len(rocks))
    marked = np.r_[marked_mines, marked_rocks]

    def miss(y, d):
        return jnp.where(abs(y - d) < 0.2, 0, y - d)

    net = nc.Network((60, 2), loss=nc.Loss(lambda y, d: miss(y, d) ** 2 / 2, miss))
    settings, options = (
        nc.grid(hidden=list(SONAR), seed=range(10)),
        dict(epochs=300, batch_size=1, init_scale=0.3),
    )
    result = nc.sweep(KEY, net, nc.delta_rule(2), settings, data[marked], **options)
    nc.plot.curves(result, ax=ax).set(title="sonar", ylim=(1e-4, 1))
    for hidden, published in SONAR.items():
        part = result[settings["hidden"] == hidden]
        ours = each(nc.accuracy, part.model(0).net, part.runs.last_params, data[~marked])
        yield {
            "hidden": hidden,
            "test accuracy %": 100 * ours.mean(),
            "sd": 100 * ours.std(),
            "published": published,
        }


def monks(folder):
    for number, (hidden, expected) in MONKS.items():
        train, test = (read(read_monks, folder / f"monks-{number}.{part}") for part in ("train", "test"))
        net = nc.Network((17, hidden, 1))
        runs = nc.sweep(KEY, net, nc.momentum(0.1), {"seed": range(20)}, train, epochs=500, batch_size=1).runs
        ours = 100 * np.median(each(nc.accuracy, net, runs.params, test))
        yield {"problem": number, "hidden": hidden, "test accuracy %": ours, "expected": expected}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder with proben1/, sonar/ and monks/")
    data, ax = parser.parse_args().data, panels(1, 2)
    show("PROBEN1: medians of 60 runs on the test set", proben1(data / "proben1", ax[0]))
    show("Sonar: means of 10 runs", sonar(data / "sonar", ax[1]))
    show("The MONK's problems: medians of 20 runs", monks(data / "monks"))
    save_figure()
