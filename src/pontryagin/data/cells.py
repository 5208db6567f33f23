"""What the text in a cell means: missing or a number, however it is spelled."""

import re
import unicodedata
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.compute as arrow

Decimal = Literal["point", "comma"]
TEXT = pd.StringDtype("pyarrow", na_value=np.nan)  # What pandas 3 calls "str"

MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "<na>", "?", "\\n"}
# These can be real categories, so they mean missing among numbers and dates only.
NOT_A_NUMBER = r"(?i)none|nil|nat|missing|unknown|n\.?[ad]\.?|[+-]?inf(?:inity)?|#[a-z/0]+[!?]|[-–—*._]+"
BOUND = r"[<>≤≥]=? ?[-+.\d]"  # How a measurement beyond its instrument's range starts

_UNITS = r"(?:[A-Z]{0,2}\$|[€£¥₹₩₽₺₪₫฿%])"
_GROUPING = "[ '’\u00a0\u202f]"
_EXPONENT = "(?:[eE][+-]?[0-9]+)?"
PLAIN_NUMBER = rf"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+){_EXPONENT}"
_WITH_POINT = rf"{PLAIN_NUMBER}|[+-]?[1-9]\d{{0,2}}(?:,\d{{2,3}})*,\d{{3}}(?:\.\d*)?"
_WITH_COMMA = rf"[+-]?(?:\d+,?\d*|,\d+){_EXPONENT}|[+-]?[1-9]\d{{0,2}}(?:\.\d{{3}})+(?:,\d*)?"


def all_match(cells: pd.Series, pattern: str) -> bool:
    """The first cells usually show that they do not, which spares a long column its search."""
    found = pyarrow.array(cells.array)
    return all(
        arrow.all(arrow.match_substring_regex(part, f"^(?:{pattern})$"), skip_nulls=False, min_count=0).as_py()
        for part in (found[:100], found[100:])
    )


def bare_numbers(cells: pd.Series) -> pd.Series:
    """Without currency and per-cent signs or grouping spaces, and with every kind of minus as a hyphen."""
    cells = cells.str.normalize("NFKC")
    cells = cells.str.replace(f"{_GROUPING}?{_UNITS}{_GROUPING}?", "", regex=True).str.replace("−", "-")
    for _ in range(2):  # Matches cannot overlap, so one pass takes every other space.
        cells = cells.str.replace(rf"(\d){_GROUPING}(\d\d\d)", r"\1\2", regex=True)
    return cells.str.replace(r"^\((.*)\)$", r"-\1", regex=True).str.replace(r"^([\d.,]+)-$", r"-\1", regex=True)


def spellings(bare: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Which cells are numbers if the decimal mark is a point, and which if it is a comma."""
    return bare.str.fullmatch(f"(?:{_WITH_POINT})"), bare.str.fullmatch(f"(?:{_WITH_COMMA})")


def look_like_numbers(cells: pd.Series) -> pd.Series:
    point, comma = spellings(bare_numbers(cells))
    return point | comma


def to_floats(bare: pd.Series, decimal: Decimal) -> np.ndarray:
    plain = bare.str.replace(",", "") if decimal == "point" else bare.str.replace(".", "").str.replace(",", ".")
    return plain_floats(plain)


def plain_floats(cells: pd.Series) -> np.ndarray:
    return cells.astype("float64[pyarrow]").to_numpy(np.float64, na_value=np.nan)


def spaced(text: str) -> str:
    """With one form for each character, and single spaces."""
    return " ".join(unicodedata.normalize("NFKC", text).split())


def folded(text: str) -> str:
    """The form in which names and categories are compared."""
    return re.sub(r"^([+-]?\d+)[.,]0+$", r"\1", spaced(text).casefold())


def name_words(name: str) -> str:
    """A column's name as lower-case words: `CustomerID` and `customer_id` are both `customer id`."""
    return " ".join(re.findall(r"[^\W\d_]+", re.sub(r"([a-z])([A-Z])", r"\1 \2", name))).lower()
