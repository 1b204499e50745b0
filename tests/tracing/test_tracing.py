"""A member gets what `train` gets from calling the same functions with its row, and quickly."""

import enum
import operator
from dataclasses import InitVar, dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from support import KEY, XOR, assert_close

import ncjax as nc

MEAN = nc.Learner(lambda key: jnp.zeros(()), lambda w, d: (w - d) ** 2)
FIRST = nc.Learner(lambda key: jnp.zeros(()), lambda w, x: x + 0 * w)
"""Its error is the data, so a sweep of no epochs shows what each member was given."""
RULE, DATA = nc.delta_rule(0.1), (np.float32([1, 2]),)
SECONDS = 1.7e9 + np.arange(8.0)


def given_to(function, values):
    """The number that each member gets from `function(value)`, and how often that was called."""
    calls = []

    def data(value):
        calls.append(value)
        number = function(value)
        return (jnp.full(1, number, float) if isinstance(number, jax.Array) else np.full(1, number, float),)

    return nc.sweep(KEY, FIRST, RULE, {"value": values}, data, epochs=0).runs.train_error[:, 0], len(calls)


def steps_of(make_rule, values):
    """Each member's weight after a few updates, and how often `make_rule` was called."""
    calls = []

    def counted(value):
        calls.append(value)
        return make_rule(value)

    return nc.sweep(KEY, MEAN, counted, {"value": values}, DATA, epochs=5).runs.last_params, len(calls)


@pytest.mark.parametrize(
    "function",
    [
        lambda origin: (SECONDS - origin)[3],
        lambda origin: np.float64(1.7e9) - origin,
        lambda origin: abs(-origin + 1.7e9) % 7,
        lambda origin: round(origin / 10, 1) - 1.7e8,
        lambda origin: (origin > 1.7e9 + 1) + (origin < 1e10) + 0.0,
        lambda origin: jnp.float32(origin) - 1.7e9,  # Here a real call has single precision too.
    ],
)
def test_arithmetic_on_a_setting_has_the_precision_of_a_real_call(function):
    """Only the rows between the extremes would lose digits, so no check of the extremes could tell."""
    values = [0.0, 1.7e9 + 1, 1.7e9 + 2, 1.7e9 + 3, 1.7e9 + 4, 1e13]
    numbers, calls = given_to(function, values)
    np.testing.assert_allclose(numbers, [function(value) for value in values], 1e-6)
    assert calls < len(values)


OPERATORS = st.sampled_from([operator.add, operator.sub, operator.mul, operator.truediv, operator.lt])
CONSTANTS = st.builds(
    lambda kind, value: kind(value),
    st.sampled_from([float, int, np.float32, np.float64]),
    st.sampled_from([1, 3, 1 + 1e-9, 1e4]),
)


@given(st.lists(st.tuples(OPERATORS, CONSTANTS, st.booleans()), min_size=1, max_size=4))
def test_random_arithmetic_on_a_setting_gives_what_python_does(steps):
    def function(value):
        for operation, constant, is_first in steps:
            swaps = not is_first and operation is not operator.truediv
            value = 1.0 * (operation(constant, value) if swaps else operation(value, constant))
        return value

    values = [-2.0, 1 - 1e-9, 1.0, 1 + 2e-9, 3.0000001, 2e4]
    numbers, calls = given_to(function, values)
    np.testing.assert_array_equal(numbers, np.float32([function(value) for value in values]))
    assert calls < len(values)


def test_a_decay_near_one_keeps_its_digits():
    values = [0.9, 0.999, 0.99999, 0.999999, 0.9999999]
    weights, calls = steps_of(lambda b2: optax.adam(0.1, b2=b2), values)
    alone = [nc.train(KEY, MEAN, optax.adam(0.1, b2=b2), DATA, epochs=5).last_params for b2 in values]
    np.testing.assert_allclose(weights, alone, 1e-5)
    assert calls < len(values)


def tolerant(rate):
    try:
        return float(rate)
    except TypeError:
        return 0.0


@pytest.mark.parametrize(
    "rule",
    [
        lambda rate: nc.delta_rule(rate if isinstance(rate, float) else 0.0),
        lambda rate: nc.delta_rule(2 * rate if hasattr(rate, "shape") else rate),
        lambda rate: nc.delta_rule(tolerant(rate)),
        lambda rate: optax.scale(-rate if type(rate) is float else rate),
        lambda rate: optax.sgd(rate) if isinstance(rate, float) else optax.sign_sgd(rate),
        lambda rate: nc.delta_rule(lambda t: rate if np.isscalar(rate) and not hasattr(rate, "at") else 0.1),
    ],
)
def test_a_function_that_asks_for_its_settings_type_gets_real_ones(rule):
    rates = np.array([0.01, 0.03, 0.1, 0.2])
    assert_close(steps_of(rule, rates)[0], 1.5 * (1 - (1 - 4 * rates) ** 5), 1e-5)


def test_a_trace_that_is_right_for_one_width_is_not_trusted_for_the_others():
    def by_width(rate):
        def update(grads, state, params=None):
            width = len(grads[0].weights) if isinstance(rate, float) else 1
            return jax.tree.map(lambda g: -(rate / width) * g, grads), state

        return optax.GradientTransformation(lambda _: (), update)

    def swept(make_rule):
        settings = nc.grid(hidden=[1, 2, 3], rate=[0.5, 1.0])
        result = nc.sweep(KEY, nc.Network((2, 1, 1)), make_rule, settings, XOR, epochs=2)
        return result[settings["hidden"] == 3].runs.last_params

    with nc.plain_jax():
        assert_close(swept(by_width), swept(lambda rate, hidden: nc.delta_rule(rate / hidden)), 1e-6)


def test_an_error_of_one_rows_call_is_raised():
    with pytest.raises(ZeroDivisionError):
        steps_of(lambda rate: nc.delta_rule(1 / rate**2), [-1.0, 0.0, 1.0])


RULES = {
    "ours": nc.momentum,
    "adamw": lambda rate: optax.adamw(rate, weight_decay=1 / np.sqrt(2) * rate),
    "injected": lambda rate: optax.inject_hyperparams(optax.sgd)(jnp.sqrt(rate)),
    "array": lambda rate: nc.delta_rule(lambda t: (1 - jnp.asarray(rate)) * jnp.array(rate)),
    "schedule": lambda rate: optax.sgd(optax.cosine_decay_schedule(rate, 5)),
    "loop": lambda rate: nc.delta_rule(lambda t: lax.fori_loop(0, t, lambda i, a: a + rate / 5, rate)),
    "branch": lambda rate: nc.delta_rule(lambda t: lax.cond(rate < 0.1 * t, lambda: rate, lambda: 0.0)),
}


@pytest.mark.parametrize("name", RULES)
def test_many_rates_take_one_trace_and_two_real_calls(name):
    rates = np.linspace(0.01, 0.2, 50)
    weights, calls = steps_of(RULES[name], rates)
    assert calls == 3
    assert_close(
        weights[20], nc.train(KEY, MEAN, RULES[name](rates[20].item()), DATA, epochs=5).last_params, 1e-5
    )


def surrogate(gain):
    spike = jax.custom_vjp(lambda w: w)
    spike.defvjp(lambda w: (w, None), lambda _, g: (gain * g,))
    return spike


def test_a_setting_may_be_inside_a_custom_derivative():
    def net(gain):
        return nc.Learner(MEAN.init, lambda w, d: (surrogate(gain)(w) - d) ** 2)

    result = nc.sweep(KEY, net, RULE, {"gain": [1.0, 2.0]}, DATA, epochs=1)
    assert_close(result.runs.last_params, np.array([0.6, 1.2]), 1e-6)


def test_a_function_among_the_parameters_may_be_new_at_each_call_and_may_hold_a_setting():
    def sweep(holds):
        def net(gain):
            f = (lambda w: gain * w) if holds else (lambda w: w)
            outputs = lambda params, x: params[1](params[0]) * (1 if holds else gain)  # noqa: E731
            return nc.Learner(lambda _: (jnp.ones(()), f), outputs, outputs=outputs)

        return nc.sweep(KEY, net, RULE, {"gain": [2.0, 3.0]}, DATA, epochs=0)

    assert len(sweep(holds=False).parts) == 1
    assert sweep(holds=True).model(1).outputs([0.0]).tolist() == [3]


def test_with_rbg_keys_each_seed_has_its_own_data():
    """Under `jax.vmap`, such keys all draw from the first one."""
    drawn = []

    def data(key):
        drawn.append(jax.random.uniform(key, (1,)))
        return (drawn[-1],)

    result = nc.sweep(jax.random.key(0, impl="rbg"), FIRST, RULE, {"seed": range(3)}, data, epochs=0)
    assert sorted(result.runs.best_error) == sorted(a.item() for a in drawn[-3:])


@pytest.mark.parametrize("kind", ["learner", "network"])
def test_a_result_keeps_the_model_that_was_trained(kind):
    config = {"gain": 2.0}

    def net(size):
        gain = size * config["gain"]
        if kind == "network":
            unit = nc.Activation(lambda s: gain * s, lambda s, y: gain + 0 * s)
            return nc.Network((1, 1), output=unit, thresholds=False, init=lambda _, shape: jnp.ones(shape))
        return nc.Learner(
            lambda _: jnp.ones(1), lambda w, x, d: gain * w @ x, outputs=lambda w, x: gain * w * x
        )

    result = nc.sweep(
        KEY, net, RULE, nc.grid(size=[1.0, 2.0, 3.0], seed=[0, 1]), nc.dataset([[1]], [1]), epochs=0
    )
    config["gain"] = 100.0
    assert [result.model(i).predict([[1.0]]).item() for i in (2, 5)] == [4, 6]


class Up(NamedTuple):
    size: int


class Down(NamedTuple):
    size: int


class Shy(int):
    def __repr__(self):
        return "a number"


class Percent(float):
    pass


@dataclass
class Task:
    size: InitVar[int]

    def __post_init__(self, size):
        self.size = size


Level = enum.IntEnum("Level", ["LOW", "HIGH"])
LOOKALIKES = {
    "named tuples": ([Up(2), Down(2), (2,)], lambda v: len(type(v).__name__)),
    "sequences": ([["a"], ("a",)], lambda v: isinstance(v, list)),
    "numbers": ([None, 1, 1.0, True], lambda v: len(type(v).__name__) + isinstance(v, float)),
    "whole numbers in pairs": ([(2, 0.5), (3, 0.5)], lambda v: len(range(v[0]))),
    "enumeration": ([Level.LOW, Level.HIGH], lambda v: len(v.name)),
    "one printed text": ([Shy(1), Shy(2)], lambda v: v + isinstance(v, Shy)),
    "subclass of float": ([Percent(5), 5.0], lambda v: v / 100 if isinstance(v, Percent) else v),
    "undeclared attribute": ([Task(1), Task(2)], lambda v: v.size),
    "sets": ([frozenset([1]), frozenset([True])], lambda v: isinstance(min(v), bool)),
    "arrays of equal bytes": ([np.zeros((1, 2)), np.zeros((2, 1))], len),
    "masks": ([np.ma.array([[1.0, 2]], mask=mask) for mask in ([0, 1], [1, 0])], lambda v: v.sum()),
    "times": (np.array(["2020", "2021"], "datetime64[ns]"), lambda v: v.astype("datetime64[Y]").astype(int)),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_settings_that_look_alike_are_told_apart(name):
    values, function = LOOKALIKES[name]

    def data(value):
        return (np.full(1, function(value), "f4"),)

    result = nc.sweep(KEY, FIRST, RULE, {"value": values}, data, epochs=0)
    np.testing.assert_array_equal(result.runs.best_error, np.float32([function(value) for value in values]))
    assert len(list(result.by_setting())) == len(values)


def test_annotations_may_name_what_was_never_imported():
    def error(w: Missing, x: Missing, d: Missing, key: Missing = None) -> Missing:  # noqa: F821
        return jnp.sum((outputs(w, x) - d) ** 2)

    def outputs(w: Missing, x: Missing) -> Missing:  # noqa: F821
        return w @ x

    def net(size: Missing) -> Missing:  # noqa: F821
        return nc.Learner(lambda _: jnp.full(2, size), error, outputs=outputs)

    def rule(rate: Missing) -> Missing:  # noqa: F821
        return nc.delta_rule(rate)

    def target(x: Missing, d: Missing) -> Missing:  # noqa: F821
        return d

    def record(check: Missing) -> Missing:  # noqa: F821
        return check.data.mean(target)

    result = nc.sweep(KEY, net, rule, {"size": [2.0], "rate": [0.1]}, XOR, epochs=0, record=record)
    assert result.model(0).outputs(XOR[0]).tolist() == [0, 2, 2, 4]
    assert result.runs.records.tolist() == [[0.5]]
