"""ncjax beside the recipe, the fastest thing a user would otherwise write. Ratios above 1 favour ncjax."""

import argparse
import itertools
from dataclasses import replace
from functools import partial
from statistics import geometric_mean

import jax
import jax.numpy as jnp
import optax
import recipe
from cases import FIXED, KEY, Case, contenders, drawn
from timing import alternate, in_a_fresh_process, machine, once, problem, table

import ncjax as nc

INTERFACES = ("sweep", "train", "jit(vmap(train))", "nc.vmap")
GROUPS = {
    "Gradient rules, under 2,000 weights": lambda c: (
        not c.learner and c.rule != "anneal" and c.weights < 2000
    ),
    "Annealing": lambda c: c.rule == "anneal",
    "Own learners, under 2,000 weights": lambda c: c.learner not in (None, "fourier") and c.weights < 2000,
    "Anything else": lambda c: c.rule != "anneal" and c.weights >= 2000 and c.learner != "fourier",
    "Left to XLA": lambda c: c.learner == "fourier",
}


def measure(case, rounds):
    works = contenders(case)
    firsts = {name: once(work).seconds for name, work in works.items()}
    times = alternate(works, rounds)
    return times, {name: firsts[name] - times[name].seconds for name in works}


def rows(cases, rounds, ratios):
    for case in cases:
        times, waits = in_a_fresh_process(measure, case, rounds)
        theirs = min(times["every core"], times["one device"])
        ratios[case] = ratio = {
            name: theirs.seconds / times[name].seconds for name in INTERFACES if name in times
        }
        target = f"{case.target}×" + " (missed)" * (ratio["sweep"] < case.target) if case.target else None
        yield {
            "Work": case,
            "Seeds × settings, epochs": f"{case.seeds} × {case.values}, {case.epochs}",
            "Recipe, ms": f"{1000 * theirs.seconds:.0f}",
            **({"Target": target} if target else {}),
            **{f"`{name}`": f"{ratio[name]:.1f}×" if name in ratio else "" for name in INTERFACES},
            "Compiling, s": f"{waits['one device']:.1f} / {waits['sweep']:.1f}",
            "Errors": f"{theirs.value:.3g} / {times['sweep'].value:.3g}",
        }


def summary(ratios):
    for group, belongs in GROUPS.items():
        if found := [ratio for case, ratio in ratios.items() if belongs(case)]:
            columns = {name: [ratio[name] for ratio in found] for name in INTERFACES if name != "train"}
            yield {"Geometric mean (lowest)": f"{group}: {len(found)} cases"} | {
                f"`{name}`": f"{geometric_mean(each):.1f}× ({min(each):.1f}×)"
                for name, each in columns.items()
            }


def own_loop(rounds):
    """ncjax's rules against their optax counterparts, in one and the same loop."""
    pairs = {
        "delta_rule": (nc.delta_rule, optax.sgd),
        "momentum": (nc.momentum, recipe.momentum),
    }
    pairs["rprop"] = nc.rprop, optax.rprop
    for (name, makers), (sizes, members) in itertools.product(
        pairs.items(), [((4, 8, 3), 1024), ((256, 256, 10), 4)]
    ):
        data, keys = problem(sizes, 8), jax.random.split(jax.random.key(0), members)

        def loop(make, key, eta, sizes=sizes, data=data):
            def step(carry, _):
                change, state = rule.update(jax.grad(recipe.error)(carry[0], *data), carry[1], carry[0])
                return (optax.apply_updates(carry[0], change), state), None

            rule, params = make(eta), recipe.init(key, sizes)
            return recipe.error(jax.lax.scan(step, (params, rule.init(params)), length=300)[0][0], *data)

        works = {
            make: partial(jax.jit(jax.vmap(partial(loop, make))), keys, jnp.full(members, 0.01))
            for make in makers
        }
        alternate(works, 1)
        ours, theirs = (each.seconds for each in alternate(works, 3 * rounds).values())
        yield {
            "Rule": f"`{name}`",
            "Networks": f"{members} of {'-'.join(map(str, sizes))}",
            "Against optax": f"{theirs / ours:.2f}×",
        }


def meta_gradient(rounds):
    """The gradient of the final error by η, for 2,048 networks that learn pattern by pattern."""
    case = Case((4, 8, 1), 64, "momentum", 1, 32, 64, 4)
    net, data, options = nc.Network(case.sizes), case.data(), dict(epochs=4, batch_size=1, init_scale=0.5)

    def by_eta(final):
        return lambda data, key, eta: ((), jax.grad(final, 2)(data, key, eta))

    plain = by_eta(lambda *args: case.recipe()(*args)[1])
    ours = by_eta(
        lambda data, key, eta: nc.train(key, net, nc.momentum(eta), data, **options).train_error[-1]
    )
    grid = jax.device_put((data, jax.random.split(KEY, case.seeds), case.settings()))
    works = {
        "Recipe": recipe.on_every_core(plain, data, case.seeds, case.settings()),
        "`jit(vmap(grad(train)))`": lambda run=recipe.over_grid(ours): run(*grid)[1],  # noqa: B008
        "`nc.vmap`": lambda run=recipe.over_grid(plain, nc.vmap): run(*grid)[1],  # noqa: B008
    }
    alternate(works, 1)
    times = alternate(works, 3 * rounds)
    for name, each in times.items():
        ratio = times["Recipe"].seconds / each.seconds
        yield {
            "Way": name,
            "ms": f"{1000 * each.seconds:.0f}",
            "Ratio": f"{ratio:.1f}×",
            "Mean": f"{each.value:.3g}",
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, help="time cases drawn from this seed, not the fixed ones")
    parser.add_argument("--draws", type=int, default=24, help="how many cases to draw")
    parser.add_argument("--only", type=int, nargs="+", help="the numbers of the cases to time, from 0")
    parser.add_argument("--rounds", type=int, default=3, help="how many alternating runs to take the best of")
    parser.add_argument("--own-loop", action="store_true", help="time the rules in a user's own loop instead")
    parser.add_argument("--meta", action="store_true", help="time gradients through training instead")
    parser.add_argument("--small", action="store_true", help="a quick trial, too small to draw conclusions")
    args, ratios = parser.parse_args(), {}
    cases = FIXED if args.seed is None else list(itertools.islice(drawn(args.seed), args.draws))
    cases = [cases[i] for i in args.only] if args.only else cases
    print(machine())
    if args.meta:
        table(meta_gradient(args.rounds))
    elif args.own_loop:
        table(own_loop(args.rounds))
    else:
        table(rows([replace(FIXED[0], epochs=10)] if args.small else cases, args.rounds, ratios))
        table(summary(ratios))
