"""What a newcomer is likely to try either works, or is refused with its remedy."""

import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure
from support import KEY

import ncjax as nc

BOWL = nc.BatchLearner(lambda key: jnp.zeros(()), lambda w, x: jnp.mean((w - x) ** 2))
ONES = (np.ones(8, "f4"),)
SETTINGS = {"eta": [0.1, 0.2, 0.3, 0.3], "alpha": [None, None, 0.1, 0.2], "name": list("aabb")}


def make_rule(name, eta, alpha):
    return nc.momentum(eta, alpha or 0.0)


def swept(data=ONES, settings=SETTINGS, **options):
    return nc.sweep(KEY, BOWL, make_rule, settings, data, **{"steps": 2} | options)


@pytest.fixture(scope="module")
def result():
    return swept(batch_size=2, record=lambda check: {"w": check.params})


def test_a_batch_size_that_the_data_names_still_sets_the_batches():
    def data(batch_size):
        return (np.ones(4 * batch_size, "f4"),)

    settings = nc.grid(name="a", eta=0.1, alpha=0.0, batch_size=[2])
    assert swept(data, settings, steps=8).runs.epochs.tolist() == [2]
    assert swept(data, settings, steps=8, batch_size=4).runs.epochs.tolist() == [4]


def test_a_sweep_in_steps_has_its_best_step_in_the_frame(result):
    assert result.to_frame()["best_step"].tolist() == [2] * 4


def test_a_setting_that_other_rules_leave_empty_has_an_edge(result):
    assert result.best_setting == {"eta": 0.3, "alpha": 0.2, "name": "b"}
    assert "alpha = 0.2 is the highest tried" in str(result)


def test_pictures_say_what_became_of_the_other_settings(result):
    heatmap = nc.plot.heatmap(result, "eta", "name", ax=Figure().subplots())
    response = nc.plot.response(result, "eta", "name", "w", ax=Figure().subplots())
    assert heatmap.get_title() == "each cell is the mean over alpha"
    assert response.get_title() == "each point at its best alpha,\nby lowest training error"


def test_a_guess_that_cannot_work_gets_its_remedy(result, tmp_path):
    nc.save(tmp_path / "sweep.npz", result)
    for guess, remedy in [
        (lambda: result[{"name": "a"}], "by a mask"),
        (lambda: result.summary(lambda run: run.steps), "pass its results"),
        (lambda: swept(check_every=np.geomspace(1, 2, 3)), "round them"),
        (lambda: nc.load(tmp_path / "sweep.npz", like=result[0]), "holds a Sweep"),
        (lambda: nc.load(tmp_path / "sweep.npz", like=result[:1]), "as many members"),
    ]:
        with pytest.raises((TypeError, ValueError), match=remedy):
            guess()
