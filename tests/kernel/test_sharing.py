"""Work without a kernel is shared out over the cores, and still gives `jax.vmap`'s results."""

import logging

import jax
import jax.numpy as jnp
import joblib
import numpy as np
import pytest
from jax import lax, random
from kernel_support import ON_A_GPU, assert_same
from support import KEY, output_of, python

import ncjax as nc

pytestmark = pytest.mark.skipif(ON_A_GPU, reason="only a CPU's work is shared")
X = np.random.default_rng(0).normal(size=(7, 11, 64))


@pytest.fixture
def was_shared(monkeypatch, caplog):
    """Three cores divide neither 7 nor 11 members."""
    monkeypatch.setattr(joblib, "cpu_count", lambda: 3)
    caplog.set_level(logging.INFO, "ncjax")
    return lambda: "on 3 shares" in caplog.text


def filtered(x, gain, key, length=1500):
    def step(y, _):
        return jnp.tanh(jnp.fft.irfft(jnp.fft.rfft(y) * gain) + x), None

    key, other = random.split(key)
    y = lax.scan(step, x, length=length)[0]
    return y + random.normal(other, y.shape, y.dtype), jnp.fft.rfft(y)[:2], key


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_uneven_shares_of_an_inner_axis_with_keys_and_shared_arguments(dtype, was_shared):
    def on_a_grid(vmap):
        return jax.jit(vmap(vmap(filtered, (0, None, 0)), (0, 0, None)))(x, gains, random.split(KEY, 11))

    with jax.enable_x64(dtype == "f8"):
        x, gains = X.astype(dtype), np.linspace(0.1, 0.5, 7, dtype=dtype)
        ours, theirs = on_a_grid(nc.vmap), on_a_grid(jax.vmap)
    assert was_shared()
    assert_same(ours[::2], theirs[::2], 1e-5)
    np.testing.assert_allclose(ours[1], theirs[1], atol=1e-4)


def test_a_gradient_passes_through_the_shares(was_shared):
    def slope(vmap):
        each = vmap(lambda x, gain: filtered(x, gain, KEY, 500)[0], (0, None))
        return jax.jit(jax.grad(lambda gain: each(X.reshape(-1, 64), gain).mean()))(0.3)

    np.testing.assert_allclose(slope(nc.vmap), slope(jax.vmap), rtol=1e-3)
    assert was_shared()


def test_members_with_rbg_keys_stay_together(was_shared):
    """Under `jax.vmap`, all of them draw from the first one's key."""

    def drawn(vmap):
        return jax.jit(vmap(lambda x, seed: filtered(x, 0.3, random.key(seed, impl="rbg"))[0]))(*members)

    members = X.reshape(-1, 64), np.arange(77)
    assert_same(drawn(nc.vmap), drawn(jax.vmap), 1e-5)
    assert not was_shared()


def test_little_work_is_not_shared(was_shared):
    jax.jit(nc.vmap(lambda x: filtered(x, 0.3, KEY, 2)))(X[0])
    assert not was_shared()


UNFINISHED = """
import jax, jax.numpy as jnp, ncjax as nc
step = lambda _, y: jnp.fft.irfft(jnp.fft.rfft(y))
run = jax.jit(nc.vmap(lambda x: jax.lax.fori_loop(0, 3000, step, x)))
results = [run(jnp.ones((256, 64))) for _ in range(3)]
print("ends")
"""


@pytest.mark.long
def test_a_program_may_end_while_its_shares_run():
    assert output_of(python("-c", UNFINISHED)) == "ends\n"
