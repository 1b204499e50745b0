"""How near three jobs come to the processor's limit, by a count of their arithmetic and their stores."""

import argparse
import itertools
from dataclasses import replace

import jax
import numpy as np
from cases import FIXED, contenders
from jax import lax
from timing import alternate, machine, table

import ncjax as nc

LOGISTIC = 14
"""The multiplications in one logistic function with its slope. Its other operations use other units."""
MEMBERS, CHAINS = 256, (6, 12)
"""One of these numbers of chains fills the registers, whether a kernel takes one vector of members or two."""


def best_seconds(work):
    work()
    return alternate({"work": work}, 5)["work"].seconds


def peak(rounds, count):
    """The multiply-adds a second of a loop that has nothing else, in so many independent chains."""

    def chains(x, factor):
        def step(_, xs):
            for _ in range(4):
                xs = [each * factor + factor for each in xs]
            return xs

        return sum(lax.fori_loop(0, rounds, step, list(x)))

    run = jax.jit(nc.vmap(chains, (0, None), strict=True))
    x = np.linspace(0, 1, MEMBERS * count, dtype="f4").reshape(MEMBERS, count)
    return 4 * rounds * x.size / best_seconds(lambda: run(x, np.float32(0.5)))


def counts(case):
    """The multiplications, each perhaps with an addition, and the stores that the equations cannot avoid."""
    layers, units = [a * b for a, b in itertools.pairwise(case.sizes)], sum(case.sizes[1:])
    if case.rule == "anneal":  # A move below redoes one hidden unit and every output; one above, an output.
        share = (layers[0] + case.sizes[1]) / case.weights
        redone = share * (1 + case.sizes[-1]) + (1 - share)
        return case.members * case.epochs * case.moves * case.patterns * redone * (2 + LOGISTIC), 0
    forward = sum(layers) + LOGISTIC * units
    backward, updates = sum(layers[1:]) + 3 * units + sum(layers), 1 / case.batch
    each = 2 * forward + backward + 2 * case.weights * updates  # The epoch's check is a second forward pass.
    patterns = case.members * case.epochs * case.patterns
    return patterns * each, patterns * (2 * units + 2 * case.weights * updates)


def row(case, rounds):
    rate, (arithmetic, stores) = max(peak(rounds, count) for count in CHAINS), counts(case)
    seconds = best_seconds(contenders(case)["jit(vmap(train))"])
    limits = arithmetic / rate, 2 * stores / rate  # A core stores one vector while it multiplies two.
    return {
        "Work": case,
        "Peak, 10⁹ a second": f"{rate / 1e9:.0f}",
        "Arithmetic, ms": f"{1000 * limits[0]:.0f}",
        "Stores, ms": f"{1000 * limits[1]:.0f}",
        "Measured, ms": f"{1000 * seconds:.0f}",
        "Share of the limit": f"{max(limits) / seconds:.0%}",
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a quick trial, too small to draw conclusions")
    print(machine())
    if parser.parse_args().small:
        table([row(replace(FIXED[3], epochs=1), 100)])
    else:
        table(row(FIXED[i], 400_000) for i in (3, 5, 11))
