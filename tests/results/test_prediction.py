"""From a table to answers: scaling, names, labels and scores are right, or refused with the cause."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import KEY, XOR, assert_close, problem

import ncjax as nc

LINE, UNIT = nc.Network((2, 1), output="linear"), nc.Network((2, 1))
FIRST = (nc.Layer(np.array([[1.0, 0]]), np.zeros(1)),)
FRAME = pd.DataFrame({"a": [100.0, 110, 130, 140], "b": [3.0, 1, 4, 1]})
SIZES = nc.standardize(nc.dataset(FRAME, labels=list("SSLL"), classes=["S", "L"]))


@given(st.floats(1e-9, 1e4), st.sampled_from([-1, 1]), st.sampled_from([np.float32, np.float64]))
def test_a_column_that_differs_by_rounding_is_only_centred(size, sign, dtype):
    value = dtype(sign * size)
    x = np.array([[value], [np.nextafter(value, dtype(0))], [value]])
    once = nc.standardize((x, [0, 1, 0]), ([[float(value) + 1e-4]], [0]))
    for train, other in (once, nc.standardize(*once)):
        assert abs(train.x).max() < 1e-6 * size
        assert other.x[0, 0] == pytest.approx(1e-4, abs=1e-6 * size)


@pytest.mark.parametrize(
    "column", [1e-20 * np.arange(4), 1 + 1e-11 * np.arange(4), 2e18 + 1e3 * np.arange(4)]
)
def test_a_small_but_real_spread_is_scaled(column):
    assert nc.standardize((column[:, None], np.zeros(4))).x.std() == pytest.approx(1, rel=1e-3)


def test_only_target_columns_beyond_one_are_scaled_by_default():
    x, d = np.array([[0.0], [1]]), np.array([[3e5, -1, 0], [5e5, 0.5, -2]])
    assert_close(nc.standardize((x, d)).d, np.array([[-1, -1, 1], [1, 0.5, -1]]))
    assert_close(jax.jit(lambda d: nc.standardize((x, d)).d)(d), np.array([[-1, -1, 1], [1, 0.5, -1]]))
    assert_close(nc.standardize((x, d), targets=True).d, np.array([[-1.0, -1, 1], [1, 1, -1]]))
    assert_close(nc.standardize((x, d), targets=False).d, d)


def test_targets_with_a_tiny_range_are_scaled_and_constant_ones_are_not():
    x, d = np.array([[0.0], [1]]), np.array([[0.002, 0.9, 1, 0.3, 0.1], [0.0021, 0.909, 1, 0.1 + 0.2, 0.111]])
    expected = np.array([[-1, -1, 1, 0.3, 0.1], [1, 1, 1, 0.3, 0.111]])
    assert_close(nc.standardize((x, d)).d, expected)
    assert_close(jax.jit(lambda d: nc.standardize((x, d)).d)(d), expected, 1e-4)
    identity = (nc.Layer(np.ones((1, 1)), np.zeros(1)),)
    model = nc.Model(nc.Network((1, 1), output="linear"), identity, nc.standardize((x, d[:, 0])))
    assert_close(model.predict(x), d[:, 0])


def test_large_targets_are_learnt_and_scored_in_their_own_units():
    x = problem(40, 2, 1)[0]
    raw = nc.dataset(x, d := 3e5 + 2e4 * x[:, 0] + 1e3 * x[:, 1] ** 2)
    train = nc.standardize(raw)
    model = nc.train(KEY, nc.Network((2, 4, 1), "tanh", "linear"), nc.rprop(), train, epochs=100).model()
    r2 = 1 - np.mean((model.predict(x) - d) ** 2) / d.var()
    assert r2 > 0.99
    assert (model.score(raw), model.score(train)) == pytest.approx((r2, r2))


@pytest.mark.parametrize(
    "part",
    [
        lambda x: x,
        lambda x: x[1:3],
        lambda x: x[[3, 0]],
        lambda x: x[x[:, 0] > 0].astype(np.float32),
        lambda x: [x[0]],
        lambda x: np.asarray(x[:2]),
        lambda x: np.vstack([x, x + 0.01]),
        lambda x: nc.dataset(x, XOR[1]),
    ],
)
def test_scaled_inputs_are_not_scaled_twice(part, tmp_path):
    nc.save(tmp_path / "set", SIZES)
    for data in (SIZES, SIZES[np.arange(4)], nc.load(tmp_path / "set")):
        with pytest.raises(ValueError, match=r"twice.*model\.predict\(test\)"):
            nc.Model(UNIT, FIRST, SIZES).predict(part(data.x))


def test_scaled_inputs_serve_wherever_they_are_right():
    model = nc.Model(UNIT, FIRST, SIZES)
    assert model.predict(model.raw_inputs(SIZES)).tolist() == model.predict(SIZES).tolist() == list("SSLL")
    assert_close(nc.Model(UNIT, FIRST, (SIZES.x, XOR[1])).outputs(SIZES.x), model.outputs(FRAME))
    assert isinstance(SIZES.x.max(), float)


@pytest.mark.parametrize(
    "row",
    [
        pd.Series({"b": 7, "note": "text", "a": 2}),
        {"b": 7, "a": 2},
        collections.namedtuple("Row", "Index b a")(0, 7, 2),
        pl.DataFrame({"b": [7], "a": [2]}).row(0, named=True),
    ],
)
def test_a_named_row_is_matched_by_name(row):
    model = nc.Model(LINE, FIRST, (FRAME, XOR[1]))
    assert model.predict(row).tolist() == [2]
    assert model.outputs([row, {"a": 5, "b": 0}]).tolist() == [[2], [5]]
    assert nc.dataset([{"a": 5, "b": 0}, row], [0, 1]).x.tolist() == [[5, 0], [2, 7]]
    with pytest.raises(ValueError, match=r"Row 1 of x lacks the column\(s\) \['b'\]"):
        model.predict([row, {"a": 5, "B": 0}])


def test_a_column_is_not_taken_for_a_row():
    frame = pd.DataFrame([1.0, 2.0])
    model = nc.Model(nc.Network((1, 1)), (nc.Layer([[1.0]], [0.0]),), (frame, [0, 1]))
    with pytest.raises(ValueError, match="reshape"):
        model.predict(frame[0])


def test_boolean_column_names_are_names():
    frame = pd.DataFrame({True: [1.0, 2], False: [3.0, 4]})
    assert nc.Model(LINE, FIRST, (frame, [0, 1])).predict(frame.iloc[:, ::-1]).tolist() == [1, 2]


@pytest.mark.parametrize("odd", ["Sí", "sí ", "\xa0sí", "si\u0301", "ｓí", "", "  "])
def test_a_stray_spelling_is_no_class_unless_it_is_listed(odd):
    labels = ["no", "sí", odd, "no"]
    with pytest.raises(ValueError, match=r"row 2.*classes="):
        nc.dataset(FRAME, labels=labels)
    assert nc.dataset(FRAME, labels=labels, classes=labels[:3]).labels.tolist() == labels


@pytest.mark.parametrize(
    "d", [[0.1, 0.7, 0.8, 0.2], [1, 2, 2, 1], [-1, 1, 1, -1], [[0, 1], [1, 1], [1, 0], [0, 1]]]
)
def test_accuracy_refuses_targets_that_are_not_classes(d):
    net = nc.Network((2, np.size(d[0])), output="linear")
    with pytest.raises(ValueError, match="accuracy is for classes"):
        nc.accuracy(net, nc.init(KEY, net), (XOR[0], d))


def test_accuracy_takes_softened_targets():
    assert nc.accuracy(UNIT, FIRST, (SIZES.x, [0.1, 0.9, 0.9, 0.9])) == 0.75


def test_a_score_goes_by_label_and_refuses_other_classes():
    model = nc.Model(UNIT, FIRST, SIZES)
    assert model.score(nc.dataset(FRAME, labels=list("SLLL"))) == 0.75  # Its classes are in another order.
    assert model.score(FRAME, list("SLLL")) == 0.75
    with pytest.raises(ValueError, match=r"'XL' in row 2 is not among the classes \('S', 'L'\)"):
        model.score(nc.dataset(FRAME, labels=["L", "L", "XL", "XL"]))
    with pytest.raises(ValueError, match="numeric targets, but the model has classes"):
        model.score(nc.dataset(FRAME, XOR[1]))


@pytest.mark.parametrize("rule", [nc.delta_rule(0.1), nc.anneal(temperature=0)], ids=["descent", "annealing"])
def test_a_vector_in_a_loss_weights_the_outputs(rule):
    c, (x, d) = jnp.array([0.0, 1, 5]), problem(3, 2, 3)
    net = nc.Network((2, 3), loss=nc.Loss(lambda y, d: c * (y - d) ** 2, lambda y, d: 2 * c * (y - d)))

    def by_hand(params):
        return (c[None] * (nc.forward(net, params, x) - d) ** 2).sum()

    run = nc.train(KEY, net, rule, (x, d), epochs=30)
    assert_close(3 * run.train_error[-1], by_hand(run.last_params), 1e-5)
    assert_close(nc.backprop(net, run.params, (x, d)), jax.grad(by_hand)(run.params), 1e-5)
    assert (np.diff(run.train_error) <= 1e-6).all()
    assert run.train_error[-1] < run.train_error[0] / 2


def test_a_loss_or_an_activation_of_another_shape_is_refused():
    data, c = problem(3, 2, 3), jnp.arange(3.0)
    net = nc.Network((2, 3), loss=nc.Loss(lambda y, d: jnp.sum((y - d) ** 2), lambda y, d: 2 * (y - d)))
    with pytest.raises(ValueError, match="one value for each"):
        nc.error(net, nc.init(KEY, net), data)
    net = nc.Network((2, 3), output=nc.Activation(lambda s: c * s, lambda s, y: c))
    with pytest.raises(ValueError, match="all units alike"):
        nc.error(net, nc.init(KEY, net), data)


def test_a_pair_is_scored_as_its_dataset_is():
    x = np.linspace(-1, 1, 9)[:, None]
    model = nc.Model(nc.Network((1, 1), output="linear"), (nc.Layer([[1.0]], [0.0]),), (x, x))
    assert model.score((x, 2 * x)) == model.score(x, 2 * x) == pytest.approx(0.75)
