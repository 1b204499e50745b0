"""The work that the speed benchmark times: fixed cases with targets, and cases drawn at random."""

import itertools
from dataclasses import dataclass, replace
from functools import cached_property, partial

import jax
import numpy as np
import optax
import recipe
from learners import LEARNERS
from timing import problem

import ncjax as nc

KEY = jax.random.key(0)


@dataclass(frozen=True)
class Case:
    """`seeds` × `values` members. An epoch of annealing is `moves` moves on the whole set."""

    sizes: tuple[int, ...]
    patterns: int
    rule: str
    batch: int
    seeds: int
    values: int
    epochs: int
    target: float | None = None
    learner: str | None = None
    is_stream: bool = False

    def model(self):
        """The network or learner, and a learner's way to draw a pattern."""
        return LEARNERS[self.learner](*self.sizes) if self.learner else (nc.Network(self.sizes), None)

    @cached_property
    def weights(self):
        if self.learner:
            return sum(a.size for a in jax.tree.leaves(jax.eval_shape(self.model()[0].init, KEY)))
        return nc.Network(self.sizes).weight_count

    @property
    def members(self):
        return self.seeds * self.values

    @property
    def moves(self):
        return min(self.weights, 2500)

    def __str__(self):
        mode = {1: "pattern learning", self.patterns: "epoch learning"}.get(
            self.batch, f"batches of {self.batch}"
        )
        mode = {"momentum": mode, "adam": f"{mode}, Adam", "anneal": "annealing"}[self.rule]
        patterns = f"a stream of {self.patterns}" if self.is_stream else self.patterns
        return f"{self.learner or ''} {'-'.join(map(str, self.sizes))}, {patterns}, {mode}".strip()

    def data(self):
        if self.learner:
            return jax.device_get(jax.vmap(self.model()[1])(jax.random.split(KEY, self.patterns)))
        return problem(self.sizes, self.patterns)

    def settings(self):
        """Temperatures, or rates; large batches add up more gradients, so they take smaller ones."""
        damping = {"anneal": 1, "adam": 0.1}.get(self.rule, min(1, 448 / self.batch))
        damping *= 0.02 / self.batch if self.learner and self.rule == "momentum" else 1
        return (damping * np.geomspace(0.003, 0.03, self.values)).astype("f4")

    def make_rule(self, value):
        if self.rule != "anneal":
            return nc.momentum(value) if self.rule == "momentum" else optax.adam(value)
        fixed = dict(temperature=value, final_temperature=value, step=0.5, final_step=0.5)  # As the recipe's.
        return nc.anneal(**fixed, moves=self.moves, bound=np.inf)

    def recipe(self):
        if self.rule == "anneal":
            return recipe.annealing(self.sizes, self.epochs * self.moves)
        (model, sample), rule = self.model(), optax.adam if self.rule == "adam" else recipe.momentum
        job = rule, self.epochs, self.patterns, self.batch, sample if self.is_stream else None
        if not self.learner:
            return recipe.descent(partial(recipe.init, sizes=self.sizes), recipe.error, *job)
        if isinstance(model, nc.BatchLearner):
            return recipe.descent_with_state(*_with_state(model, self.batch), *job)
        return recipe.descent(model.init, lambda p, *a: jax.vmap(partial(model.error, p))(*a).sum(), *job)


def _with_state(model, batch):
    """A `BatchLearner`'s functions as the recipe takes them. A check adds up the loss of every batch."""
    init = model.init if model.has_state else lambda key: (model.init(key), ())
    loss = model.loss if model.has_state else lambda p, _, *a: (model.loss(p, *a), ())

    def check(params, state, *data):
        batches = [a.reshape(-1, batch, *a.shape[1:]) for a in data]
        return batch * jax.vmap(partial(loss, params, state))(*batches)[0].sum()

    return init, loss, check


FIXED = [
    Case((2, 2, 1), 4, "momentum", 4, 64, 64, 2000, 5),
    Case((4, 8, 3), 120, "momentum", 1, 16, 64, 80, 4.5),
    Case((4, 8, 3), 120, "momentum", 1, 256, 1, 100, 4.5),
    Case((30, 16, 1), 448, "momentum", 1, 4, 64, 20, 8),
    Case((30, 16, 1), 448, "momentum", 1, 1, 1, 400, 4),
    Case((30, 16, 1), 448, "momentum", 32, 4, 64, 60, 2.3),
    Case((30, 16, 1), 448, "momentum", 448, 4, 64, 100, 2.3),
    Case((64, 32, 10), 1408, "momentum", 32, 4, 16, 20, 1.7),
    Case((4, 8, 3), 128, "anneal", 128, 32, 8, 30, 10),
    Case((30, 16, 1), 448, "anneal", 448, 8, 4, 6, 24),
    Case((30, 16, 1), 448, "anneal", 448, 1, 1, 60, 24),
    Case((64, 32, 10), 1408, "anneal", 1408, 4, 2, 1, 13),
    Case((20, 5, 0), 1024, "adam", 64, 16, 16, 100, 5, "autoencoder"),
    Case((2, 8, 12), 256, "adam", 8, 16, 16, 60, 5, "recurrent"),
    Case((10, 16, 3), 512, "adam", 16, 16, 16, 60, 4, "flax"),
    Case((10, 16, 3), 512, "adam", 16, 16, 16, 150, 3, "equinox"),
    Case((8, 8, 6), 256, "adam", 8, 16, 16, 30, 3, "transformer"),
    Case((20, 4, 1), 256, "momentum", 1, 16, 16, 300, 3, "equinox", is_stream=True),
    Case((20, 4, 1), 256, "momentum", 1, 64, 4, 200, 3, "equinox", is_stream=True),
    Case((2, 2, 1), 4, "anneal", 4, 64, 64, 1000, 5),
    Case((30, 16, 8, 1), 448, "anneal", 448, 8, 4, 3, 5),
    Case((200, 3, 2), 9000, "momentum", 9000, 1, 1, 200, 2),
    Case((203, 88, 4), 9000, "momentum", 9000, 1, 1, 60, 1.5),
]


def drawn(seed):
    """An endless series of cases, log-uniform in every size, cut down to about a second of the recipe."""
    rng = np.random.default_rng(seed)

    def between(low, high):
        return round(np.exp(rng.uniform(np.log(low), np.log(high))))

    def network(kind):
        hidden = [between(2, 256) for _ in range(rng.choice([1, 1, 2, 3]))]
        sizes, patterns = (between(2, 784), *hidden, between(1, 10)), between(4, 60_000)
        batch = {"pattern": 1, "batch": between(2, 256)}.get(kind, patterns)
        rule = "anneal" if kind == "anneal" else str(rng.choice(["momentum", "momentum", "adam"]))
        return Case(sizes, patterns // batch * batch, rule, batch, 1, 1, 1)  # The recipe has no short batch.

    def learner():
        sizes, batch = (between(2, 64), between(2, 32), between(2, 12)), between(1, 128)
        kind = dict(learner=str(rng.choice(list(LEARNERS))), is_stream=bool(rng.random() < 0.4))
        if kind["learner"] in ("batch_norm", "contrastive", "ridge"):
            batch = between(8, 128)
        return Case(
            sizes, batch * between(2, 64), str(rng.choice(["momentum", "adam"])), batch, 1, 1, 1, **kind
        )

    for kind in itertools.cycle(["pattern", "batch", "epoch", "anneal", "learner", "learner", "learner"]):
        while True:
            case = learner() if kind == "learner" else network(kind)
            least = 1 if kind == "anneal" else 10 if kind == "epoch" else 3
            if (kind != "batch" or 2 * case.batch <= case.patterns) and (
                room := 2 / (least * _seconds(case))
            ) >= 1:
                break
        most = min(100_000, room, 1e8 / (case.weights + case.patterns * _units(case)))
        members = between(1, max(1, most))
        seeds = between(1, members)
        case = replace(case, seeds=seeds, values=members // seeds)
        overhead = 1e-6 * (case.moves if kind == "anneal" else case.patterns // case.batch)
        yield replace(case, epochs=int(np.clip(0.5 / (_seconds(case) + overhead), least, 5000)))


def _units(case):
    """Roughly, the numbers that one pattern's pass makes."""
    if case.learner == "contrastive":
        return sum(case.sizes) + 4 * case.batch
    return sum(case.sizes) * case.sizes[2] if case.learner else sum(case.sizes[1:])


def _seconds(case):
    """A rough guess at the recipe's time for one epoch."""
    per_pattern = 5e-11 * case.weights + 2e-9 * _units(case)
    if case.learner == "ridge":
        per_pattern += (3e-6 + 1e-8 * case.sizes[1] ** 2) / case.batch
    if case.rule == "anneal":
        return case.members * case.moves * (0.4 * case.patterns * per_pattern + 5e-10 * case.weights + 3e-8)
    return case.members * case.patterns * (per_pattern + 1e-9 * case.weights / case.batch)


def contenders(case, device=None, strict=False):
    """Functions that do the case's work, and return every member's final error."""
    (model, sample), table, values = case.model(), case.data(), case.settings()
    options = dict(epochs=case.epochs, batch_size=case.batch, init_scale=None if case.learner else 0.5)
    options |= dict(strict=strict)
    data = nc.stream(sample, case.patterns) if case.is_stream else table
    settings, home = nc.grid(seed=range(case.seeds), value=values), [device or jax.devices()[0]]
    grid = jax.device_put((table, jax.random.split(KEY, case.seeds), values))

    def train(table, key, value):
        return nc.train(key, model, case.make_rule(value), data if case.is_stream else table, **options)

    def sweep():
        return nc.sweep(KEY, model, case.make_rule, settings, data, devices=home, **options).runs.train_error[
            :, -1
        ]

    mapped, compiled = recipe.over_grid(train), recipe.over_grid(case.recipe(), nc.vmap)
    return {
        "sweep": sweep,
        "every core": recipe.on_every_core(case.recipe(), table, case.seeds, values),
        "one device": recipe.on_every_core(case.recipe(), table, case.seeds, values, home),
        "jit(vmap(train))": lambda: np.asarray(mapped(*grid).train_error)[..., -1],
        "nc.vmap": lambda: compiled(*grid)[1],
    } | (
        {"train": lambda: np.asarray(train(table, KEY, float(values[0])).train_error)[-1]}
        if case.members == 1
        else {}
    )
