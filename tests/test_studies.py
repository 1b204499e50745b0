"""Ordinary studies with a user's own model or data, each beside a plain JAX loop."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import random
from kernel_support import insisting
from support import KEY, assert_close, member_key, problem

import ncjax as nc

pytestmark = pytest.mark.usefixtures("float64")
X, D = problem(24, 3, 2)
RATES = nc.grid(learning_rate=[0.003, 0.03], seed=range(3))
IN_ORDER = dict(epochs=3, batch_size=8, shuffle=False)


def plain_loop(params, error, rule, batches):
    trained, rest = eqx.partition(params, eqx.is_inexact_array)

    @jax.jit
    def step(trained, state, batch):
        grads = jax.grad(lambda w: jax.vmap(lambda *p: error(eqx.combine(w, rest), *p))(*batch).sum())(
            trained
        )
        changes, state = rule.update(grads, state, trained)
        return optax.apply_updates(trained, changes), state

    state = rule.init(trained)
    for batch in batches:
        trained, state = step(trained, state, batch)
    return trained


def in_order(*arrays):
    return [[a[i : i + 8] for a in arrays] for i in range(0, len(arrays[0]), 8)] * 3


def assert_agrees(learner, data):
    with insisting():
        result = nc.sweep(KEY, learner, optax.adam, RATES, data, **IN_ORDER)
    start = learner.init(member_key(1))
    assert jax.tree.structure(result[4].last_params) == jax.tree.structure(start)
    expected = plain_loop(start, learner.error, optax.adam(0.03), in_order(*data))
    assert_close(eqx.filter(result[4].last_params, eqx.is_inexact_array), expected, 1e-6)
    return result


def test_an_equinox_model_over_rates_and_seeds():
    learner = nc.Learner(
        lambda key: eqx.nn.MLP(3, 2, 5, 1, key=key), lambda mlp, x, d: jnp.sum((mlp(x) - d) ** 2)
    )
    assert assert_agrees(learner, (X, D)).top(1)[0].params(X[0]).shape == (2,)


def test_a_flax_model_over_rates_and_seeds():
    model = nn.Sequential(
        [nn.Dense(5, param_dtype=float), nn.LayerNorm(param_dtype=float), nn.Dense(2, param_dtype=float)]
    )
    assert_agrees(
        nc.Learner(lambda key: model.init(key, X[0]), lambda p, x, d: jnp.sum((model.apply(p, x) - d) ** 2)),
        (X, D),
    )


def test_a_recurrent_network_on_sequences():
    def init(key):
        return [0.5 * random.normal(k, shape) for k, shape in zip(random.split(key, 3), [(4, 4), (4,), (4,)])]

    def error(w, sequence, d):
        last = jax.lax.scan(lambda h, x: (jnp.tanh(w[0] @ h + w[1] * x), None), jnp.zeros(4), sequence)[0]
        return (w[2] @ last - d) ** 2

    assert_agrees(nc.Learner(init, error), (X, X.sum(1)))


def test_a_one_layer_transformer_on_integer_tokens():
    def init(key):
        return 0.5 * random.normal(key, (5, 4)), 0.5 * random.normal(random.fold_in(key, 1), (3, 4, 4))

    def error(params, tokens, answer):
        x = params[0][tokens]
        q, k, v = x[None] @ params[1]
        logits = params[0] @ (x + jax.nn.softmax(q @ k.T / 2) @ v)[-1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, answer)

    tokens = np.random.default_rng(0).integers(5, size=(24, 3))
    assert_agrees(nc.Learner(init, error), (tokens, tokens.sum(1) % 5))


def test_a_student_with_its_own_teacher_and_fresh_patterns_for_each_seed():
    def data(key):
        teacher = random.normal(key, (3,))
        return nc.stream(lambda key: ((x := random.normal(key, (3,))), teacher @ x), patterns=1)

    student = nc.Learner(lambda key: jnp.zeros(3), lambda w, x, d: (w @ x - d) ** 2 / 2)
    with insisting():
        runs = nc.sweep(
            KEY,
            student,
            nc.delta_rule(0.1),
            {"seed": range(400)},
            data,
            epochs=300,
            record=lambda c: c.params,
        ).runs

    def plain(key):
        teacher, x = random.normal(key, (3,)), random.normal(random.fold_in(key, 1), (300, 3))
        return jax.lax.scan(lambda w, x: (w - 0.1 * (w - teacher) @ x * x, w), jnp.zeros(3), x)[1]

    # They draw other numbers, so it is the mean distance from the teacher that agrees, on the way there.
    ours, theirs = (
        ((w - w[:, -1:]) ** 2).sum(2).mean(0) for w in (runs.records, jax.vmap(plain)(random.split(KEY, 400)))
    )
    np.testing.assert_allclose(ours[:15], theirs[:15], rtol=0.25)
    assert runs.train_error[:, -1].max() < 1e-8
    assert len(np.unique(runs.last_params.round(4), axis=0)) == 400


def test_label_noise_by_width():
    def data(noise):
        return X, jnp.where(random.uniform(KEY, D.shape) < noise, 1 - D, D)

    settings = nc.grid(noise=[0.0, 0.3], hidden=[2, 5], seed=range(2))
    result = nc.sweep(KEY, nc.Network((3, 1, 2)), nc.delta_rule(0.3), settings, data, **IN_ORDER)
    net = nc.Network((3, 5, 2))
    error = lambda w, x, d: jnp.sum((nc.forward(net, w, x) - d) ** 2) / 2  # noqa: E731
    assert_close(
        result[7].last_params,
        plain_loop(nc.init(member_key(1), net), error, optax.sgd(0.3), in_order(*data(0.3))),
    )
    assert len(result.parts) == 2


def test_a_training_fraction_with_the_rest_held_out_and_split_anew_for_each_seed():
    splits = {}

    def part(k):
        return lambda key, fraction, seed: splits.setdefault(
            (fraction, seed), nc.split(key, (X, D), (fraction, 1 - fraction))
        )[k]

    learner = nc.Learner(lambda key: jnp.zeros((2, 3)), lambda w, x, d: jnp.sum((w @ x - d) ** 2))
    settings = nc.grid(fraction=[1 / 3, 2 / 3], seed=range(3))
    result = nc.sweep(KEY, learner, optax.sgd(0.02), settings, part(0), validation=part(1), **IN_ORDER)
    train, held_out = splits[2 / 3, 1]
    w = plain_loop(jnp.zeros((2, 3)), learner.error, optax.sgd(0.02), in_order(train.x, train.d))
    assert_close(
        (result[4].last_params, result[4].validation_error[-1]),
        (w, ((held_out.x @ w.T - held_out.d) ** 2).sum() / 8),
    )
    assert len({train.x.tobytes() for train, _ in splits.values()}) == 6
