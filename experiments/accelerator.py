"""On whatever device JAX has: results against the CPU's, which must agree, and speed against the recipe."""

import argparse
import contextlib
import sys
import time
from dataclasses import replace

import jax
import numpy as np
from cases import FIXED, contenders
from timing import alternate, machine, table

import ncjax as nc

CASES = [FIXED[i] for i in (0, 1, 3, 5, 7, 8, 9, 12, 13, 17)]
SECONDS, TOLERANCE = 240, 1e-3
"""No case is begun after so long."""


def disagreement(case, mode):
    """The errors' relative difference after an epoch: the median, since rounding can turn a decision."""
    short = replace(case, epochs=1, seeds=4, values=4)
    with mode():
        ours = contenders(short)["sweep"]()
    with jax.default_device(cpu := jax.devices("cpu")[0]):
        return np.median(np.abs(ours / contenders(short, cpu)["sweep"]() - 1))


def row(case, mode, failures):
    if not (difference := disagreement(case, mode)) <= TOLERANCE:
        failures.append(str(case))
    with mode():
        works = {name: work for name, work in contenders(case).items() if name in ("sweep", "one device")}
        alternate(works, 1)
        times = alternate(works, 2)
    return {
        "Work": case,
        "Members": case.members,
        "Against the CPU": f"{difference:.0e}",
        "Recipe, ms": f"{1000 * times['one device'].seconds:.0f}",
        "`sweep`": f"{times['one device'].seconds / times['sweep'].seconds:.1f}×",
    }


def rows(cases, mode, failures):
    started = time.monotonic()
    for case in cases:
        if time.monotonic() - started < SECONDS:
            yield row(case, mode, failures)
        else:
            print(f"No time for {case}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plain", action="store_true", help="on a CPU, run the accelerators' code")
    parser.add_argument("--small", action="store_true", help="a quick trial, too small to draw conclusions")
    args, failures = parser.parse_args(), []
    more = 1 if jax.default_backend() == "cpu" else 16  # An accelerator needs more members to fill it.
    cases = [replace(CASES[0], epochs=2)] if args.small else [replace(c, seeds=more * c.seeds) for c in CASES]
    print(f"{machine()}: {jax.devices()[0].device_kind}")
    table(rows(cases, nc.plain_jax if args.plain else contextlib.nullcontext, failures))
    sys.exit(f"These differ from the CPU by more than {TOLERANCE}: {failures}" if failures else 0)
