"""Reads delimited text, workbooks and Parquet into a `Table`."""

import csv
import io
import itertools
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow
import python_calamine

from pontryagin.data.cells import TEXT, folded
from pontryagin.data.contents import as_text, read_contents
from pontryagin.data.delimited import read_cells
from pontryagin.data.layout import SPACES, Expected, Header, find_header, find_separator, split_lines
from pontryagin.data.table import Spelling, Table
from pontryagin.data.tidy import data_rows
from pontryagin.errors import InputError

MAX_COLUMNS = 10_000
_SAMPLED_LINES, _FEWEST_SAMPLED_LINES, _SAMPLED_CHARACTERS = 300, 50, 500_000
_WORKBOOKS = {".xlsx", ".xlsm", ".xls", ".ods"}
_Cells = tuple[pd.DataFrame, Header, str]  # All below the header, as text; the header; the separator


def read_table(path: Path, spelling: Spelling, known: Expected | None = None) -> Table:
    data, suffix = read_contents(path)
    if suffix in (".json", ".jsonl", ".ndjson", ".xml", ".html"):
        raise InputError(f"{path} is not in a format that can be read. Save it as CSV, xlsx or Parquet.")
    if suffix in (".tar", ".tgz", ".7z", ".rar", ".npz"):
        raise InputError(f"{path} is an archive. Unpack it, and give the table or the folder of images.")
    try:
        if suffix in (".parquet", ".pq"):
            return table_from_frame(pd.read_parquet(io.BytesIO(data)), spelling)
        frame, header, separator = (_read_workbook if suffix in _WORKBOOKS else _read_text)(path, data, spelling, known)
    except MemoryError:  # Arrow's is also an ArrowException.
        raise
    except UnicodeError:
        raise _not_text(path) from None
    except (pd.errors.ParserError, pd.errors.ParserWarning, csv.Error) as error:
        cause = str(error).strip().splitlines()[0].removeprefix("Error tokenizing data. C error: ")
        if cause == "out of memory":
            raise MemoryError from None
        raise InputError(
            f"{path} has an uneven row below its header ({cause}). Mend its separators or quotes."
        ) from None
    except (OSError, pyarrow.ArrowException, python_calamine.CalamineError) as error:
        raise InputError(f"{path} is damaged ({str(error).splitlines()[0]}). Save it again.") from None
    del data  # Tidying copies the cells, so the peak of memory comes next.
    return _tidy(path, frame, header, spelling, separator, known)


def _not_text(path: Path) -> InputError:
    return InputError(f"{path} cannot be read as text. Check `encoding`, or save it as 'CSV UTF-8', xlsx or Parquet.")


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
    frame = frame.set_axis(distinct_names([str(name).strip() for name in frame.columns]), axis=1)
    texts = {name: frame[name].astype(TEXT).str.strip() for name in frame if frame[name].dtype.kind not in "iuf"}
    for name, text in texts.items():
        frame[name] = text
    return Table(frame, spelling, named)


def _read_text(path: Path, data: bytes, spelling: Spelling, known: Expected | None) -> _Cells:
    with as_text(data, path, spelling.encoding) as file:
        lines = list(itertools.islice(file, _SAMPLED_LINES))
        short = np.cumsum(list(map(len, lines))) < _SAMPLED_CHARACTERS
        lines = lines[: max(_FEWEST_SAMPLED_LINES, short.sum())]
        if any("\0" in line for line in lines):
            raise _not_text(path)
        if not any(re.search(r"\w", line) for line in lines):
            raise _empty(path)
        separator = find_separator(lines)
        if known and folded(lines[0].strip().strip('"')) in known.names:
            separator = "\x1f"  # One column, whose name and cells may hold spaces or commas
        rows, starts = split_lines(lines, separator)
        _check_width(max(map(len, rows)))
        header = find_header(rows, known, spelling.header)
        first = header.first_data_row
        if not any(map(any, rows[first:])):
            raise _empty(path)
        width = max(map(len, rows if header.names else rows[first:]))
        file.seek(0)
        for _ in range(starts[first]):
            file.readline()
        body = file.read().encode()
    return read_cells(body, separator, width), header, separator


def _uneven(path: Path, row: int, found: int, expected: int) -> InputError:
    return InputError(
        f"Data row {row} of {path} has {found} values where {expected} are expected. "
        "Name every column, quote values that hold the separator, and write NA in gaps."
    )


def _read_workbook(path: Path, data: bytes, spelling: Spelling, known: Expected | None) -> _Cells:
    def text(cell: object) -> str:
        if isinstance(cell, float):  # A fourth decimal keeps 1.234 from looking like thousands.
            return f"{cell:.0f}" if cell.is_integer() else re.sub(r"(\.\d{3})$", r"\g<1>0", repr(cell))
        return str(cell).strip()

    book = python_calamine.CalamineWorkbook.from_filelike(io.BytesIO(data))
    shown = [sheet.name for sheet in book.sheets_metadata if sheet.visible == python_calamine.SheetVisibleEnum.Visible]
    sheets = {name: book.get_sheet_by_name(name, load_merged_cells=False).to_python() for name in shown}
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
    header = find_header(rows[:_SAMPLED_LINES], known, spelling.header)
    return pd.DataFrame(rows[header.first_data_row :], dtype=TEXT), header, ""


def _tidy(
    path: Path, frame: pd.DataFrame, header: Header, spelling: Spelling, separator: str, known: Expected | None
) -> Table:
    """Keep the rows that are data and the columns that have a name or a value, and refuse uneven rows."""
    names, filled = header.names, frame.notna() & frame.ne("")
    labels = [*(names or []), *[""] * frame.shape[1]][: frame.shape[1]]
    kept = data_rows(frame, filled, header, known)
    if frame.shape[1] == 1 and separator:  # Blank lines are gone, so an empty row here was written as "".
        kept |= ~filled[0].to_numpy()
    if not kept.any():
        raise _empty(path)
    filled = filled[kept]
    # A stray separator would move values under the wrong names. The parser catches those below the sampled rows.
    expected = len(names) if names else header.width
    if separator and (long := filled.iloc[:, expected:].any(axis=1).to_numpy()).any():
        raise _uneven(path, long.argmax() + 1, filled.iloc[long.argmax()].to_numpy().nonzero()[0][-1] + 1, expected)
    columns = [c for c, label in zip(frame.columns, labels, strict=True) if label or filled[c].any()]
    if names is None and columns:  # Without names, only position tells the columns apart.
        columns = list(range(columns[-1] + 1))
    frame = frame.loc[kept, columns]
    if separator == SPACES and (short := frame.iloc[:, -1].eq("").to_numpy()).any():  # Nothing marks where the gap is.
        raise _uneven(path, short.argmax() + 1, frame.iloc[short.argmax()].ne("").sum(), frame.shape[1])
    blank = "{}" if names is None else "Unnamed: {}"
    frame = frame.set_axis(distinct_names([labels[c] or blank.format(n) for n, c in enumerate(columns)]), axis=1)
    return Table(frame, spelling, names is not None, separator)


def distinct_names(labels: list[str]) -> list[str]:
    """A repeated name gets a suffix."""
    names: dict[str, None] = {}
    for base in labels:
        candidates = itertools.chain([base], (f"{base}.{copy}" for copy in itertools.count(1)))
        names[next(name for name in candidates if name not in names)] = None
    return list(names)
