"""A model refuses inputs that are plainly on another scale, and answers those that are merely unusual."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import datasets
from sklearn.preprocessing import StandardScaler
from support import KEY, assert_close

import ncjax as nc

TABLES = {
    name: getattr(datasets, f"load_{name}")().data
    for name in ("iris", "wine", "breast_cancer", "digits", "diabetes")
}
each_table = pytest.mark.parametrize("x", TABLES.values(), ids=TABLES)


def parts(x):
    return nc.split(KEY, (x, np.zeros(len(x))), (0.7, 0.3))


def adder(train):
    """A model whose answer is the sum of its inputs, after any scaling."""
    inputs = train.x.shape[1]
    params = (nc.Layer(np.ones((1, inputs)), np.zeros(1)),)
    return nc.Model(nc.Network((inputs, 1), output="linear"), params, train)


@each_table
def test_standardized_numbers_are_refused_whatever_holds_them(x):
    raw_train, raw_test = parts(x)
    train, test = nc.standardize(raw_train, raw_test)
    plain = np.array(test.x)
    forms = [plain, jnp.asarray(plain), plain.tolist(), pd.DataFrame(plain), pl.DataFrame(plain), plain[:5]]
    forms += [nc.dataset(plain, test.d), np.vstack([raw_test.x, plain])]
    for model in (adder(train), adder(raw_train)):
        for form in forms:
            with pytest.raises(ValueError, match=r"looks standardized.*row \d+ has.*model\.predict\(test\)"):
                model.predict(form)
        assert_close(model.predict(test), model.predict(raw_test.x), 1e-3)


def test_a_single_standardized_row_or_column_is_refused():
    train, test = nc.standardize(*parts(TABLES["wine"]))
    model = adder(train)
    for row in test.x.tolist():
        with pytest.raises(ValueError, match="looks standardized"):
            model.predict([row])
    train, test = nc.standardize(*parts(np.linspace(30, 200, 100)[:, None]))
    with pytest.raises(ValueError, match="looks standardized"):
        adder(train).predict(test.x.tolist())
    assert adder(train).predict(np.linspace(0, 2, 9)[:, None]).max() < 0


@each_table
def test_unusual_raw_rows_are_answered(x):
    train, test = parts(x)
    model, scaler = adder(nc.standardize(train)), StandardScaler().fit(train.x)
    rows = test.x[:20]
    unusual = [rows, 3 * rows - 2 * scaler.mean_, 1e3 * rows, -rows, 0 * rows, 0 * rows + 1]
    for outlier in (-9999, 0.5, 0):
        unusual.append(np.where(np.eye(*rows.shape, dtype=bool), outlier, rows))
        unusual.append(np.column_stack([np.full(20, outlier), rows[:, 1:]]))
    for each in unusual:
        for some in (each, *each[:4, None]):
            np.testing.assert_allclose(model.predict(some), scaler.transform(some).sum(1), 1e-3, 1e-3)


@given(st.integers(0, 2**16), st.floats(0.1, 5), st.floats(-3, 3))
def test_no_training_row_is_refused_however_skewed_the_table(seed, skew, offset):
    x = offset + np.exp(skew * np.random.default_rng(seed).normal(size=(30, 3)))
    for train in (raw := nc.dataset(x, np.zeros(30)), nc.standardize(raw)):
        model = adder(train)
        for rows in (x, *x[:, None]):
            assert_close(model.raw_inputs(rows), rows)


@pytest.mark.parametrize("reach", [1, 2, 3, 10])
def test_a_grid_around_the_training_set_is_answered(reach):
    model = adder(nc.standardize(parts(np.random.default_rng(0).random((100, 2)))[0]))
    grid = np.stack(np.meshgrid(*[np.linspace(-reach, reach, 20)] * 2), -1).reshape(-1, 2)
    assert_close(model.raw_inputs(grid), grid)


@each_table
def test_a_model_of_standardized_numbers_refuses_the_set_whose_scaling_it_would_undo(x):
    train, test = nc.standardize(*parts(x))
    for numbers in (train.x, train.x.tolist(), train.x[::2]):
        model = adder(nc.dataset(numbers, np.zeros(len(numbers))))
        assert_close(model.predict(test.x), np.asarray(test.x).sum(1), 1e-4)
        with pytest.raises(ValueError, match=r"standardized already.*train on the standardized Dataset"):
            model.predict(test)


@pytest.mark.parametrize("name", ["iris", "wine", "breast_cancer"])
def test_a_model_of_standardized_numbers_refuses_raw_ones(name):
    scaled = StandardScaler().fit_transform(TABLES[name])
    model = adder(nc.dataset(scaled, np.zeros(len(scaled))))
    with pytest.raises(ValueError, match="standardized already, but x looks raw"):
        model.predict(TABLES[name])
    assert_close(model.predict(3 * scaled), 3 * scaled.sum(1), 1e-4)


def test_every_way_to_train_keeps_the_statistics_of_the_rows_that_count():
    x = np.float32(TABLES["iris"])
    net, weights, d = nc.Network((4, 1)), np.arange(150) % 3, np.zeros(150)
    data, repeated = nc.dataset(x, d, weights=weights), np.repeat(x, weights, axis=0)

    def train(data):
        return nc.train(KEY, net, nc.delta_rule(0.1), data, epochs=1)

    folded = nc.sweep(KEY, net, nc.delta_rule(0.1), {"seed": [0]}, data, epochs=1, folds=2)
    for run, rows in [(train((x, d)), x), (jax.jit(train)(data), repeated), (folded[1], repeated)]:
        expected = rows.mean(0), rows.std(0), rows.min(0), rows.max(0)
        assert_close(run.model().train.x_statistics, expected, 1e-5)


@pytest.mark.filterwarnings("error:validation looks")
def test_a_validation_set_on_another_scale_is_not_taken_in_silence():
    raw_train, raw_test = parts(TABLES["wine"])
    train, test = nc.standardize(raw_train, raw_test)
    net = nc.Network((13, 1), output="linear")
    learner = nc.Learner(lambda key: jnp.zeros(13), lambda w, x, d: (w @ x - d) ** 2)

    def pair(data):
        return np.array(data.x), data.d[:, 0]

    def start(model, data, validation):
        jax.eval_shape(
            lambda: nc.train(KEY, model, nc.delta_rule(0.1), data, epochs=0, validation=validation).best_error
        )

    with pytest.raises(ValueError, match=r"validation looks raw.*row \d+ has.*nc\.standardize"):
        start(learner, train, pair(raw_test))
    with pytest.warns(UserWarning, match="validation looks standardized"):
        start(net, raw_train, pair(test))
    with pytest.warns(UserWarning, match="validation looks raw"):
        nc.sweep(KEY, net, nc.delta_rule, {"eta": [0.1]}, pair(train), epochs=1, validation=pair(raw_test))
    x = np.random.default_rng(0).normal(size=(102, 13))
    start(net, (x[:2], x[:2, 0]), (x[2:], x[2:, 0]))  # Two rows show no scale.
    run = nc.train(KEY, net, nc.delta_rule(0.1), pair(train), epochs=0, validation=pair(test))
    assert_close(run.best_error, nc.error(net, run.params, test) / len(test))
