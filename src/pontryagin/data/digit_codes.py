"""Digits that name something, as postcodes do, and the zeros in front of them."""

import re

import pandas as pd

from pontryagin.data.cells import all_match, name_words
from pontryagin.data.table import Table

_MOST_CODES, _ROWS_A_CODE = 100, 10
_CODE_NAME = r"code|zip|postal|\bid\b"
_AMOUNT_NAME = r"time\b|\b(?:hour|minute|second|day|week|month|year|age|hhmm)s?\b"


def _are_padded(codes: list[str]) -> bool:
    lengths = {len(code) for code in codes}
    return len(lengths) == 1 and all(map(str.isdecimal, codes)) and any(re.match(r"0\d", code) for code in codes)


def are_digit_codes(table: Table, name: str) -> bool:
    """A few recurring strings of digits, some with a zero in front.

    Amounts are padded too: months as 01, bearings as 090 and clock times as 0615. Their name or roundness shows it.
    """
    if table.is_typed_number(name) or not all_match(present := table.present(name), r"\d{3,}"):
        return False
    codes, words = present.drop_duplicates(), name_words(name)
    if len(codes) > min(_MOST_CODES, len(present) / _ROWS_A_CODE) or not _are_padded(list(codes)):
        return False
    are_amounts = re.search(_AMOUNT_NAME, words) or all(code.endswith(("0", "5")) for code in codes)
    return bool(re.search(_CODE_NAME, words)) or not are_amounts


def with_their_zeros(texts: pd.Series, categories: list[str]) -> pd.Series:
    """A spreadsheet turns 01234 into 1234, and pandas into 1234.0 beside a gap."""
    if not _are_padded(categories):
        return texts
    digits = texts.str.replace(r"[.,]0+$", "", regex=True)
    return texts.mask(digits.str.fullmatch(r"\d+"), digits.str.pad(len(categories[0]), fillchar="0"))
