"""A lone member's large batches are shared out over the cores, which changes its results only by rounding."""

import logging

import jax
import numpy as np
import pytest
from support import KEY, assert_close, assert_identical, descend_by_hand, problem

import ncjax as nc
from ncjax.scheduling import devices

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU's work is shared")
NET, DATA = nc.Network((100, 40, 2)), problem(1001, 100, 2)


@pytest.fixture(autouse=True)
def three_cores(monkeypatch, caplog):
    monkeypatch.setattr(devices, "cores", lambda: 3)
    caplog.set_level(logging.INFO, "ncjax")


def test_uneven_shares_learn_as_a_loop_by_hand_does_and_resume_exactly(float64, caplog):
    start, validation = nc.init(KEY, NET), problem(2, 100, 2, seed=1)
    options = dict(batch_size=801, shuffle=False, validation=validation, strict=True)

    def trained(epochs, **more):
        return nc.train(KEY, NET, nc.momentum(0.001), DATA, epochs=epochs, **options, **more)

    run = trained(3, params=start)
    assert "work for 3 member(s)" in caplog.text
    expected = descend_by_hand(NET, start, DATA, 0.001, 0.9, 3, 801)
    assert_close(run.last_params, expected)
    assert_close(run.train_error[-1], nc.error(NET, expected, DATA) / 1001)
    assert_close(run.validation_error[-1], nc.error(NET, expected, validation) / 2)
    assert_identical(trained(3, resume=trained(1, params=start)).last_params, run.last_params)


def test_the_largest_miss_is_that_of_all_the_shares(caplog):
    def record(check):
        return check.largest_miss

    run = nc.train(KEY, NET, nc.momentum(0.001), DATA, epochs=1, record=record, strict=True)
    assert "work for 3 member(s)" in caplog.text
    misses = np.abs(nc.forward(NET, run.last_params, DATA[0]) - DATA[1])
    assert run.records[-1] == pytest.approx(float(misses.max()), abs=1e-5)
