"""How columns become a network's inputs and targets, in training and for new rows."""

import numpy as np
import pandas as pd
import pytest

from pontryagin.data.problem import Reading, load_problem, open_like
from pontryagin.data.table import Spelling
from pontryagin.errors import InputError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
ROWS = 200
X, NOISE = np.random.default_rng(0).normal(size=(2, ROWS))
SIZES = (80 + 10 * X).round(1)


def problem(test=None, task=None, **columns):
    """The last column is the target."""
    return load_problem(pd.DataFrame(columns), Reading(task=task), seed=0, test_source=test)


def inputs(encoding, source):
    return encoding.inputs(open_like(source, encoding, Spelling()))


def cycled(*values):
    return np.resize(np.array(values, object), ROWS)


@pytest.mark.parametrize(
    "last", ["Bern,", "Bern", "Bern,\nGraz,", "Rio de Janeiro,", "Oslo,", ",72", "Average,72", "Isle of the Dogs,"]
)
def test_each_row_to_predict_is_kept(last, tmp_path):
    encoding = problem(city=cycled("Oslo", "Average", "Isle of the Dogs"), size=SIZES, y=X).encoding
    (path := tmp_path / "new.csv").write_text(f"city,size\nOslo,72\nOslo,73\n{last}\n")
    assert len(inputs(encoding, path)) == 2 + len(last.splitlines())


def test_a_last_row_that_looks_like_a_note_among_its_like_is_kept(tmp_path):
    (path := tmp_path / "new.csv").write_text("order,size\n#1,72\n#2,73\n#3,\n")
    assert len(inputs(problem(size=SIZES, y=X).encoding, path)) == 3


@pytest.mark.parametrize(("wild", "count"), [(999999, 1), (-9999, 6), (1e300, 1)])
def test_wild_training_cells_leave_the_other_rows_as_they_were(wild, count):
    clean, spoilt = problem(a=10 + X, y=X), 10 + X
    spoilt[20 : 20 + count] = wild
    with pytest.warns(UserWarning, match="'a'.*data row 21"):
        found = problem(a=spoilt, y=X)
    ordinary = found.train.x[:, 1] == 0
    assert 0 < (~ordinary).sum() <= count
    np.testing.assert_allclose(found.train.x[ordinary, 0], clean.train.x[ordinary, 0], atol=0.1)
    assert np.abs(found.train.x).max() < 5


def test_a_wild_target_costs_only_its_row():
    with pytest.warns(UserWarning, match="999999.*data row 8"):
        found = problem(a=X, y=np.where(np.arange(ROWS) == 7, 999999, SIZES))
    assert found.rows_without_target == 1
    assert found.encoding.targets[0].scale == pytest.approx(10, rel=0.2)


@pytest.mark.parametrize(
    "values",
    [np.exp(1.5 * X), np.where(X > 2, 1000 * X, 0), np.where(X > 1.8, 500 + NOISE, NOISE)],
    ids=["long tail", "mostly zero", "second cluster"],
)
def test_skewed_columns_are_not_wild(values):
    found = problem(test=pd.DataFrame({"a": values, "y": values}), a=values, y=values)
    np.testing.assert_allclose(found.train.x[:, 0], (values - values.mean()) / values.std(), rtol=1e-5)
    assert len(found.train.y) == ROWS


def test_a_wild_cell_to_predict_counts_as_the_nearest_in_training():
    encoding = problem(humidity=cycled(0, 20, 55, None, 100, 70).astype(float), y=X).encoding
    with pytest.warns(UserWarning, match="'humidity'.*9999.*data row 2.*from 0 to 100"):
        highest, wild, beyond = inputs(encoding, {"humidity": [100, 9999, 120]})
    assert wild.tolist() == highest.tolist()
    assert beyond[0] > highest[0]


@pytest.mark.parametrize(
    ("trained", "tested"),
    [((">50K", "<=50K"), (">50K.", "<=50K.")), (("007", "012"), ("7", "12")), (("cat", "dog"), ("0", "1"))],
)
def test_test_labels_in_another_spelling(trained, tested):
    with pytest.raises(InputError) as error:
        problem(test=pd.DataFrame({"a": X, "y": cycled(*tested)}), a=X, y=cycled(*trained))
    assert all(any(repr(label) in str(error.value) for label in labels) for labels in (trained, tested))


def test_a_new_test_label_counts_as_wrong():
    with pytest.warns(UserWarning, match="'emu' in data row 3"):
        found = problem(test=pd.DataFrame({"a": X[:3], "y": ["cat", "dog", "emu"]}), a=X, y=cycled("cat", "dog"))
    assert found.test.y.ravel().tolist() == [0, 1, -2]


def test_both_spellings_in_one_file():
    with pytest.raises(InputError, match=r"'>50K' and '>50K\.'"):
        problem(a=X, y=cycled(">50K", "small", ">50K."))


@pytest.mark.parametrize("form", ["{} m2", "{}kg", "{} °C", "{} km/h", "{} m²"])
@pytest.mark.parametrize("bare_share", [0, 0.6])
def test_numbers_with_a_unit(form, bare_share):
    written = [str(size) if n < bare_share * ROWS else form.format(size) for n, size in enumerate(SIZES)]
    found, clean = problem(a=written, y=written), problem(a=SIZES, y=SIZES)
    np.testing.assert_array_equal(found.train, clean.train)
    np.testing.assert_array_equal(*inputs(found.encoding, {"a": [form.format(70.5), "70.5"]}))
    with pytest.raises(InputError, match="'70 ft' in data row 1"):
        inputs(found.encoding, {"a": ["70 ft"]})


@pytest.mark.parametrize(
    ("values", "stray", "count"),
    [
        (SIZES, "<3.6", 3),
        (SIZES, "<3.6", 70),
        (cycled(*range(4, 12)), "<4", 3),
        ([f"{size} kg" for size in SIZES], "115 lb", 3),
    ],
)
def test_a_numeric_target_with_other_cells_names_them(values, stray, count):
    with pytest.raises(InputError, match=f"'{stray}' in data row {ROWS - count + 1}"):
        problem(a=X, y=[*map(str, values[:-count]), *[stray] * count])


@pytest.mark.parametrize(
    "values",
    [
        ["2WD", "4WD"],
        [f"{row}{seat}" for row in range(1, 21) for seat in "ABC"],
        ["< 1 year", "1 year", "2 years", "3 years", "4 years", "5 years", "10+ years"],
        ["1st", "2nd", "3rd"],
    ],
    ids=lambda values: values[-1],
)
def test_codes_that_start_with_a_number_are_categories(values):
    assert problem(a=cycled(*values), y=X).encoding.features[0].kind == "category"


def test_whole_numbers_that_may_be_either_ask_for_the_task():
    with pytest.raises(InputError, match=r"from 0 to 9.*`task="):
        problem(a=X, y=cycled(*range(10)))
    assert problem(a=X, y=cycled(*range(10)), task="regression").encoding.targets[0].classes == []


@pytest.mark.parametrize(
    "labels",
    [["007", "012", "105"], list(range(1, 13)), [-10, -2, 3], ["type 1", "type 2", "type 10"]],
    ids=lambda labels: str(labels[-1]),
)
def test_classes_keep_their_spelling_and_come_in_order(labels):
    encoding = problem(a=X, label=cycled(*labels[::-1])).encoding
    assert encoding.targets[0].written(np.eye(len(labels))).tolist() == labels


@pytest.mark.parametrize(
    ("values", "count"),
    [
        (cycled("AA", "Aa", "aa"), 3),
        (cycled("AaBb", "AABB", "aabb", "Aabb"), 4),
        (["aa", "BB", *cycled("AA", "bb")[2:]], 2),
        (cycled("Oslo", "OSLO", "oslo", "Rome"), 2),
    ],
)
def test_letter_case_tells_only_common_codes_apart(values, count):
    found = problem(a=values, y=values)
    assert len(found.encoding.targets[0].classes) == found.encoding.input_width == count
    assert len(np.unique(np.c_[found.train], axis=0)) == count


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *((name, "number") for name in ("key_rate", "row_spacing", "serial_interval", "fluid")),
        *((name, "unused") for name in ("CustomerID", "order_key", "serial no", "id")),
    ],
)
def test_only_an_identifiers_name_drops_distinct_whole_numbers(name, kind):
    assert problem(**{name: 3 * X.argsort()}, b=X, y=X).encoding.features[0].kind == kind


def test_many_categories_are_all_used_if_they_inform():
    rng = np.random.default_rng(0)
    codes, noise = np.arange(3000) % 300, rng.normal(size=3000)
    shops, effects = [f"shop {code}" for code in codes], rng.normal(size=300)[codes]
    assert problem(shop=shops, y=effects + noise).encoding.input_width == 300
    assert problem(shop=shops, y=np.where(effects > noise, "up", "down")).encoding.input_width == 300
    assert problem(shop=shops, y=noise).encoding.input_width == 100


def test_dates_and_times_that_a_spreadsheet_turned_into_numbers():
    days = pd.date_range("2024-01-01", periods=ROWS).strftime("%Y-%m-%d")
    encoding = problem(day=days, at=cycled("06:00", "12:00", "18:00"), y=X).encoding
    assert [row[1] for row in encoding.describe()] == ["date", "time", "target"]
    np.testing.assert_array_equal(*inputs(encoding, {"day": ["2024-02-01", "45323"], "at": ["18:00", "0.75"]}))
    with pytest.raises(InputError, match="'2024' in data row 1"):
        inputs(encoding, {"day": [2024], "at": [0.75]})


def test_a_duration_as_the_target():
    found = problem(a=X, took=cycled("01:30:00", "0:00:07.5", "26:10:00"))
    (target,) = found.encoding.targets
    assert sorted(set(target.decode(found.train.y).round(1))) == [7.5, 5400, 94_200]
    outputs = (np.array([[5400], [83.4]]) - target.mean) / target.scale
    assert found.encoding.targets[0].written(outputs).tolist() == ["1:30:00", "0:01:23.4"]


@pytest.mark.parametrize(
    ("name", "cells", "kind"),
    [
        ("place", ["01234", "90210", "10001"], "category"),
        ("village", ["001", "002", "003"], "category"),
        ("postcode", ["0800", "2000", "3000"], "category"),
        ("ZIP", ["01230", "90210", "10005"], "category"),
        ("place", ["01", "02", "12"], "number"),
        ("place", ["101", "252", "503"], "number"),
        ("depth", ["007.5", "012.5", "101.0"], "number"),
        ("wind", ["010", "090", "270"], "number"),
        ("departure", ["0000", "0615", "1330"], "number"),
        ("DepTime", ["0001", "0617", "1332"], "number"),
        ("day_of_year", ["001", "002", "032"], "number"),
    ],
)
def test_recurring_digits_with_a_zero_in_front_are_codes_unless_they_are_amounts(name, cells, kind):
    found = problem(**{name: cycled(*cells)}, padded=[f"{n * n:05}" for n in range(ROWS)], y=X)
    assert [feature.kind for feature in found.encoding.features] == [kind, "number"]


@pytest.mark.parametrize("given", [["1234", "90210", "?"], [1234, 90210, None], ["1234.0", "90210.0", ""]])
def test_codes_are_known_without_the_zeros_that_a_spreadsheet_or_pandas_drops(given):
    encoding = problem(place=cycled("01234", "90210", "10001"), y=X).encoding
    spelled = inputs(encoding, {"place": ["01234", "90210", None]})
    assert spelled.sum(1).tolist() == [1, 1, 0]
    np.testing.assert_array_equal(inputs(encoding, {"place": given}), spelled)
