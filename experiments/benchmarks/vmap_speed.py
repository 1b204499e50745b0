"""`nc.vmap` beside `jax.vmap` on every core. Ratios above 1 favour ncjax. Names choose among the jobs."""

import argparse
import statistics
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import small_models
import textbook_jobs as jobs
from jax import lax
from textbook_jobs import normal
from timing import alternate, in_a_fresh_process, machine, once, table

import ncjax as nc

TEXTBOOK = {
    "2-2-1, 4 patterns, epoch learning, 64 × 64": partial(jobs.descent, (2, 2, 1), 4, 64, 64, 2000, 4),
    "4-8-3, 120, pattern learning, 16 × 64": partial(jobs.descent, (4, 8, 3), 120, 16, 64, 80, 1),
    "4-8-3, 120, pattern learning, 256 × 1": partial(jobs.descent, (4, 8, 3), 120, 256, 1, 100, 1),
    "30-16-1, 448, pattern learning, 4 × 64": partial(jobs.descent, (30, 16, 1), 448, 4, 64, 20, 1),
    "30-16-1, 448, pattern learning, alone": partial(jobs.descent, (30, 16, 1), 448, 1, 1, 400, 1),
    "30-16-1, 448, batches of 32, 4 × 64": partial(jobs.descent, (30, 16, 1), 448, 4, 64, 60, 32),
    "30-16-1, 448, epoch learning, 4 × 64": partial(jobs.descent, (30, 16, 1), 448, 4, 64, 100, 448),
    "64-32-10, 1408, batches of 32, 4 × 16": partial(jobs.descent, (64, 32, 10), 1408, 4, 16, 20, 32),
    "4-8-3, 128, annealing, 32 × 8": partial(jobs.annealing, (4, 8, 3), 128, 32, 8, 30),
    "30-16-1, 448, annealing, 8 × 4": partial(jobs.annealing, (30, 16, 1), 448, 8, 4, 6),
    "30-16-1, 448, annealing, alone": partial(jobs.annealing, (30, 16, 1), 448, 1, 1, 60),
    "64-32-10, 1408, annealing, 4 × 2": partial(jobs.annealing, (64, 32, 10), 1408, 4, 2, 1),
    "Tied autoencoder, Adam, 256": jobs.superposition,
    "Recurrent network, Adam, 256": jobs.recurrent,
    "Flax model with layer norm, AdamW, 256": jobs.flax_model,
    "Gradient of the final error by η, 2048": jobs.meta_gradient,
}


def seeded(model, members=256):
    return lambda _, key: ((), model(key)), (), jax.random.split(jobs.KEY, members), None


def plain(function, shared, own):
    return lambda a, b: ((), function(a, b)), normal(*shared), normal(*own), None


def chain(x, w):
    return lax.scan(lambda h, _: (jnp.tanh(h @ w / len(w) ** 0.5), None), x, length=20)[0].sum()


def iterated(operation, size, members=512):
    """A loop that applies an operation to a symmetric matrix, which then changes with the result."""

    def one(_, a):
        def step(x, _):
            return jnp.tanh(operation(definite + jnp.diag(x * x), x)), None

        definite = a @ a.T / size + jnp.eye(size)
        return (), lax.scan(step, a[0], length=max(2, 4000 // size**2))[0].sum()

    return one, (), normal(members, size, size), None


OPERATIONS = {
    "solve": lambda a, x: jnp.linalg.solve(a, x + 1),
    "cholesky": lambda a, x: jnp.linalg.cholesky(a) @ x,
    "qr": lambda a, x: jnp.linalg.qr(a)[0] @ x,
    "eigvalsh": lambda a, x: jnp.linalg.eigvalsh(a) / 4,
    "eigh": lambda a, x: jnp.linalg.eigh(a)[1][-1] ** 2,
    "svd": lambda a, x: jnp.linalg.svd(a)[0][0] ** 2,
}
MATRICES = {
    f"`{name}` of {size} × {size}": partial(iterated, operation, size)
    for name, operation in OPERATIONS.items()
    for size in (3, 8, 16, 32)
}
MODELS = {model.__name__: partial(seeded, model) for model in small_models.MODELS}


def repeated(function):
    return lambda _, x: lax.scan(lambda y, _: (jnp.tanh(function(y)) + x, None), x, length=200)[0]


UNSUITED = {
    "A loop of FFTs of 64, 512": partial(
        plain, repeated(lambda y: jnp.fft.irfft(jnp.fft.rfft(y) / 2)), (), (512, 64)
    ),
    "A loop in float16, 512": partial(plain, repeated(lambda y: jnp.sin(y.astype("f2"))), (), (512, 64)),
    "A loop of Bessel functions, 64": partial(plain, repeated(jax.scipy.special.i0e), (), (64, 64)),
    "Products of 64 × 64, 64 members": partial(plain, chain, (64, 64), (64, 64, 64)),
    "Products of 512 × 512, 2 members": partial(plain, chain, (512, 512), (2, 512, 512)),
    "Products of 256 × 256, alone": partial(plain, chain, (256, 256), (1, 256, 256)),
    "One shared 512 × 512 layer, 4096": partial(plain, lambda w, x: jnp.tanh(w @ x), (512, 512), (4096, 512)),
    "One shared 32 × 32 layer, 65536": partial(plain, lambda w, x: jnp.tanh(w @ x), (32, 32), (65536, 32)),
    "One addition, a million members": partial(plain, jnp.add, (), (2**20,)),
    "One addition of long rows, 64": partial(plain, jnp.add, (2**16,), (64, 2**16)),
    "Softmax of 1000, 2048": partial(plain, lambda a, b: jax.nn.softmax(a * b), (), (2048, 1000)),
    "Sorting 4,000, 8": partial(plain, lambda _, b: jnp.sort(b), (), (8, 4000)),
    "Matrix times vector of 300, 64": partial(plain, lambda x, w: w @ x, (300,), (64, 300, 300)),
    "Sorting 20,000, 8": partial(plain, lambda _, b: jnp.sort(b), (), (8, 20_000)),
    "Transposing 512 × 512, 16": partial(plain, lambda _, b: b.T, (), (16, 512, 512)),
}


def on_every_core(one, shared, own):
    """`jax.vmap`, with an equal share of the members on each device."""
    members = len(jax.tree.leaves(own)[0])
    devices = jax.devices()[:members]
    rows = np.array_split(np.arange(members), len(devices))
    shares = [
        jax.device_put((shared, jax.tree.map(lambda a, r=r: a[r], own)), d) for r, d in zip(rows, devices)
    ]
    run, pool = jax.jit(jax.vmap(one, (None, 0))), ThreadPoolExecutor(len(devices))
    return lambda: list(pool.map(lambda share: jax.block_until_ready(run(*share))[1], shares))


def measure(name, rounds):
    one, shared, own, rival = (TEXTBOOK | MODELS | MATRICES | UNSUITED)[name]()
    inputs = jax.device_put((shared, own))
    for vmap in (nc.vmap, jax.vmap):  # What each does once in a process is left out.
        jax.jit(vmap(jnp.add))(jnp.ones(64), jnp.ones(64))
    jax.make_jaxpr(one)(shared, jax.tree.map(lambda a: a[0], own))
    compiled, compiling = {}, {}
    for vmap in (nc.vmap, jax.vmap):
        fresh = jax.jit(vmap(lambda *a: one(*a), (None, 0)))
        compiling[vmap] = once(lambda: compiled.update({vmap: fresh.lower(*inputs).compile()}) or 0).seconds  # noqa: B023
    works = {"ours": lambda: jax.block_until_ready(compiled[nc.vmap](*inputs))[1]}
    works["theirs"] = rival or on_every_core(one, shared, own)
    if name in UNSUITED:  # XLA shares large operations out by itself.
        works["one device"] = lambda: jax.block_until_ready(compiled[jax.vmap](*inputs))[1]
    means = [np.mean(work()) for work in works.values()]
    timed = {label: lambda work=work: work() is None for label, work in works.items()}
    times = alternate(timed, rounds * (5 if name in UNSUITED else 1))
    return times.pop("ours").seconds, min(times.values()).seconds, list(compiling.values()), means


def rows(names, rounds, ratios):
    for name in names:
        ours, theirs, compiling, means = in_a_fresh_process(measure, name, rounds)
        ratios.append(theirs / ours)
        yield {
            "Job": name,
            "Plain JAX, ms": f"{1000 * theirs:.3g}",
            "`nc.vmap`": f"{theirs / ours:.1f}×",
            "Compiling, s": "{:.2f} / {:.2f}".format(*compiling),
            "Results": "{:.3g} / {:.3g}".format(*means),
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--small", action="store_true", help="a quick trial")
    arguments = parser.parse_args()
    print(machine())
    wanted = ["2-2-1", "q_learning"] if arguments.small else arguments.names or [""]
    for group in (TEXTBOOK, MODELS, MATRICES, UNSUITED):
        ratios = []
        table(rows([n for n in group if any(w in n for w in wanted)], 1 if arguments.small else 3, ratios))
        if ratios:
            print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.1f}×")
