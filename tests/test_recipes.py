"""Each program in docs/recipes.md runs, and does what its text says."""

import re

import matplotlib
import numpy as np
import optuna
import pytest
from support import ROOT, assert_identical, output_of, python

matplotlib.use("Agg")
pytestmark = pytest.mark.long
PAGE = (ROOT / "docs" / "recipes.md").read_text("utf-8")
CODE = dict(re.findall(r"^#+ ([^\n]*)\n.*?```python\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE))


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(heading):
    """Run a recipe after the page's first lines, and return its variables."""
    exec(CODE["Recipes"] + CODE[heading], variables := {})
    return variables


def test_no_recipe_is_left_out():
    assert PAGE.count("```python") == len(CODE) == 8


def test_widening_moves_the_best_setting_off_the_edge():
    names = run("Widening a study")
    narrow, wide = names["narrow"], names["wide"]
    assert ["edge" in repr(result) for result in (narrow, wide)] == [True, False]
    assert_identical(wide[(wide.settings["eta"] < 0.01) & (wide.settings["seed"] < 4)].runs, narrow.runs)


def test_each_rule_has_its_own_settings():
    table = run("Rules with settings of their own")["result"].summary()
    assert table["members"].tolist() == [4] * 4
    assert (table["eta"].isna() == (table["name"] == "anneal")).all()
    assert np.isfinite(table["mean"]).all()


def test_a_table_with_text_is_learnt():
    names = run("A table with text or missing values")
    assert names["model"].score(names["encoder"].transform(names["frame"]), list("nyynny")) == 1


def test_two_rules_are_tuned_inside_the_grid_and_compared_on_fresh_seeds(capsys):
    names = run("Comparing two rules fairly")
    assert all(0.0001 < best["rate"] < 10 for best in (names["winners"].a, names["winners"].b))
    assert not set(names["fresh"].settings["seed"]) & set(names["tuning"].settings["seed"])
    assert "over 20 paired seeds" in capsys.readouterr().out


def test_optuna_needs_no_compilation_after_its_first_round(compilations, monkeypatch):
    tell, counts = optuna.Study.tell, []
    monkeypatch.setattr(optuna.Study, "tell", lambda *args: counts.append(len(compilations)) or tell(*args))
    errors = [trial.value for trial in run("Optuna's ask and tell")["search"].trials]
    assert counts == [counts[0]] * 64
    assert np.median(errors[-16:]) < np.median(errors[:16])


def test_a_population_beats_its_first_rates():
    names = run("Population-based training")
    nc, options = names["nc"], dict(epochs=50, batch_size=16, validation=names["validation"])
    fixed = {"eta": np.geomspace(0.00001, 0.0001, 16), "seed": range(16)}
    plain = nc.sweep(names["key"], names["net"], nc.momentum, fixed, names["train"], **options)
    assert names["population"].runs.best_error.min() < plain.runs.best_error.min() / 2


def test_a_dask_cluster_outlives_a_killed_worker(tmp_path):
    """The script itself compares its result with that of one process."""
    (tmp_path / "cluster.py").write_text(CODE["A sweep on a Dask cluster"], "utf-8")
    assert "Sweep of 192 members" in output_of(python("cluster.py", cwd=tmp_path))
