"""What the text in a cell means: missing, a number or a date, however it is spelled."""

import re
import unicodedata
from typing import Literal

import numpy as np
import pandas as pd

from pontryagin.errors import InputError

Decimal = Literal["point", "comma"]
DateOrder = Literal["day-first", "month-first"]

MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "<na>", "?", "\\n"}
# These can be real categories, so they mean missing among numbers and dates only.
NOT_A_NUMBER = r"(?i)none|nil|nat|missing|unknown|n\.?[ad]\.?|[+-]?inf(?:inity)?|#[a-z/0]+[!?]|[-–—*._]+"

_UNITS = r"(?:[A-Z]{0,2}\$|[€£¥₹₩₽₺₪₫฿%])"
_GROUPING = "[ '’\u00a0\u202f]"
_EXPONENT = "(?:[eE][+-]?[0-9]+)?"
PLAIN_NUMBER = rf"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+){_EXPONENT}"
_WITH_POINT = rf"{PLAIN_NUMBER}|[+-]?[1-9]\d{{0,2}}(?:,\d{{2,3}})*,\d{{3}}(?:\.\d*)?"
_WITH_COMMA = rf"[+-]?(?:\d+,?\d*|,\d+){_EXPONENT}|[+-]?[1-9]\d{{0,2}}(?:\.\d{{3}})+(?:,\d*)?"
_TIME = r"(?:[ T,]+\d{1,2}[:.]\d\d.*)?"
_DAY = r"([12]\d|3[01]|0?[1-9])"
_NUMERIC_DATE = rf"{_DAY}[/.-]{_DAY}[/.-](?:\d{{4}}|\d\d){_TIME}"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[A-Za-z]*\.?"
_CLOCK = r"\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[AaPp][Mm])?"
_DATE = (
    rf"{_CLOCK}|(?:19|20)\d\d[/-](?:0[1-9]|1[0-2])|{_MONTH}[ -]\d{{4}}|"
    rf"\d{{4}}[/.-]\d\d?[/.-]\d\d?{_TIME}|{_NUMERIC_DATE}"
    rf"|(?:[A-Za-z]+, )?(?:\d\d?(?:st|nd|rd|th)?[ -]{_MONTH}|{_MONTH} \d\d?(?:st|nd|rd|th)?)[ ,-]+\d{{2,4}}{_TIME}"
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


def look_like_dates(cells: pd.Series) -> pd.Series:
    return cells.str.fullmatch(f"(?:{_DATE})")


def to_floats(bare: pd.Series, decimal: Decimal) -> np.ndarray:
    plain = bare.str.replace(",", "") if decimal == "point" else bare.str.replace(".", "").str.replace(",", ".")
    return plain_floats(plain)


def plain_floats(cells: pd.Series) -> np.ndarray:
    return cells.astype("float64[pyarrow]").to_numpy(np.float64, na_value=np.nan)


def date_order(cells: pd.Series, name: str, fallback: DateOrder | None) -> DateOrder | None:
    """The order that the cells prove, or else `fallback`. Dates that could be either way round are refused."""
    parts = cells.str.extract(f"^{_NUMERIC_DATE}$").dropna().astype(int)
    day_first, month_first = (parts[0] > 12).any(), (parts[1] > 12).any()
    if day_first and month_first:
        raise InputError(f"Column {name!r} mixes day-first and month-first dates. Write them one way, or drop it.")
    if day_first or month_first:
        return "day-first" if day_first else "month-first"
    if fallback is None and len(unclear := parts.index[parts[0] != parts[1]]):
        raise InputError(
            f"The date {cells[unclear[0]]!r} in column {name!r} can be read two ways. "
            "Pass --dates day-first or --dates month-first."
        )
    return fallback


def to_days(cells: pd.Series, order: DateOrder | None) -> np.ndarray:
    """Days since 1970; NaN where a cell is no date."""
    days = pd.Series(np.nan, cells.index)
    cells = cells.mask(cells.str.fullmatch(_CLOCK), "1970-01-01 " + cells)
    short = cells.str.fullmatch(_NUMERIC_DATE)
    for part, day_first in ((cells[short], order == "day-first"), (cells[~short], False)):
        moments = pd.to_datetime(part, format="mixed", dayfirst=day_first, errors="coerce", utc=True)
        days[part.index] = (moments - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)
    return days.to_numpy()


def folded(text: str) -> str:
    """The form in which names and categories are compared."""
    text = " ".join(unicodedata.normalize("NFKC", text).split()).casefold()
    return re.sub(r"^([+-]?\d+)[.,]0+$", r"\1", text)
