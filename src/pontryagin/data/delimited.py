"""Cuts delimited text into cells."""

import io
import warnings
from contextlib import suppress

import pandas as pd
import pyarrow
import pyarrow.compute
import pyarrow.csv

from pontryagin.data.cells import TEXT
from pontryagin.data.layout import SPACES

_CELLS_AT_ONCE, _BYTES_AT_ONCE = 1_000_000, 2**24


def read_cells(body: bytes, separator: str, width: int) -> pd.DataFrame:
    """From UTF-8, as text with no spaces around it. A short row is filled with empty cells, and a long one raises."""
    if separator != SPACES and width > 1 and b'"' not in body and b"\0" not in body:
        with suppress(pyarrow.ArrowInvalid):
            return _read_even_rows(body, separator, width)
    return _read_any_rows(body, separator, width)


def _read_even_rows(body: bytes, separator: str, width: int) -> pd.DataFrame:
    """Several times faster, since no cell becomes a Python object. It takes no short row, nor spaces before a quote."""
    names = list(map(str, range(width)))
    table = pyarrow.csv.read_csv(
        pyarrow.BufferReader(body),
        pyarrow.csv.ReadOptions(column_names=names, block_size=_BYTES_AT_ONCE),
        pyarrow.csv.ParseOptions(delimiter=separator),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pyarrow.large_string())),
    )
    columns = dict(enumerate(table.columns))
    del table  # Each column is then freed once it has been copied.
    for place in columns:
        columns[place] = pd.array(pyarrow.compute.utf8_trim_whitespace(columns[place]), TEXT)
    return pd.DataFrame(columns, copy=False)


def _read_any_rows(body: bytes, separator: str, width: int) -> pd.DataFrame:
    with warnings.catch_warnings():
        warnings.simplefilter("error", pd.errors.ParserWarning)
        chunks = pd.read_csv(
            io.BytesIO(body),
            sep=r"\s+" if separator == SPACES else separator,
            names=range(width),
            index_col=False,
            dtype=TEXT,
            na_filter=False,
            skipinitialspace=True,
            chunksize=max(1, _CELLS_AT_ONCE // width),
        )
        return pd.concat([chunk.apply(lambda column: column.str.strip()) for chunk in chunks], ignore_index=True)
