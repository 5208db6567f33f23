"""Files as people save them."""

import bz2
import csv
import gzip
import io
import lzma
import os
import warnings
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

from pontryagin.data.delimited import read_cells
from pontryagin.data.problem import Reading, load_problem, open_like, split_rows
from pontryagin.data.sources import open_source
from pontryagin.data.table import Spelling
from pontryagin.data.tasks import infer_task
from pontryagin.errors import InputError

CLEAN = "size,kind,price\n1.5,a,1200.5\n-0.25,b,80\nNA,a,3\n4,c,0.125\n"


@pytest.fixture
def read(tmp_path):
    def run(text, **spelling):
        (path := tmp_path / "table.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return open_source(path, Spelling(**spelling)).train

    return run


def assert_clean(table):
    assert [name.lower() for name in table.names] == ["size", "kind", "price"]
    np.testing.assert_array_equal(table.numbers(table.column("size")), [1.5, -0.25, np.nan, 4])
    np.testing.assert_array_equal(table.numbers(table.column(-1)), [1200.5, 80, 3, 0.125])
    assert table.texts(table.column("1")).tolist() == ["a", "b", "a", "c"]


VARIANTS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", " | "),
    "aligned": CLEAN.replace(",", "    "),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "aligned decimal commas": CLEAN.replace(",", "  ").replace(".", ","),
    "windows": "\ufeffsep=,\r\n" + CLEAN.replace("\n", "\r\n"),
    "title": "Prices, by size\n\nsource: a shop\n" + CLEAN,
    "padded title": "Prices,,\n,,\n" + CLEAN,
    "settings": "Date,2024-01-01\nOperator,Ann\n" + CLEAN,
    "comment header": "# " + CLEAN,
    "empty rows and columns": CLEAN.replace("\n", ",,\n\n,,,,\n"),
    "upper-case header": CLEAN.replace("size,kind,price", "SIZE, Kind ,PRICE"),
    "units": CLEAN.replace("price\n", "price\nm,,EUR\n"),
    "thousands and currency": CLEAN.replace("1200.5", '"$1,200.50"').replace("-0.25", "−.25"),
    "wide digits": CLEAN.replace("80", "８０"),
    "markers": CLEAN.replace("NA", "***"),
    "footer": CLEAN + "Total,,1283.6\nExported today\n",
    "repeated header": CLEAN.replace("NA", "size,kind,price\nNA"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_untidy_text_reads_as_the_clean_file(variant, read):
    assert_clean(read(VARIANTS[variant]))


def test_other_formats(tmp_path, read):
    read(CLEAN)
    frame = pd.read_csv(tmp_path / "table.csv")
    frame.to_parquet(tmp_path / "t.parquet")
    np.savez(tmp_path / "t.npz", size=frame["size"], kind=np.array(frame["kind"], str), price=frame["price"])
    book = openpyxl.Workbook()
    sheet = book.create_sheet("data")
    for row in [["Prices"], [], list(frame), *frame.astype(object).where(frame.notna(), None).values.tolist()]:
        sheet.append([None, *row])
    book.save(tmp_path / "t.XLSX")
    for name in ("t.parquet", "t.npz", "t.XLSX"):
        assert_clean(open_source(tmp_path / name, Spelling()).train)


def test_headers_that_are_numbers_or_absent(read):
    assert read("name,2001,2002,2003\na,1.5,2,7\nb,3,1,2\nc,5,5,1\n").names == ["name", "2001", "2002", "2003"]
    assert len(read("T,2,8,3\nI,5,12,3\nD,4,11,6\n")) == 3
    assert len(read("1 2 3\n4 5 6\n7 8 9\n")) == 3
    assert len(read("10,20\n1,2\n3,4\n", header=True)) == 2


@pytest.mark.parametrize("row", ["<3.6,<2", "52 kg,3 m"])
def test_a_first_row_of_amounts_is_no_row_of_units(row, read):
    assert len(read(f"a,b\n{row}\n" + "4.5,6\n" * 5)) == 6


def test_sums_without_a_label_and_codes_that_look_missing(read):
    table = read("region,a,b\n" + "EU,1,2\nNA,3,4\nAPAC,5,6\n" * 3 + ",27,36\n")
    assert table.texts("region").tolist() == ["EU", "NA", "APAC"] * 3


def test_months_and_times_of_day(read):
    table = read("month,time\n1970-02,06:00\nMar 1970,6:00 PM\n")
    assert [table.days(name)[0].tolist() for name in table.names] == [[31, 59], [0.25, 0.75]]


def test_a_missing_marker_matches_however_it_is_written(read):
    values = read("a;b\n-200,0;1\n-200;2\n3,5;3\n", missing=("-200",)).numbers("a")
    np.testing.assert_array_equal(values, [np.nan, np.nan, 3.5])


@pytest.mark.parametrize(
    "dates",
    [
        "2024-02-01 2024-02-13",
        "01/02/2024 13/02/2024",
        "2/1/24 2/13/24",
        "1-Feb-2024 13-FEB-2024",
        "1.2.2024 13.2.2024",
    ],
)
def test_dates(dates, read):
    table = read("day;n\n" + "".join(f"{date};1\n" for date in dates.split()))
    assert table.kind("day") == "date"
    assert table.days("day")[0].tolist() == [19754, 19766]


def test_ambiguity_is_named_and_an_option_settles_it(read):
    dates, numbers = "day,n\n01/02/2024,1\n03/02/2024,2\n", "a;b\n1,200;1\n3,400;2\n"
    with pytest.raises(InputError, match=r"01/02/2024.*`dates="):
        read(dates).days("day")
    assert read(dates, dates="day-first").days("day")[0].tolist() == [19754, 19756]
    with pytest.raises(InputError, match=r"1,200.*`decimal="):
        read(numbers).numbers("a")
    assert read(numbers, decimal="point").numbers("a").tolist() == [1200, 3400]
    assert read(numbers.replace(";2", ";2,5")).numbers("a").tolist() == [1.2, 3.4]
    assert read("a;b\n1.200;1\n3.400;2,5\n").numbers("a").tolist() == [1200, 3400]


@pytest.mark.parametrize(
    ("trained", "decimal", "given", "value"),
    [
        ("{}.5;", None, "a;b\n1,234;1", 1234),
        ("{}.5;", None, "a\n1,234", 1234),
        ("{}.5;", None, "a;b\n1.234;1", 1.234),
        ("{}.5;", None, "a;b\n1,234;1,5", 1.234),
        ('"{},500",', None, "a;b\n1,234;1", 1234),
        ("{};", "point", "a;b\n1,234;1", 1234),
        ("{};", None, "a;b\n1,234;1", None),
        ("{},5;", None, "a\n1,234", 1.234),
        ("{},5;", None, "a;b\n1.234;1", 1234),
        ("{},5;", None, "a,b\n1.234,1", 1.234),
        ('"{},5",', None, 'a,b\n"1,234",1', 1.234),
        ("{}.500,", "comma", "a,b\n1.234,1", 1234),
        ('"{}.500,25",', None, "a,b\n1.234,1", 1234),
        ("{}00,5;", None, "a,b\n812.345,1", 812.345),
        ("{}E-03;", None, "a;b\n1,234;1", None),
        ("{}.0;", None, "a;b\n1,234;1", 1234),
        ("{0}.5;{0},5;", None, "a;c;b\n1.234;1;1", None),
    ],
)
def test_a_mark_that_could_be_either_is_read_as_in_training(trained, decimal, given, value, tmp_path):
    rows = [f"{trained.format(n)}{n * n}" for n in range(1, 21)]
    header = "a;c;b" if trained.count(";") == 2 else f"a{trained[-1]}b"
    (path := tmp_path / "table.csv").write_text("\n".join([header, *rows]))
    encoding = load_problem(path, Reading(spelling=Spelling(decimal=decimal)), 0).encoding
    path.write_text(given)
    table, feature = open_like(path, encoding, Spelling()), encoding.features[0]
    if value is None:
        with pytest.raises(InputError, match="`decimal="):
            encoding.inputs(table)
    else:
        assert encoding.inputs(table, holding=False)[0, 0] == pytest.approx((value - feature.mean) / feature.scale)


def test_a_decimal_mark_that_first_shows_far_down_settles_the_other_columns(read):
    table = read("a;b\n" + "1.234;2\n" * 5000 + "1.234;2,5\n")
    assert (table.numbers("a")[0], table.numbers("b")[-1]) == (1234, 2.5)


@pytest.mark.parametrize("separator", ",;\t|")
def test_cells_are_those_of_pythons_csv_module(separator):
    rng, pieces = np.random.default_rng(0), ["", " ", "1.5", "NA", "é", " a b ", "\u00a0x", "#", "\\", "'", "null"]
    for case in range(24):
        rows = rng.choice(pieces + [' "a,;b"'] * (case % 3 == 1), (6, 3)).tolist()
        rows[2] = ["short"] if case % 3 == 2 else rows[2]
        lines = [separator.join(["n", *row]) for row in rows]
        cells = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        truth = [[cell.strip() for cell in row] + [""] * (4 - len(row)) for row in cells]
        assert read_cells("\n\n".join(lines).encode(), separator, 4).to_numpy().tolist() == truth


def test_a_late_stray_cell_is_seen_and_a_wide_file_keeps_its_header(read):
    with pytest.raises(InputError, match="'0x1F' in data row 151"):
        read("a,b\n" + "1.5,2\n" * 150 + "0x1F,2\n").numbers("a")
    row = ",".join(["1" * 100] * 100) + "\n"
    table = read("A title\n" + ",".join(f"c{n}" for n in range(100)) + "\n" + row * 60)
    assert (len(table), table.find("C_99")) == (60, "c99")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no rows"),
        ("a,b\n", "no rows"),
        ("a,b\n,\n\n", "no rows"),
        (bytes(range(256)) * 4, "read as text"),
        (CLEAN + "1,a,2,3\n5,b,1\n", "row 5"),
        (CLEAN + "1,a,2\n" * 400 + "1,a,2,3\n", "uneven row"),
        ("a b c\n1 2 3\n4 6\n7 8 9\n1 1 1\n", "row 2"),
        ("a b c\n" + "1 2 3\n" * 400 + "4 6\n7 8 9\n", "row 401"),
        ("a,b\n" + "".join(f"{n}.5,1\n" for n in range(20)) + "12kg,1\n", "'12kg' in data row 21"),
        (",".join(["1"] * 10_001), "limit"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_tables(text, message, read):
    with pytest.raises(InputError, match=message):
        read(text).numbers("a")


def test_nothing_is_unpickled(tmp_path):
    np.savez(tmp_path / "t.npz", x=np.array([{}], dtype=object))
    with pytest.raises(InputError, match="Python objects"):
        open_source(tmp_path / "t.npz", Spelling())


@pytest.mark.parametrize(
    ("name", "values", "task"),
    [
        ("y", [0, 1, 2], "classification"),
        ("digit", range(10), "classification"),
        ("y", ["007", "012", "105"], "classification"),
        ("hours", range(1, 25), "regression"),
        ("hour", [f"{hour:02}" for hour in range(24)], "regression"),
        ("Score", range(11), "regression"),
        ("starRating", range(1, 6), "regression"),
        ("number_of_species", range(12), "regression"),
        ("y", [2, 4], "classification"),
        ("class", [10, 20, 50], "classification"),
        ("prototype_cost", [10, 20, 50], "regression"),
        ("quality", range(3, 9), "regression"),
        ("y", [0.5, 1, 2], "regression"),
        ("visits", [0] * 30 + [1] * 20 + [2] * 9 + [3, 3, 4, 5, 6], "regression"),
    ],
)
def test_the_task_is_inferred(name, values, task):
    assert infer_task(open_source({name: list(values) * 5}, Spelling()).train, name) == task


def test_held_out_rows_take_no_part_in_preprocessing():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 2)), columns=["a", "y"])
    before = load_problem(frame, Reading(), seed=3)
    frame.iloc[split_rows(100, 15, seed=3)[1]] += 100
    with pytest.warns(UserWarning, match="far outside"):
        after = load_problem(frame, Reading(), seed=3)
    assert after.encoding == before.encoding
    assert after.test.y.min() > 50


def test_a_split_keeps_every_class_for_training():
    classes = np.array([0] * 60 + [1] * 38 + [2, 3])
    for seed in range(10):
        train, held_out = split_rows(100, 20, seed, classes)
        assert sorted([*train, *held_out]) == list(range(100))
        assert set(classes[train]) == {0, 1, 2, 3}
        assert 11 <= (classes[held_out] == 0).sum() <= 13


@pytest.mark.filterwarnings("ignore:.*not in Unicode")
@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-8-sig"])
def test_text_as_excel_saves_it(encoding, read):
    table = read("T (°C)\tcity\r\n1.5\tZürich\r\n2\tBern\r\n".encode(encoding))
    assert table.names == ["T (°C)", "city"]
    assert table.texts("city").tolist() == ["Zürich", "Bern"]


@pytest.mark.parametrize(
    ("word", "encoding"),
    [("Москва", "cp1251"), ("Κως", "cp1253"), ("東京都", "shift_jis")],
)
def test_another_alphabets_code_page_is_read_and_shown(word, encoding, read):
    with pytest.warns(UserWarning, match=f"such as '{word}'"):
        assert read(f"city,n\n{word},1\nBern,2\n".encode(encoding)).texts("city")[0] == word


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("word", "encoding"),
    [("津", "shift_jis"), ("Да", "cp1251"), ("Уфа", "cp1251"), ("חיפה", "cp1255"), ("Уфа", "koi8-r")],
)
def test_a_code_page_that_cannot_be_told_is_never_guessed_in_silence(word, encoding, read):
    content = f"city,n\n{word},1\nBern,2\n".encode(encoding)
    with pytest.raises(UserWarning, match="`encoding`"):
        read(content)
    assert read(content, encoding=encoding).texts("city")[0] == word


@pytest.mark.filterwarnings("ignore:.*not in Unicode")
@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
def test_the_first_accent_may_come_late(encoding, read):
    table = read(("city,n\n" + "Bern,1\n" * 40_000 + "Genève,2\n").encode(encoding))
    assert table.texts("city").iloc[-1] == "Genève"


def zipped(files):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return packed.getvalue()


PACKED = {
    "t.csv.gz": gzip.compress(CLEAN.encode()),
    "t.csv.bz2": bz2.compress(CLEAN.encode()),
    "t.CSV.XZ": lzma.compress(CLEAN.encode()),
    "t.zip": zipped({"t/t.csv": CLEAN, "__MACOSX/t/._t.csv": "\0"}),
}


@pytest.mark.parametrize("name", PACKED)
def test_compressed_tables(name, tmp_path):
    (path := tmp_path / name).write_bytes(PACKED[name])
    assert_clean(open_source(path, Spelling()).train)
    path.write_bytes(PACKED[name][:-25])
    with pytest.raises(InputError, match=f"{name} is cut short"):
        open_source(path, Spelling())


def test_an_archive_of_several_files_is_refused(tmp_path):
    (tmp_path / "t.zip").write_bytes(zipped({"train.csv": CLEAN, "test.csv": CLEAN}))
    with pytest.raises(InputError, match="holds 2 files"):
        open_source(tmp_path / "t.zip", Spelling())


@pytest.mark.parametrize("name", ["t.npz", "t.parquet", "t.xlsx"])
def test_a_file_cut_short_is_named(name, tmp_path):
    frame, path = pd.read_csv(io.StringIO(CLEAN)), tmp_path / name
    {"t.npz": lambda path: np.savez(path, a=[1]), "t.parquet": frame.to_parquet, "t.xlsx": frame.to_excel}[name](path)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(InputError, match=f"{name} is damaged"):
        open_source(path, Spelling())


@pytest.mark.skipif(not Path("/dev/fd").exists(), reason="Pipes have no names here.")
def test_a_pipe():
    reader, writer = os.pipe()
    os.write(writer, CLEAN.encode())
    os.close(writer)
    with os.fdopen(reader):
        assert_clean(open_source(f"/dev/fd/{reader}", Spelling()).train)


@pytest.mark.parametrize("state", ["hidden", "veryHidden"])
def test_a_hidden_sheet_is_left_out(state, tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        pd.read_csv(io.StringIO(CLEAN)).to_excel(book, sheet_name="data", index=False)
        pd.DataFrame(np.ones((50, 4))).to_excel(book, sheet_name="lookup")
        book.sheets["lookup"].sheet_state = state
    with warnings.catch_warnings(action="error"):
        assert_clean(open_source(tmp_path / "t.xlsx", Spelling()).train)


@pytest.mark.parametrize("title", ["Site {}\n", "Site {},,\n,,\n", "Site,{}\nMeasured in May\n", "# Site {}\n"])
@pytest.mark.parametrize("first", ["a", "1"])
def test_blocks_under_their_own_titles(title, first, read):
    blocks = [f"{title.format(site)}k,x,y\n{first},1.5,2\n{first},3,4\n{first},5,6\nTotal,9.5,12\n\n" for site in "ABC"]
    table = read("".join(blocks))
    assert table.names == ["k", "x", "y"]
    assert table.numbers("x").tolist() == [1.5, 3, 5] * 3


@pytest.mark.parametrize("footer", ["Total,7\nExported today\n", "Source: a shop\n", "* provisional,\n", "```\n"])
def test_notes_below_a_first_column_of_text(footer, read):
    assert read("city,n\nOslo,3\nRome,4\n" + footer).texts("city").tolist() == ["Oslo", "Rome"]


@pytest.mark.parametrize(
    ("cells", "seconds"),
    [
        (["01:30:00", "0:00:07", "36:00:00"], [5400, 7, 129_600]),
        (["1:23.4", "0:59.25", "-0:01.5"], [83.4, 59.25, -1.5]),
        (["0 days 01:30:00", "1 day, 2:00:00", "2 days 00:00:00"], [5400, 93_600, 172_800]),
    ],
)
def test_durations(cells, seconds, read):
    table = read("took;n\n" + "".join(f"{cell};1\n" for cell in cells))
    assert table.kind("took") == "time"
    assert table.days("took")[0] * 86_400 == pytest.approx(seconds)
