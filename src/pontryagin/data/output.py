"""Predictions as CSV."""

import re

import pandas as pd

from pontryagin.data.cells import PLAIN_NUMBER


def _as_text(value: object) -> object:
    """A leading apostrophe keeps a spreadsheet from running a label or a name as a formula."""
    if (
        isinstance(value, str)
        and re.match(r"[=+\-@\t\r].*\w", value, re.DOTALL)
        and not re.fullmatch(PLAIN_NUMBER, value)
    ):
        return f"'{value}"
    return value


def to_csv(frame: pd.DataFrame) -> str:
    frame = frame.apply(lambda column: column if column.dtype.kind in "iuf" else column.map(_as_text))
    return frame.rename(columns=_as_text).to_csv(index=False, lineterminator="\n")
