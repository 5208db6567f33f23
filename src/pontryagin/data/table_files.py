"""Reads delimited text, workbooks and Parquet into a `Table`."""

import csv
import itertools
import re
import warnings
from pathlib import Path
from statistics import mode

import numpy as np
import pandas as pd
import pyarrow
import python_calamine

from pontryagin.data.cells import folded, look_like_dates, look_like_numbers
from pontryagin.data.layout import SPACES, Expected, find_header, find_separator, split_lines
from pontryagin.data.table import Spelling, Table
from pontryagin.errors import InputError

MAX_COLUMNS = 10_000
_SAMPLED_LINES = 300
_CELLS_AT_ONCE = 1_000_000
_WORKBOOKS = {".xlsx", ".xlsm", ".xls", ".ods"}


def read_table(path: Path, spelling: Spelling, known: Expected | None = None) -> Table:
    if (suffix := path.suffix.lower()) in (".json", ".jsonl", ".ndjson", ".xml", ".html"):
        raise InputError(f"{path} is not in a format that can be read. Save it as CSV, xlsx or Parquet.")
    try:
        if suffix in (".parquet", ".pq"):
            return table_from_frame(pd.read_parquet(path), spelling)
        return (_read_workbook if suffix in _WORKBOOKS else _read_text)(path, spelling, known)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8', xlsx or Parquet.") from None
    except (pd.errors.ParserError, pd.errors.ParserWarning, csv.Error) as error:
        cause = str(error).strip().splitlines()[0].removeprefix("Error tokenizing data. C error: ")
        raise InputError(
            f"{path} has an uneven row below its header ({cause}). Mend its separators or quotes."
        ) from None
    except (pyarrow.ArrowException, python_calamine.CalamineError) as error:
        raise InputError(f"{path} is damaged ({str(error).splitlines()[0]}). Save it again.") from None


def _empty(source: object) -> InputError:
    return InputError(f"{source} has no rows of data. Give a table with at least one.")


def _check_width(width: int) -> None:
    if width > MAX_COLUMNS:
        raise InputError(f"The table has {width:,} columns, and the limit is {MAX_COLUMNS:,}. Keep fewer.")


def table_from_frame(frame: pd.DataFrame, spelling: Spelling) -> Table:
    if frame.empty:
        raise _empty("The table")
    _check_width(frame.shape[1])
    named = list(frame.columns) != list(range(frame.shape[1]))
    if any(name is not None for name in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    frame = frame.set_axis(_distinct([str(name).strip() for name in frame.columns]), axis=1)
    texts = {name: frame[name].astype("str").str.strip() for name in frame if frame[name].dtype.kind not in "iuf"}
    for name, text in texts.items():
        frame[name] = text
    return Table(frame, spelling, named)


def _read_text(path: Path, spelling: Spelling, known: Expected | None) -> Table:
    with path.open(encoding="utf-8-sig") as file:
        lines = list(itertools.islice(file, _SAMPLED_LINES))
        if any("\0" in line for line in lines):
            raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8', xlsx or Parquet.")
        if not any(re.search(r"\w", line) for line in lines):
            raise _empty(path)
        separator = find_separator(lines)
        if known and folded(lines[0].strip().strip('"')) in known.names:
            separator = "\x1f"  # One column, whose name and cells may hold spaces or commas
        rows, starts = split_lines(lines, separator)
        _check_width(max(map(len, rows)))
        names, first = find_header(rows, known, spelling.header)
        if not any(map(any, rows[first:])):
            raise _empty(path)
        width = max(map(len, rows[first - (names is not None) :]))
        file.seek(0)
        for _ in range(starts[first]):
            file.readline()
        with warnings.catch_warnings():
            warnings.simplefilter("error", pd.errors.ParserWarning)
            chunks = pd.read_csv(
                file,
                sep=r"\s+" if separator == SPACES else separator,
                names=range(width),
                index_col=False,
                dtype="str",
                na_filter=False,
                skipinitialspace=True,
                chunksize=max(1, _CELLS_AT_ONCE // width),
            )
            frame = pd.concat([chunk.apply(lambda column: column.str.strip()) for chunk in chunks], ignore_index=True)
    _refuse_long_rows(path, rows[first:], names)
    return _tidy(path, frame, names, spelling, separator, known)


def _uneven(path: Path, row: int, found: int, expected: int) -> InputError:
    return InputError(
        f"Data row {row} of {path} has {found} values where {expected} are expected. "
        "Name every column, quote values that hold the separator, and write NA in gaps."
    )


def _refuse_long_rows(path: Path, rows: list[list[str]], names: list[str] | None) -> None:
    """A stray separator would move values under the wrong names. The parser catches those below the sampled rows."""
    rows = [row for row in rows if any(row)]
    expected = len(names) if names else mode(map(len, rows))
    for number, row in enumerate(rows, 1):
        if any(row[expected:]):
            raise _uneven(path, number, len(row), expected)


def _read_workbook(path: Path, spelling: Spelling, known: Expected | None) -> Table:
    def text(cell: object) -> str:
        if isinstance(cell, float):  # A fourth decimal keeps 1.234 from looking like thousands.
            return f"{cell:.0f}" if cell.is_integer() else re.sub(r"(\.\d{3})$", r"\g<1>0", repr(cell))
        return str(cell).strip()

    book = python_calamine.CalamineWorkbook.from_path(path)
    sheets = {name: book.get_sheet_by_name(name).to_python() for name in book.sheet_names}
    tables = {name: rows for name, rows in sheets.items() if len(rows) > 1 and (known or len(rows[0]) > 1)}
    if not tables:
        raise _empty(path)
    ranked = sorted(tables, key=lambda name: -len(tables[name]) * len(tables[name][0]))
    if len(ranked) > 1 and len(tables[ranked[1]]) > max(5, len(tables[ranked[0]]) // 10):
        raise InputError(
            f"{path} has tables on sheets {ranked[0]!r} and {ranked[1]!r}. Save the one to use on its own."
        )
    rows = [list(map(text, row)) for row in tables[ranked[0]]]
    _check_width(len(rows[0]))
    names, first = find_header(rows[:_SAMPLED_LINES], known, spelling.header)
    return _tidy(path, pd.DataFrame(rows[first:], dtype="str"), names, spelling, "", known)


def _tidy(
    path: Path, frame: pd.DataFrame, names: list[str] | None, spelling: Spelling, separator: str, known: Expected | None
) -> Table:
    """Drop what is not data: empty rows, nameless empty columns, repeats of the header, and totals or notes below."""
    labels = [*(names or []), *[""] * frame.shape[1]][: frame.shape[1]]
    filled = frame.notna() & frame.ne("")
    kept = filled.any(axis=1) & ~frame.eq(labels, axis=1).all(axis=1)
    if frame.shape[1] == 1 and separator:  # Blank lines are gone, so an empty row here was written as "".
        kept |= ~filled[0]
    columns = [c for c, label in zip(frame.columns, labels, strict=True) if label or filled[c].any()]
    if names is None and columns:  # Without names, only position tells the columns apart.
        columns = list(range(columns[-1] + 1))
    frame = frame.loc[kept, columns]
    while len(frame) > 1 and _is_footer(frame.iloc[-1], frame.iloc[:-1], known):
        frame = frame.iloc[:-1]
    if frame.empty:
        raise _empty(path)
    if separator == SPACES and (short := frame.iloc[:, -1].eq("").to_numpy()).any():  # Nothing marks where the gap is.
        raise _uneven(path, short.argmax() + 1, frame.iloc[short.argmax()].ne("").sum(), frame.shape[1])
    blank = "{}" if names is None else "Unnamed: {}"
    frame = frame.set_axis(_distinct([labels[c] or blank.format(n) for n, c in enumerate(columns)]), axis=1)
    return Table(frame, spelling, names is not None, separator)


def _is_footer(row: pd.Series, above: pd.DataFrame, known: Expected | None) -> bool:
    lead = row.iloc[0]
    if not lead:
        return len(above) > 5 and _sums_columns(row, above)
    if look_like_numbers(row.iloc[:1].astype("str")).any() or above.iloc[:, 0].eq(lead).any():
        return False
    if known and folded(lead) in known.categories:
        return False
    is_total = re.fullmatch(r"(?i)(grand )?(totals?|sum|average|mean):?", lead)
    return bool(is_total) or (
        len(row) > 1 and not row.iloc[1:].ne("").any() and not look_like_dates(row.iloc[:1]).any()
    )


def _sums_columns(row: pd.Series, above: pd.DataFrame) -> bool:
    totals = pd.to_numeric(row, errors="coerce").dropna().head(3)
    sums = [pd.to_numeric(above[column], errors="coerce").sum() for column in totals.index]
    return bool(totals.any()) and np.allclose(totals, sums, rtol=1e-4)


def _distinct(labels: list[str]) -> list[str]:
    """A repeated name gets a suffix."""
    names: dict[str, None] = {}
    for base in labels:
        candidates = itertools.chain([base], (f"{base}.{copy}" for copy in itertools.count(1)))
        names[next(name for name in candidates if name not in names)] = None
    return list(names)
