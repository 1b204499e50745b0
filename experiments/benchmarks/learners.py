"""A user's own models for the speed benchmark, at any size: each a learner, and a way to draw a pattern."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import random

import ncjax as nc

cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def normals(*shapes):
    return lambda key: [0.3 * random.normal(k, s) for k, s in zip(random.split(key, len(shapes)), shapes)]


def teacher(inputs, outputs):
    return np.random.default_rng(0).normal(size=(outputs, inputs)).astype("f4") / inputs**0.5


def autoencoder(inputs, hidden, _):
    def sample(key):
        size, present = random.uniform(key, (2, inputs))
        return (size * (present < 0.1),)

    def error(p, x):
        return jnp.sum((jax.nn.relu(p[0] @ (x @ p[0]) + p[1]) - x) ** 2)

    return nc.Learner(normals((inputs, hidden), (inputs,)), error), sample


def recurrent(inputs, hidden, length):
    def error(p, x, d):
        last = jax.lax.scan(lambda h, u: (jnp.tanh(h @ p[0] + u @ p[1] + p[2]), None), jnp.zeros(hidden), x)[
            0
        ]
        return (last @ p[3] - d) ** 2

    init = normals((hidden, hidden), (inputs, hidden), (hidden,), (hidden,))
    return nc.Learner(init, error), lambda key: ((x := random.normal(key, (length, inputs))), x.mean(0).sum())


def flax(inputs, hidden, classes):
    model = nn.Sequential(
        [nn.Dense(hidden), nn.LayerNorm(), nn.gelu, nn.Dense(hidden), nn.relu, nn.Dense(classes)]
    )
    learner = nc.Learner(
        lambda key: model.init(key, jnp.zeros(inputs)), lambda p, x, d: cross_entropy(model.apply(p, x), d)
    )
    return learner, lambda key: (
        (x := random.normal(key, (inputs,))),
        (teacher(inputs, classes) @ x).argmax(),
    )


def equinox(inputs, hidden, outputs):
    def parts(key):
        return eqx.partition(eqx.nn.MLP(inputs, outputs, hidden, 1, jnp.tanh, key=key), eqx.is_array)

    rest = parts(random.key(0))[1]
    learner = nc.Learner(
        lambda key: parts(key)[0], lambda p, x, d: jnp.sum((eqx.combine(p, rest)(x) - d) ** 2)
    )
    return learner, lambda key: ((x := random.normal(key, (inputs,))), jnp.tanh(teacher(inputs, outputs) @ x))


def transformer(tokens, width, length):
    def error(p, sequence, answer):
        x = p[0][sequence] + p[1]
        attention = jax.nn.softmax((x @ p[2]) @ (x @ p[3]).T / width**0.5)
        return cross_entropy(p[0] @ (x + attention @ (x @ p[4]))[-1], answer)

    init = normals((tokens, width), (length, width), *[(width, width)] * 3)
    return nc.Learner(init, error), lambda key: ((t := random.randint(key, (length,), 0, tokens)), t.max())


def batch_norm(inputs, hidden, classes):
    """A loss with a state: the running statistics of Flax's batch normalisation."""
    model = nn.Sequential([nn.Dense(hidden), nn.BatchNorm(False), nn.relu, nn.Dense(classes)])

    def init(key):
        variables = model.init(key, jnp.zeros((2, inputs)))
        return variables["params"], variables["batch_stats"]

    def loss(params, stats, x, d):
        logits, new = model.apply({"params": params, "batch_stats": stats}, x, mutable="batch_stats")
        return cross_entropy(logits, d).mean(), new["batch_stats"]

    return nc.BatchLearner(init, loss, has_state=True), flax(inputs, hidden, classes)[1]


def contrastive(inputs, hidden, _):
    """A loss that compares every pattern of a batch with every other."""

    def loss(p, a, b):
        u, v = (z / jnp.sqrt(1e-6 + (z * z).sum(1, keepdims=True)) for z in (a @ p[0], b @ p[1]))
        return -jnp.trace(jax.nn.log_softmax(5 * u @ v.T)) / len(a)

    def sample(key):
        x, noise = random.normal(key, (2, inputs))
        return x, x[::-1] + 0.3 * noise

    return nc.BatchLearner(normals((inputs, hidden), (inputs, hidden)), loss), sample


def ridge(inputs, hidden, outputs):
    """A loss with a solve: the error of the best linear read-out of the batch's features."""

    def loss(p, x, d):
        features = jnp.tanh(x @ p[0] + p[1])
        read_out = jnp.linalg.solve(features.T @ features + jnp.eye(hidden), features.T @ d)
        return jnp.mean((features @ read_out - d) ** 2)

    return nc.BatchLearner(normals((inputs, hidden), (hidden,)), loss), equinox(inputs, hidden, outputs)[1]


def fourier(inputs, _, outputs):
    """A learner with an FFT, which the kernel leaves to XLA."""

    def error(p, x, d):
        return jnp.sum((jnp.tanh(jnp.fft.irfft(p[0] * jnp.fft.rfft(x), inputs)) @ p[1] - d) ** 2)

    return nc.Learner(normals((inputs // 2 + 1,), (inputs, outputs)), error), equinox(inputs, 1, outputs)[1]


LEARNERS = {
    make.__name__: make
    for make in (autoencoder, recurrent, flax, equinox, transformer, batch_norm, contrastive, ridge, fourier)
}
