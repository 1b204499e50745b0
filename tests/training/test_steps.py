"""Counting a run in steps, what a function may ask for, and starting from the end of another run."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import KEY, assert_close, assert_identical, member_key, problem

import ncjax as nc

NET, DATA, OTHER = nc.Network((3, 4, 1)), problem(10, 3, 1), problem(7, 3, 1, seed=1)
RATES = nc.grid(eta=[0.1, 0.3], seed=[0, 1])
LINE = nc.Learner(lambda key: {"w": jnp.zeros(3)}, lambda p, x, d: (x @ p["w"] - d[0]) ** 2 / 2)


def noisy(key):
    x = jax.random.normal(key, (3,))
    return x, jax.nn.sigmoid(x[:1])


@pytest.mark.parametrize(
    ("rule", "data", "batch_size"),
    [(nc.momentum(0.3), DATA, 4), (nc.anneal(), DATA, 5), (optax.adam(0.1), nc.stream(noisy, 10), 3)],
)
def test_whole_epochs_of_steps_give_the_same_weights(rule, data, batch_size):
    batches = -(-10 // batch_size)
    by_epoch = nc.train(KEY, NET, rule, data, epochs=4, batch_size=batch_size)
    by_step = nc.train(KEY, NET, rule, data, steps=4 * batches, batch_size=batch_size, check_every=batches)
    for name in (
        "last_params",
        "train_error",
        "steps",
        "epochs",
        "best_step",
        "best_epoch",
        "check_steps",
        "check_epochs",
    ):
        assert_close(getattr(by_step, name), getattr(by_epoch, name), 1e-5)
    assert by_epoch.check_steps.tolist() == [batches * k for k in range(5)]


def test_members_with_other_batch_sizes_make_the_same_steps():
    def record(check):
        return check.step, check.epoch

    result = nc.sweep(KEY, NET, nc.momentum(0.1), {"batch_size": [1, 4]}, DATA, steps=1003, record=record)
    runs, expected = result.runs, [*range(0, 1001, 10), 1003]
    assert runs.check_steps.tolist() == runs.records[0].tolist() == [expected] * 2
    assert (
        runs.check_epochs.tolist()
        == runs.records[1].tolist()
        == [[t // n for t in expected] for n in (10, 3)]
    )
    assert (runs.steps.tolist(), runs.epochs.tolist()) == ([1003, 1003], [100, 334])
    assert "after 1003 steps" in repr(result[0])
    assert result.to_frame()["steps"].tolist() == [1003, 1003]
    assert nc.plot.curves(result).get_xlabel() == "step"


def test_a_sweep_in_steps_resumes_and_halves_as_the_unbroken_one(tmp_path):
    sweep = partial(nc.sweep, KEY, NET, nc.momentum, RATES, DATA, batch_size=3, folds=3)
    first, whole = sweep(steps=205), sweep(steps=500, check_every=2)
    assert_identical(sweep(steps=500, resume=first).runs.last_params, whole.runs.last_params)
    assert_identical(sweep(steps=500, resume=first).runs.train_error, whole.runs.train_error)
    for _ in range(2):
        assert_identical(sweep(steps=205, checkpoint=tmp_path / "file").runs, first.runs)
    halved = nc.halving(KEY, NET, nc.momentum, RATES, DATA, batch_size=3, folds=3, steps=500, factor=2)
    assert sorted(set(halved.runs.steps.tolist())) == [250, 500]
    assert halved.runs.check_steps[0].tolist() == list(range(0, 501, 5))
    with pytest.raises(ValueError, match="counted in steps"):
        sweep(epochs=500, resume=first)


@pytest.mark.parametrize("lengths", [{}, dict(epochs=1, steps=1)])
def test_a_run_has_exactly_one_length(lengths):
    with pytest.raises(TypeError, match="either epochs= or steps="):
        nc.train(KEY, NET, nc.momentum(0.1), DATA, **lengths)


def test_an_error_may_ask_for_the_step_and_whether_it_is_training():
    def error(w, x, *, step, training):
        return w * step if training else w + 1000 * step

    train = partial(
        nc.train, KEY, nc.Learner(lambda key: jnp.zeros(()), error), nc.delta_rule(1), (np.zeros(1),)
    )
    run = train(epochs=4, resume=train(epochs=2))
    assert run.train_error.tolist() == [0, 1000, 2000 - 1, 3000 - 3, 4000 - 6]


def test_a_stream_may_drift_and_a_check_draws_at_its_own_step():
    stream = nc.stream(lambda key, *, step: {"target": step.astype("f4")}, 6)
    learner = nc.Learner(lambda key: jnp.zeros(()), lambda w, pattern: (w - pattern["target"]) ** 2 / 2)
    train = partial(
        nc.train, KEY, learner, nc.delta_rule(0.5), stream, batch_size=2, record=lambda c: c.params
    )
    run = train(epochs=3, resume=train(epochs=2))
    # Each update takes the weight all the way to that step's target, which is then one behind.
    assert (run.records.tolist(), run.train_error.tolist()) == ([0, 2, 5, 8], [0, 0.5, 0.5, 0.5])


def test_a_rule_may_ask_for_the_batch_and_its_weights():
    def update(grads, state, params=None, *, batch, weights):
        return jax.tree.map(jnp.zeros_like, grads), state + weights @ batch[0]

    adding = optax.GradientTransformation(lambda params: jnp.zeros(3), update)
    chained = optax.chain(
        optax.GradientTransformationExtraArgs(
            adding.init, lambda *a, batch, weights, **_: update(*a, batch=batch, weights=weights)
        )
    )
    for net, rule in ((NET, adding), (LINE, chained)):
        run = nc.train(KEY, net, rule, DATA, epochs=1, batch_size=4)
        assert_close(jax.tree.leaves(run.state), [DATA[0].sum(0)], 1e-5)


def test_a_rule_maker_may_ask_for_a_key_that_depends_on_the_seed_alone():
    def make_rule(key, eta):
        draw = jax.random.uniform(key)
        return optax.GradientTransformation(lambda params: draw, lambda grads, state, params: (grads, state))

    draws = nc.sweep(KEY, LINE, make_rule, RATES, DATA, epochs=0).runs.state
    assert draws[0] == draws[2] != draws[1] == draws[3]


def test_a_record_and_a_criterion_may_ask_for_settings():
    settings = nc.grid(eta=[0.1, 0.2], limit=[2, 3])
    options = dict(
        record=lambda check, eta: eta * check.epoch, stop=lambda check, limit: check.epoch >= limit
    )
    runs = nc.sweep(KEY, NET, nc.momentum, settings, DATA, epochs=5, **options).runs
    assert runs.epochs.tolist() == [2, 3, 2, 3]
    assert_close(runs.records[:, -1], settings["eta"] * settings["limit"], 1e-6)


def test_a_start_keeps_adams_moments_and_restarts_its_schedule():
    def rule(rate):
        return optax.adam(lambda count: rate / (1 + count))

    def by_hand(params, state, rate, data):
        for _ in range(3):
            grads = jax.grad(lambda p: jnp.sum((data[0] @ p["w"] - data[1][:, 0]) ** 2) / 2)(params)
            changes, state = rule(rate).update(grads, state, params)
            params = optax.apply_updates(params, changes)
        return params, state

    params, state = by_hand({"w": jnp.zeros(3)}, rule(0.1).init({"w": jnp.zeros(3)}), 0.1, DATA)
    expected, _ = by_hand(params, (state[0], rule(0.2).init(params)[1]), 0.2, OTHER)
    first = nc.train(KEY, LINE, rule(0.1), DATA, epochs=3)
    second = partial(nc.train, KEY, LINE, rule(0.2), OTHER, steps=3)
    swept = nc.sweep(KEY, LINE, rule, {"rate": [0.5, 0.2]}, OTHER, steps=3, start=first)[1]
    for run in (second(start=first), jax.jit(lambda run: second(start=run))(first), swept):
        assert_close(run.last_params, expected, 1e-5)
        assert (run.steps, run.state[0].count, run.state[1].count, len(run.train_error)) == (3, 6, 3, 4)


def test_a_start_takes_the_new_numbers_of_a_rule_and_cools_anew():
    injected = optax.inject_hyperparams(optax.sgd)
    first = nc.train(KEY, NET, injected(0.1, momentum=0.9), DATA, epochs=2)
    second = nc.train(KEY, NET, injected(0.5, momentum=0.9), DATA, epochs=0, start=first)
    assert (second.state.hyperparams["learning_rate"], second.state.count) == (0.5, 0)
    assert_identical(second.state.inner_state, first.state.inner_state)
    cold = nc.train(KEY, NET, nc.anneal(), DATA, epochs=20)
    again = partial(nc.train, member_key(1), NET, nc.anneal(), DATA, epochs=20)
    assert_close(again(start=cold), again(params=cold.last_params), 1e-5)


def test_each_row_of_a_sweep_starts_from_its_own_parent(tmp_path):
    settings = nc.grid(hidden=[2, 3, 5], eta=[0.1, 0.3])
    first, parents = nc.sweep(KEY, NET, nc.momentum, settings, DATA, epochs=3), [1, 1, 3, 2, 4, 4]
    nc.save(tmp_path / "file", first[parents])
    second = nc.sweep(KEY, NET, nc.momentum, settings, OTHER, epochs=2, start=nc.load(tmp_path / "file"))
    alone = nc.train(member_key(0), first[3].net, nc.momentum(0.1), OTHER, epochs=2, start=first[3])
    assert_close(second[2].last_params, alone.last_params, 1e-5)
    assert not np.allclose(second[2].last_params[0].weights, first[3].last_params[0].weights)


def test_a_start_that_does_not_fit_is_refused():
    run = nc.train(KEY, NET, nc.momentum(0.1), DATA, epochs=0)
    for net, rule, more, message in [
        (nc.Network((3, 5, 1)), nc.momentum(0.1), {}, "other parameters than this model"),
        (NET, optax.adam(0.1), {}, "another rule"),
        (NET, nc.momentum(0.1), {"params": run.params}, "params and start both"),
        (NET, nc.momentum(0.1), {"resume": run}, "resume and start both"),
    ]:
        with pytest.raises(ValueError, match=message):
            nc.train(KEY, net, rule, DATA, epochs=1, start=run, **more)
    two = nc.sweep(KEY, NET, nc.momentum, {"eta": [0.1, 0.2]}, DATA, epochs=0)
    with pytest.raises(ValueError, match="start has 2 members"):
        nc.sweep(KEY, NET, nc.momentum, RATES, DATA, epochs=1, start=two)


def test_a_learners_params_may_be_stacked():
    stack = {"w": np.arange(9, dtype="f4").reshape(3, 3)}
    sweep = partial(nc.sweep, KEY, LINE, nc.momentum, data=DATA, epochs=0)
    assert_identical(sweep({"params": stack, "eta": [0.1] * 3}).runs.params, stack)
    result = sweep(nc.grid(seed=[0, 1], params=stack, eta=[0.1, 0.2]))
    expected = nc.grid(seed=[0, 1], row=range(3), eta=[0.1, 0.2])
    assert_identical(result.runs.params["w"], stack["w"][expected["row"]])
    assert_identical([result.settings[name] for name in ("seed", "eta")], [expected["seed"], expected["eta"]])


def test_optax_states_of_one_shape_are_told_apart():
    run = nc.train(KEY, NET, optax.sgd(0.1, momentum=0.9), DATA, epochs=1)
    with pytest.raises(ValueError, match="another rule"):
        nc.train(KEY, NET, optax.rmsprop(0.1), DATA, epochs=1, start=run)


def test_a_resumed_run_takes_its_new_injected_numbers():
    injected = optax.inject_hyperparams(optax.sgd)
    run = nc.train(KEY, LINE, injected(0.01), DATA, epochs=2)
    assert_identical(
        nc.train(KEY, LINE, injected(0.0), DATA, epochs=4, resume=run).last_params, run.last_params
    )


def test_steps_are_never_miscounted_after_a_change_of_batch_size():
    train = partial(nc.train, KEY, LINE, nc.delta_rule(0.01), DATA)
    assert train(epochs=3, resume=train(epochs=2, batch_size=5)).steps is None
    with pytest.raises(ValueError, match="another batch_size"):
        train(steps=3, resume=train(steps=2, batch_size=5))


def test_a_trace_resumes_a_run_that_it_closes_over():
    train = partial(nc.train, KEY, LINE, nc.delta_rule(0.01), DATA)
    run = train(epochs=2, batch_size=5)
    traced, plain = jax.jit(lambda: train(epochs=3, resume=run))(), train(epochs=3, resume=run)
    assert_close(traced.last_params, plain.last_params)
    assert traced.steps is None


def test_a_trace_refuses_a_run_that_is_past_its_end_but_not_one_that_stopped_before_it():
    train = partial(nc.train, KEY, LINE, nc.delta_rule(0.01), DATA)
    resumed = jax.jit(lambda run: train(epochs=5, resume=run))
    run = resumed(train(epochs=9, stop=lambda check: check.epoch == 3))
    assert (run.status, run.epochs) == ("FINISHED", 5)
    assert_close(run.last_params, train(epochs=5).last_params)
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="9 are done already"):
        jax.block_until_ready(resumed(train(epochs=9)))


def test_a_checkpoint_tells_a_start_from_a_resumption(tmp_path):
    sweep = partial(nc.sweep, KEY, NET, nc.momentum, RATES, DATA)
    first = sweep(epochs=2)
    sweep(epochs=4, start=first, checkpoint=tmp_path / "file")
    with pytest.raises(ValueError, match="another job"):
        sweep(epochs=4, resume=first, checkpoint=tmp_path / "file")


def test_members_go_on_from_steps_between_checks_each_from_its_own():
    arguments, options = (KEY, LINE, nc.momentum), dict(batch_size=3, check_every=10)
    whole = nc.sweep(*arguments, {"eta": [0.001, 0.01, 0.003]}, DATA, steps=45, **options)
    halved = nc.halving(*arguments, whole.settings, DATA, steps=39, **options)
    assert halved.runs.steps.tolist() == [13, 39, 13]
    resumed = nc.sweep(*arguments, whole.settings, DATA, steps=45, resume=halved, **options)
    traced = jax.jit(
        lambda run: nc.train(member_key(0), LINE, nc.momentum(0.001), DATA, steps=45, resume=run, **options)
    )
    assert_close(traced(halved[0]).train_error, whole[0].train_error, 1e-5)
    assert_close(resumed.runs.train_error, whole.runs.train_error, 1e-5)


def test_a_checkpoints_members_are_not_resumed_in_another_order(tmp_path):
    nc.sweep(KEY, NET, nc.momentum, {"eta": [0.1, 0.3]}, DATA, epochs=2, checkpoint=tmp_path / "file")
    with pytest.raises(ValueError, match="another order"):
        nc.sweep(
            KEY,
            NET,
            nc.momentum,
            {"eta": [0.3, 0.1]},
            DATA,
            epochs=4,
            resume=nc.load(tmp_path / "file")["sweep"],
        )
