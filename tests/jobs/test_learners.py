"""A user's own model goes wherever a network goes."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import random
from kernel_support import insisting, layout
from support import KEY, XOR, assert_close, assert_identical, member_key, problem

import ncjax as nc

X, D = problem(20, 3, 2)
LINE = nc.Learner(
    lambda key: random.normal(key, (2, 3)), lambda w, x, d: jnp.sum((w @ x - d) ** 2) / 2, outputs=jnp.matmul
)
NET = nc.Network((3, 2), output="linear", thresholds=False, init=lambda key, shape: jnp.ones(shape))


@pytest.mark.parametrize("lanes", [1, 8])
@pytest.mark.parametrize(
    ("rule", "batch_size"),
    [(nc.momentum(0.02), 1), (optax.adam(0.1), 6), (nc.rprop(), None), (nc.anneal(moves=9), 7)],
)
def test_a_learner_trains_as_the_network_that_it_describes(float64, rule, batch_size, lanes):
    job = dict(epochs=5, batch_size=batch_size, validation=problem(7, 3, 2, 1), stop=nc.stop.within(0.1))
    job["record"], learner = (
        lambda check: check.largest_miss,
        nc.Learner(lambda _: jnp.ones((2, 3)), LINE.error, outputs=jnp.matmul),
    )
    with layout(8, lanes), insisting():
        ours = nc.sweep(KEY, learner, rule, {"seed": range(9)}, (X, D), **job)[8]
    with nc.plain_jax():
        theirs = nc.train(member_key(8), NET, rule, (X, D), **job)
    assert theirs.params[0].thresholds is None
    assert_close(*[(r.params, r.train_error, r.validation_error, r.records) for r in (ours, theirs)])


def test_a_networks_init_gets_the_shape_that_jaxs_initialisers_expect():
    weights, thresholds = nc.init(KEY, nc.Network((400, 25), init=jax.nn.initializers.lecun_normal()))[0]
    assert (weights.shape, thresholds.tolist()) == ((25, 400), [0] * 25)
    assert weights.std() == pytest.approx(1 / 20, rel=0.05)


def test_the_gradient_is_the_errors_unless_a_local_rule_replaces_it(float64):
    w = LINE.init(KEY)
    assert_close(LINE.gradient(w, X[0], D[0]), np.outer(w @ X[0] - D[0], X[0]))
    hebb = nc.Learner(LINE.init, LINE.error, gradient=lambda w, x, d: -jnp.outer(d, x))
    assert_close(
        nc.train(KEY, hebb, nc.delta_rule(0.5), (X, D), epochs=1, batch_size=7).last_params, w + 0.5 * D.T @ X
    )


def test_a_short_batch_is_filled_with_real_patterns(float64):
    logs = nc.Learner(lambda key: jnp.ones(()), lambda w, x: jnp.log(w * x) ** 2)
    run = nc.train(
        KEY, logs, nc.delta_rule(0.01), (np.arange(1.0, 6),), epochs=1, batch_size=3, shuffle=False
    )
    w = 1 - 0.02 * np.log([1, 2, 3]).sum()
    assert_close(run.last_params, w - 0.02 * np.log([4 * w, 5 * w]).sum() / w)


def test_what_is_no_floating_array_is_carried_along_untrained(tmp_path):
    def init(key):
        return {"w": jnp.ones(3), "order": random.permutation(key, 3), "f": jnp.tanh, "p": 0.5, "name": "a"}

    learner = nc.Learner(init, lambda p, x, d: (p["p"] * p["f"](p["w"] @ x[p["order"]]) - d[0]) ** 2)
    job = KEY, learner, optax.adam(0.1), {"seed": range(5)}, (X, D)
    result = nc.sweep(*job, epochs=2, record=lambda check: check.params["f"](check.params["w"]))
    for i, run in enumerate(result):
        assert (run.params["f"], run.params["p"], run.params["name"]) == (jnp.tanh, 0.5, "a")
        assert_identical(run.params["order"], init(member_key(i))["order"])
        assert_close(run.records[-1], np.tanh(run.last_params["w"]), 1e-6)
    mapped = jax.jit(jax.vmap(lambda key: nc.train(key, learner, job[2], job[4], epochs=2)))(
        jax.vmap(member_key)(np.arange(5))
    )
    assert mapped.params["f"] is jnp.tanh
    assert_close(mapped.last_params["w"], result.runs.last_params["w"], 1e-5)


def test_a_module_can_be_recorded_and_needs_like_to_start_a_run_from_a_file(tmp_path):
    mlp = nc.Learner(lambda key: eqx.nn.MLP(3, 2, 2, 1, key=key), lambda m, x, d: jnp.sum((m(x) - d) ** 2))
    run = train(mlp, record=lambda check: check.params)
    assert_identical(run.records.layers[0].weight[-1], run.last_params.layers[0].weight)
    nc.save(tmp_path / "run", run)
    with pytest.raises(ValueError, match="like="):
        train(mlp, params=nc.load(tmp_path / "run").params)


def test_an_nnx_state_comes_back_as_one():
    nnx = pytest.importorskip("flax.nnx", reason="NNX lags behind JAX's releases.", exc_type=ImportError)
    graph, _ = nnx.split(nnx.Linear(3, 2, rngs=nnx.Rngs(0)))
    learner = nc.Learner(
        lambda key: nnx.state(nnx.Linear(3, 2, rngs=nnx.Rngs(key))),
        lambda state, x, d: jnp.sum((nnx.merge(graph, state)(x) - d) ** 2),
    )
    run = nc.train(KEY, learner, optax.adam(0.1), (X, D), epochs=50)
    assert np.mean((nnx.merge(graph, run.params)(X) - D) ** 2) * 2 == pytest.approx(
        float(run.best_error), rel=1e-4
    )
    assert run.best_error < run.train_error[0] / 4


def spy(size):
    """A rule that changes nothing, and keeps the last so many values of all that it was given."""

    def update(grads, seen, params, *, value, value_fn, **_):
        return 0 * grads, jnp.concatenate([seen[1:], jnp.stack([value, value_fn(params), grads])[None]])

    return optax.GradientTransformationExtraArgs(lambda _: jnp.zeros((size, 3)), update)


@pytest.mark.parametrize("data", [(np.ones(4),), nc.stream(lambda key: (random.uniform(key),), 4)])
def test_draws_are_fresh_for_each_update_shared_within_it_and_fixed_for_checks(data):
    def train(epochs, resume=None):
        noisy = nc.Learner(lambda _: jnp.ones(()), lambda w, x, key: w * x * random.uniform(key))
        return nc.train(
            KEY, noisy, spy(12), data, epochs=epochs, batch_size=1, validation=data, resume=resume
        )

    run = train(3)
    assert len(set(run.state[:, 0].tolist())) == 12
    assert_close(run.state, np.repeat(run.state[:, :1], 3, 1), 1e-6)
    assert len(set(run.train_error.tolist())) == len(set(run.validation_error.tolist())) == 1
    assert (
        len(
            {
                *np.round(
                    [run.train_error[0], run.validation_error[0], *run.state[:, 0].reshape(3, 4).mean(1)], 5
                )
            }
        )
        == 5
    )
    assert_identical(train(3, train(1)).state, run.state)


def test_dropout_is_off_at_checks_if_the_key_may_be_none():
    def error(w, x, key=None):
        return w * x * (1.0 if key is None else 2 * random.bernoulli(key))

    run = nc.train(
        KEY, nc.Learner(lambda _: jnp.ones(()), error), spy(200), (np.ones(100),), epochs=2, batch_size=1
    )
    assert run.train_error.tolist() == [1, 1, 1]
    assert set(run.state[:, 0].tolist()) == {0, 2}


def test_labels_accuracy_and_models(iris):
    learner = nc.Learner(
        lambda key: jnp.zeros((3, 4)),
        lambda w, x, d: optax.softmax_cross_entropy_with_integer_labels(w @ x, d),
        outputs=jnp.matmul,
    )
    result = nc.sweep(KEY, learner, optax.adam, {"learning_rate": [0.1, 0.3]}, iris[0], epochs=40, folds=3)
    w = result[result.best].params
    expected = np.mean((iris[1].x @ w.T).argmax(1) == iris[1].labels)
    assert (
        result.model(result.best).score(iris[1])
        == pytest.approx(expected)
        == float(nc.accuracy(learner, w, iris[1]))
    )
    assert result.model([0, 1, 2]).score(iris[1]) > 0.7
    run = nc.train(KEY, LINE, nc.momentum(0.01), (X, D), epochs=3)
    assert_close(run.model().predict(X), X @ run.params.T, 1e-6)
    assert nc.plot.curves(result).lines


def test_a_learners_sweep_is_saved_checkpointed_and_resumed(tmp_path):
    def sweep(epochs, **options):
        learner = nc.Learner(
            lambda key: eqx.nn.MLP(3, 2, 4, 1, key=key),
            lambda m, x, d: jnp.sum((m(x) - d) ** 2),
            outputs=lambda m, x: m(x),
        )
        options |= dict(batch_size=5, stop=nc.stop.patience(50))
        return nc.sweep(KEY, learner, optax.adam(0.01), {"seed": range(3)}, (X, D), epochs=epochs, **options)

    nc.save(tmp_path / "first", first := sweep(2, checkpoint=tmp_path / "state"))
    loaded, whole = nc.load(tmp_path / "first"), sweep(5)
    for earlier in (loaded, sweep(2, checkpoint=tmp_path / "state"), nc.load(tmp_path / "state")["sweep"]):
        assert_identical(sweep(5, resume=earlier).runs.train_error, whole.runs.train_error)
    with pytest.raises(ValueError, match="like="):
        loaded.model().predict(X)
    assert_identical(nc.load(tmp_path / "first", like=first).model().predict(X), first.model().predict(X))


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_custom_derivative_that_has_changed_is_followed(is_nested):
    def learner(slope):
        through, inner = jax.custom_jvp(lambda w: w), jax.custom_vjp(lambda w: w)
        inner.defvjp(lambda w: (w, None), lambda _, blame: (slope * blame,))
        through.defjvp(lambda w, t: jax.jvp(inner, w, t) if is_nested else (w[0], slope * t[0]))
        return nc.Learner(lambda _: jnp.zeros(()), lambda w, x: through(w) * x)

    runs = [nc.train(KEY, learner(k), nc.delta_rule(1.0), (np.ones(1),), epochs=1) for k in (1.0, 3.0)]
    assert [run.last_params for run in runs] == [-1, -3]


def test_a_negative_error_is_no_divergence():
    well = nc.Learner(lambda _: jnp.zeros(()), lambda w, x: (w - x) ** 2 - 1e8)
    assert nc.train(KEY, well, nc.delta_rule(0.25), (np.full(1, 100.0),), epochs=9).status == "FINISHED"


def test_an_init_without_a_kernel_leaves_training_its_own(caplog):
    def init(key):
        return jnp.fft.irfft(jnp.exp(1j * jax.random.normal(key, (2, 2)).at[:, 0].set(0)), 3)

    learner = nc.Learner(init, LINE.error)
    with caplog.at_level("INFO", "ncjax"):
        runs = nc.sweep(KEY, learner, nc.momentum(0.0), {"seed": range(32)}, (X, D), epochs=1).runs
    assert [message.split()[0] for message in caplog.messages] == ["XLA", "A"]
    assert_close(np.linalg.norm(runs.params[7], axis=1), np.ones(2), 1e-5)


def test_checks_can_be_at_any_epochs(float64):
    def train(**options):
        return nc.train(KEY, LINE, nc.momentum(0.01), (X, D), batch_size=5, **options)

    every, chosen = train(epochs=30), [1, 3, 3, 10, 100]
    for run in (
        train(epochs=30, check_every=chosen),
        jax.jit(lambda: train(epochs=30, check_every=chosen, resume=None))(),
    ):
        assert run.check_epochs.tolist() == [0, 1, 3, 10, 30]
        assert_close(run.train_error, every.train_error[run.check_epochs])
    assert_close(
        train(epochs=30, check_every=chosen, resume=train(epochs=5, check_every=chosen)).train_error,
        run.train_error,
    )


MODES = {
    "leaks": jax.checking_leaks,
    "promotion": lambda: jax.numpy_dtype_promotion("strict"),
    "nans": jax.debug_nans,
    "mesh": lambda: jax.set_mesh(jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Explicit,))),
}


@pytest.mark.parametrize("mode", MODES)
def test_a_healthy_run_passes_jaxs_own_checks(mode):
    def results():
        def data(key, size):
            return nc.stream(lambda k: (size * random.normal(k, (3,)), random.normal(key, (2,))), 5)

        options = dict(epochs=3, batch_size=3, stop=nc.stop.progress(0.1, 2), reduction="mean")
        train = lambda key: nc.train(key, nc.Network((2, 2, 1)), nc.anneal(), XOR, **options).train_error  # noqa: E731
        result = nc.sweep(
            KEY, LINE, optax.sgd, nc.grid(learning_rate=[0.1], size=[1.0, 2.0]), data, **options
        )
        return train(KEY), jax.jit(jax.vmap(train))(random.split(KEY)), result.runs.train_error

    expected = results()
    with MODES[mode]():
        assert_close(results(), expected, 1e-5)


def test_jaxs_own_checks_reach_the_users_functions():
    with jax.debug_nans(), pytest.raises(FloatingPointError, match="NaN"):
        nc.train(
            KEY, nc.Learner(lambda _: -jnp.ones(()), lambda w, x: jnp.sqrt(w)), nc.momentum(1), (X,), epochs=1
        )
    with jax.numpy_dtype_promotion("strict"), pytest.raises(ValueError, match="promotion"):
        nc.train(
            KEY, nc.Learner(lambda _: jnp.ones(()), jnp.multiply), nc.momentum(1), (np.arange(3),), epochs=1
        )


def train(learner=LINE, data=(X, D), **options):
    return nc.train(KEY, learner, nc.momentum(0.01), data, **{"epochs": 1} | options)


REFUSALS = {
    r"one number for one pattern.*\(2,\)": lambda: train(nc.Learner(LINE.init, lambda w, x, d: w @ x - d)),
    r"shapes \[\(20, 3\), \(19, 2\)\].*one length": lambda: train(data=(X, D[1:])),
    r"tuple of arrays.*\(x,\)": lambda: train(data=X),
    "gradient must have the parameters' shapes": lambda: train(
        nc.Learner(LINE.init, LINE.error, gradient=lambda w, x, d: x)
    ),
    "error must be a function": lambda: nc.Learner(LINE.init, 1.0),
    "arrays hold 0 floating-point numbers": lambda: train(nc.Learner(lambda _: jnp.arange(3), LINE.error)),
    "within needs.*outputs=": lambda: train(nc.Learner(LINE.init, LINE.error), stop=nc.stop.within(0.1)),
    "cannot tell its outputs": lambda: train(nc.Learner(LINE.init, LINE.error)).model().predict(X),
    "init_scale is for a Network": lambda: train(init_scale=0.1),
    "hidden is for a Network": lambda: nc.sweep(
        KEY, LINE, nc.momentum(0.1), {"hidden": [2]}, (X, D), epochs=1
    ),
    r"batch_size=6 is more than the stream's 5.*patterns=6": lambda: train(
        data=nc.stream(lambda key: (X[0], D[0]), 5), batch_size=6
    ),
    "sample must return a tuple": lambda: train(data=nc.stream(random.uniform, 5)),
    "not with NumPy": lambda: train(data=nc.stream(lambda key: (np.random.default_rng().random(3), D[0]), 5)),
    r"one pattern at a time, here of the shapes \[\(3,\), \(2,\)\]": lambda: train(
        nc.Learner(LINE.init, lambda w, x, d: x.sum(1))
    ),
    "init with a random key": lambda: train(nc.Learner(lambda: 0, LINE.error)),
    "samples a dict": lambda: train(NET, nc.stream(lambda key: ({"x": random.uniform(key)}, D[0]), 5)),
    "stream gives a Network targets": lambda: train(
        NET, nc.stream(lambda key: (X[0], D[0]), 9), validation=nc.dataset(X, labels=D[:, 0])
    ),
    "validation has patterns of": lambda: train(validation=(X[:, :2], D)),
    "int32 cannot hold": lambda: train(data=(X, np.full((20, 2), 2**40))),
    "With a stream, pass validation": lambda: nc.sweep(
        KEY, LINE, nc.momentum(0.1), {"seed": [0]}, nc.stream(lambda key: (X[0], D[0]), 9), epochs=1, folds=2
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_input_is_refused_with_its_cause(message):
    with pytest.raises((ValueError, TypeError), match=message):
        REFUSALS[message]()


def test_a_run_that_diverges_before_training_says_where_to_look():
    assert "look for a NaN" in str(train(data=(X, np.nan * D)))


def test_a_complex_parameter_is_not_left_untrained_in_silence():
    learner = nc.Learner(
        lambda key: (jnp.ones(3), jnp.ones(3, complex), key), lambda w, x: jnp.abs(w[0] @ x + w[1] @ x)
    )
    with pytest.raises(TypeError, match="complex array, which ncjax cannot train"):
        jax.eval_shape(lambda: nc.train(KEY, learner, optax.sgd(0.1), (X,), epochs=1).best_error)
