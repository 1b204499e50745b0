"""The scikit-learn estimators, on frames as people keep them. Most fits share a shape, and so a program."""

import datetime
import doctest
import io
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn import inspection, model_selection, pipeline, preprocessing
from sklearn.utils.estimator_checks import (
    check_sample_weight_equivalence_on_dense_data,
    estimator_checks_generator,
)
from support import assert_close, assert_identical

import ncjax as nc
from ncjax.estimators import Classifier, Regressor
from ncjax.estimators.encoding import Encoder

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "size": np.where(RNG.random(300) < 0.1, np.nan, RNG.integers(100, size=300)),
        "colour": RNG.choice(np.array(["red", "green", "blue", None]), 300),
        "shop": pd.Categorical(RNG.choice([10, 20, 30], 300)),
        "new": RNG.random(300) < 0.5,
        "year": 2020,
    }
)
VALUE = FRAME["size"].fillna(90) / 30 + 2 * (FRAME["colour"] == "red") - 2 * (FRAME["shop"] == 20)
LABELS = np.where(VALUE > 1.5, "dear", "cheap")
X, Y, D = FRAME[:200], LABELS[:200], VALUE[:200].to_numpy()
BRIEFLY = dict(epochs=60, hidden=8, cv=2, batch_size=200)
"""Options that spare a test the time of the default search."""
slow = pytest.mark.exhaustive


def fitted(x=X, y=Y, **options):
    weighing = {name: options.pop(name, None) for name in ("sample_weight", "groups")}
    return Classifier(random_state=0, **BRIEFLY | options).fit(x, y, **weighing)


@pytest.fixture(scope="module")
def classifier():
    return fitted()


@pytest.fixture(scope="module")
def regressor():
    return Regressor(random_state=0).fit(X, D)


def test_a_frame_as_it_comes_is_learnt_and_the_model_is_kept(classifier, tmp_path):
    assert classifier.score(FRAME[200:], LABELS[200:]) > 0.93
    nc.save(tmp_path / "model", classifier.model_)
    expected = nc.load(tmp_path / "model").predict_proba(classifier.encoder_.transform(FRAME))
    assert_identical(pickle.loads(pickle.dumps(classifier)).predict_proba(FRAME), expected)
    assert nc.estimators.Classifier is Classifier


def test_the_model_has_every_fold_of_the_best_quarter_of_the_settings(regressor):
    members = regressor.sweep_.to_frame()
    errors = members.groupby(["learning_rate", "weight_decay", "bin_decay"]).best_error.transform("mean")
    best = regressor.sweep_.model(np.sort(errors.nsmallest(20).index))
    assert len(members) == 80
    assert_identical(regressor.model_.params, best.params)


def test_a_setting_that_diverges_stays_out_of_the_model():
    classifier = fitted(learning_rate=[1e30, 0.04])
    assert (classifier.sweep_.runs.status == "DIVERGED").sum() == 16
    assert classifier.score(X, Y) > 0.9
    with pytest.raises(ValueError, match="Every member diverged"):
        fitted(learning_rate=[1e30, 1e31])


def test_bins_follow_a_jagged_effect_and_their_decay_turns_them_off():
    teeth = (FRAME["size"].fillna(0) // 12.5 % 2).to_numpy()
    regressor = Regressor(random_state=0).fit(X, teeth[:200])
    inputs, result = regressor.encoder_.transform(FRAME[200:]), regressor.sweep_
    without = result.model(result.settings["bin_decay"] == result.settings["bin_decay"].max())
    assert regressor.score(FRAME[200:], teeth[200:]) > 0.7 > without.score((inputs, teeth[200:]))


def test_a_long_tail_is_pulled_in_and_many_columns_get_fewer_bins():
    x = np.random.default_rng(0).lognormal(0, 2, (200, 100))
    inputs = Encoder().fit(x, np.arange(200), bins=20).transform(x)
    assert inputs.shape == (200, 100 + 400)
    assert 2.9 < inputs[:, :100].max() <= 3


def through_csv(read):
    frame = read(io.StringIO(X.to_csv(index=False)))
    return frame.astype({"shop": "category"}) if read is pd.read_csv else frame.cast({"shop": pl.String})


@pytest.mark.parametrize(
    "x",
    [
        through_csv(pd.read_csv),
        through_csv(pl.read_csv),
        through_csv(pl.read_csv).cast({"colour": pl.Categorical, "size": pl.Int16}),
        X.convert_dtypes().set_index(X.index[::-1]),
        X.astype({"size": object, "new": object, "colour": "category", "shop": str}),
        X.assign(colour=(X["colour"] + " ").fillna(""), blank=np.nan, note=None),
        X.astype({"shop": str}).to_numpy().tolist(),
    ],
)
def test_a_table_in_any_form_gives_the_clean_result(classifier, x):
    assert_identical(fitted(x, pl.Series(Y)).predict_proba(x), classifier.predict_proba(X))


def test_what_training_never_saw_is_harmless(classifier):
    rows = FRAME[200:]
    sparse = fitted(X.assign(note=None)).predict_proba(rows.assign(note="the first"))
    assert_identical(sparse, classifier.predict_proba(rows))
    same = rows.assign(year=1e9, shop=rows["shop"].astype(float))
    assert_identical(classifier.predict_proba(same), classifier.predict_proba(rows))
    unseen = rows.assign(colour=rows["colour"].replace("green", "mauve"), new=None)
    assert classifier.score(unseen, LABELS[200:]) > 0.85
    with pytest.raises(ValueError, match="'size' of X has text, 'big', in row 0"):
        classifier.predict(rows.assign(size="big"))


@pytest.mark.parametrize(("offset", "unit"), [(0, 1e-12), (1.7e12, 1), (0, 1e30)])
def test_targets_of_any_size(offset, unit):
    regressor = Regressor(random_state=0, patience=4).fit(X, offset + unit * D)
    y, spread = regressor.predict(FRAME[200:], return_std=True)
    assert np.abs((y - offset) / unit - VALUE[200:]).mean() < 0.1
    assert 0 < spread.mean() / unit < 0.1


def test_rows_of_weight_0_affect_nothing_and_class_weights_multiply():
    junk = FRAME[200:].assign(size=1e9, colour="mauve", year=1)
    weights = np.where(Y == "dear", 30.0, 1)
    padded = fitted(
        pd.concat([X, junk]), LABELS, sample_weight=[1] * 200 + [0] * 100, class_weight={"dear": 30}
    )
    assert_close(padded.predict_proba(X), fitted(sample_weight=weights).predict_proba(X), 1e-6)
    noise = np.random.default_rng(1).random(200) < 0.2
    assert fitted(y=noise, class_weight="balanced").predict_proba(X)[:, 1].mean() == pytest.approx(
        0.5, abs=0.1
    )


def test_groups_keep_twins_from_flattering_the_search():
    twins, noise = np.arange(200) % 20, np.random.default_rng(1).normal(size=(20, 11))
    x, y = noise[twins, 1:], noise[twins, 0] > 0
    assert fitted(x, y, cv=5).sweep_.summary()["mean"][0] < 0.05
    for cv in (5, model_selection.GroupKFold(5)):
        assert fitted(x, y, groups=twins, cv=cv).sweep_.summary()["mean"][0] > 0.3


def test_a_rare_class_has_its_column_and_the_settings_reach_the_sweep():
    options = dict(hidden=(4, 3), learning_rate=0.05, weight_decay=[0, 1], seeds=2, cv=2, epochs=7, bins=0)
    classifier = fitted(y=["lone", *Y[1:]], **options)
    assert classifier.classes_.tolist() == ["cheap", "dear", "lone"]
    assert_close(classifier.predict_proba(X).sum(1), np.ones(200))
    assert (len(classifier.sweep_), classifier.sweep_.runs.epochs.max()) == (8, 7)
    assert [net.sizes[1:] for net in classifier.model_.net] == [(4, 3, 3)] * 4


def test_a_pipeline_and_the_importance_of_columns():
    steps = pipeline.make_pipeline(
        preprocessing.FunctionTransformer(), Regressor(random_state=0, patience=4)
    ).fit(X, D)
    found = inspection.permutation_importance(steps, X, D, n_repeats=2, random_state=0).importances_mean
    assert found[:3].min() > 0.2 > 0.01 > abs(found[3:]).max()


@slow
def test_cross_validation_in_other_processes():
    assert model_selection.cross_val_score(Classifier(), FRAME, LABELS, cv=2, n_jobs=2).min() > 0.85


DAYS = pd.date_range("2020-01-01", periods=20).repeat(10)
REFUSALS = [
    ("'odd' of X has dates", X.assign(odd=DAYS)),
    ("'odd' of X has dates", X.assign(odd=DAYS.tz_localize("UTC"))),
    ("'odd' of X has dates", X.assign(odd=DAYS - DAYS[0])),
    ("'odd' of X has dates", X.assign(odd=DAYS.strftime("%Y-%m-%d"))),
    ("'odd' of X has dates", pl.DataFrame({"odd": [datetime.date(2020, 1, 1), None] * 100})),
    ("'odd' of X is text in which every value differs", X.assign(odd=[f"id{i}" for i in range(200)])),
    (r"'size' of X has numbers as text.*'\?'", X.assign(size=X["size"].astype(object).fillna("?"))),
    (r"X is a lazy LazyFrame.*X\.collect\(\)", pl.LazyFrame({"odd": D})),
    ("'odd' of X has a list", X.assign(odd=[[1, 2]] * 200)),
    ("'odd' of X has several values", pl.DataFrame({"odd": [{"a": 1, "b": 2}] * 200})),
    ("'odd' of X has an infinite value in row 1", X.assign(odd=[0, np.inf] * 100)),
]


@pytest.mark.parametrize(("message", "x"), REFUSALS)
def test_a_column_that_cannot_be_used_is_refused_by_name(message, x):
    with pytest.raises((ValueError, TypeError), match=message):
        fitted(x)


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("y has a missing value in row 0", dict(y=[None, *Y[1:]])),
        ("'Dear' in row 0", dict(y=["Dear", *Y[1:]])),
        ("y has 200 different numbers.*Regressor", dict(y=1000 + 7 * np.arange(200))),
        ("sample_weight has the negative value", dict(sample_weight=-np.ones(200))),
        ("negative value", dict(class_weight={"dear": -1})),
        (r"2 group\(s\) are too few for 5 folds", dict(groups=Y, cv=5)),
        ("learning_rate must be above 0", dict(learning_rate=0)),
        ("bins must be", dict(bins=-1)),
    ],
)
def test_bad_arguments_are_refused(message, options):
    with pytest.raises(ValueError, match=message):
        fitted(**options)


DURATIONS = pd.to_timedelta(pd.Series(D).mask(D > 3), unit="D")


@pytest.mark.parametrize(
    ("message", "y"),
    [
        ("y has dates or durations", DURATIONS),
        ("y has dates or durations", DURATIONS.to_numpy()),
        ("y has dates or durations", DURATIONS.tolist()),
        ("y has dates or durations", pd.DataFrame({"days": D, "time": DURATIONS})),
        ("y has dates or durations", pl.Series(DURATIONS.to_numpy().astype("m8[ms]"))),
        ("y has dates or durations", pd.Timestamp("2020-01-01", tz="UTC") + DURATIONS),
        ("y contains NaN", np.ma.masked_greater(D, 3)),
        (r"y is a lazy LazyFrame.*y\.collect\(\)", pl.LazyFrame({"y": D})),
    ],
)
def test_targets_that_are_not_plain_numbers_are_refused(message, y):
    with pytest.raises((ValueError, TypeError), match=message):
        Regressor().fit(X, y)


def test_a_category_matches_whatever_its_case_or_spacing(classifier):
    spellings = [str.upper, str.title, " {}\xa0".format, " ".join, lambda text: text.replace("e", "ｅ")]
    messy = X.assign(
        colour=[spellings[i % 5](c) if isinstance(c, str) else c for i, c in enumerate(X["colour"])]
    )
    assert_identical(classifier.predict_proba(messy), classifier.predict_proba(X))
    assert_identical(fitted(messy).predict_proba(X), classifier.predict_proba(X))


@pytest.mark.parametrize("read", [pd.read_csv, pl.read_csv])
@pytest.mark.parametrize("codes", [("01", "002"), ("1.50", "2.00"), ("TRUE", "FALSE"), ("+7", "1e3")])
def test_codes_match_when_a_later_file_is_read_as_numbers(read, codes):
    x = X.assign(colour=X["colour"].replace(dict(zip(["red", "green"], codes))))
    classifier, rows = fitted(x), x[x["colour"] != "blue"]
    again = read(io.StringIO(rows.to_csv(index=False)))
    assert_identical(classifier.predict_proba(again), classifier.predict_proba(rows))


@pytest.mark.parametrize(
    ("message", "colours"),
    [
        ("'colour' of X has 1, which could be the category '001' or '01'", ["01", "001"]),
        ("'colour' of X has missing values.*'None'.*keep_default_na", ["None", "some"]),
    ],
)
def test_a_later_file_whose_categories_are_ambiguous_is_refused(message, colours):
    x = X.assign(colour=np.resize([*colours, "blue", "grey"], 200))
    with pytest.raises(ValueError, match=message):
        fitted(x).predict(pd.read_csv(io.StringIO(x[:2].to_csv(index=False))))


def test_a_value_far_outside_the_training_range_is_clipped_smoothly(regressor):
    def predict(sizes):
        return regressor.predict(X.iloc[[0] * len(sizes)].assign(size=sizes))

    assert_close(predict([1e4, -1e4]), predict([1e300, -1e300]), 1e-6)
    low, first, last, beyond, high = predict([-9999, 0, 99, 109, 9999])
    assert first - 2 * (last - first) < low < first < last < beyond < high < last + 2 * (last - first)
    assert beyond - last == pytest.approx(10 / 30, abs=0.15)
    sizes = np.arange(-300.0, 400)
    encoded = regressor.encoder_.transform(X.iloc[[0] * 700].assign(size=sizes))[:, 0]
    steps = np.diff(encoded) / np.diff(encoded).max()
    assert_close(steps[300:399], np.ones(99))
    assert steps.min() > 0 and abs(np.diff(steps)).max() < 0.01


def test_standardized_measurements_are_refused_and_not_clipped(classifier):
    with pytest.raises(ValueError, match=r"X looks standardized.*column 'size'"):
        classifier.predict(X.assign(size=(X["size"] - 50) / 29).dropna())


@pytest.mark.parametrize("names", [range(2001, 2006), range(5), [0.5, 1.5, 2.5, 3.5, 4.5]])
def test_columns_named_by_numbers_are_matched_by_name(classifier, names):
    x = X.set_axis(names, axis=1)
    numbered, expected = fitted(x), classifier.predict_proba(X)
    for same in (x.iloc[:, ::-1], x.to_numpy(), pd.DataFrame(x.to_numpy())):
        assert_identical(numbered.predict_proba(same), expected)


def test_a_column_named_by_another_number_is_refused():
    with pytest.raises(ValueError, match=r"X lacks the column\(s\) \[2001\]"):
        fitted(X.set_axis(range(2001, 2006), axis=1)).predict(X.set_axis(range(2002, 2007), axis=1))


def test_an_arrow_table_gives_the_clean_result(classifier):
    pa = pytest.importorskip("pyarrow")
    table = pa.Table.from_pandas(X.astype({"colour": "category"}))
    for x in (
        table,
        table.to_batches()[0],
        pa.Table.from_pandas(X),
        X.convert_dtypes(dtype_backend="pyarrow"),
    ):
        assert_identical(fitted(x, pa.array(Y)).predict_proba(x), classifier.predict_proba(X))
    with pytest.raises(ValueError, match="'odd' of X looks like row numbers"):
        fitted(table.append_column("odd", pa.array([None, *range(199)])))


def test_a_masked_cell_is_a_missing_one():
    numbers = X[["size", "new"]].to_numpy(float)
    masked = np.ma.masked_equal(np.nan_to_num(numbers, nan=-9999), -9999)
    encoder = Encoder().fit(masked, np.arange(200))
    assert_identical(encoder.transform(masked), encoder.transform(numbers))


@slow
@pytest.mark.parametrize("kind", [Classifier, Regressor])
def test_the_example_in_the_docstring_runs(kind):
    example = doctest.DocTestParser().get_doctest(kind.__doc__, {"np": np}, kind.__name__, None, 0)
    assert doctest.DocTestRunner().run(example).failed == 0


EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": "It asks for 7 digits, and training is in float32."
}
QUICK = (
    "cloneable",
    "no_attributes_set",
    "get_params",
    "set_params",
    "unfitted",
    "tags",
    "empty",
    "complex",
    "sparse",
    "fit1d",
    "one_label",
    "y_no",
    "all_zero",
    "1sample",
    "regression_target",
)


def sklearn_checks():
    for kind in (Classifier, Regressor):
        for estimator, check in estimator_checks_generator(kind()):
            name = getattr(check, "func", check).__name__
            marks = [] if any(word in name for word in QUICK) else [slow]
            marks += [pytest.mark.xfail(reason=EXPECTED_FAILURES[name])] if name in EXPECTED_FAILURES else []
            yield pytest.param(estimator, check, marks=marks, id=f"{kind.__name__}-{name}")


@pytest.mark.parametrize(("estimator", "check"), list(sklearn_checks()))
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


@slow
@pytest.mark.parametrize("kind", [Classifier, Regressor])
def test_the_check_that_is_expected_to_fail_passes_in_double_precision(float64, kind):
    check_sample_weight_equivalence_on_dense_data(kind.__name__, kind())
