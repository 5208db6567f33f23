"""Numbers that are written with their unit, as in `82.5 m2`."""

import pandas as pd

from pontryagin.data.cells import BOUND, bare_numbers, look_like_numbers

_AMOUNT = r"[^\sA-Za-z°µμΩ]*(?:\s\d[\d.,]*)*"
_UNIT = r"[A-Za-z°µμΩ][A-Za-z°µμΩ/·^²³]{0,11}[23]?(?: [A-Za-z]{1,4})?\.?"
_MOST_UNITS = 3  # More words than this after numbers are streets, months or seats.


def split_units(cells: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Each cell's number, and its unit, which is empty where it is not a number followed by one."""
    amounts = cells.str.replace(rf"(\d)\s?{_UNIT}$", r"\1", regex=True)
    has_unit = (amounts != cells) & look_like_numbers(amounts)
    units = cells.str.replace(rf"^{_AMOUNT}\s?", "", regex=True).str.normalize("NFKC")
    # Letter case tells mW from MW, but not years from Years.
    words = units.str.lower().str.replace(r"^([a-z]{2,})s\.?$", r"\1", regex=True)
    units = words.where(units.str.fullmatch(r"[A-Za-z]{3,}\.?"), units)
    return amounts.where(has_unit, cells), units.where(has_unit, "")


def column_unit(cells: pd.Series, few_values: int) -> str:
    """The commonest unit if the cells are measurements with units, and "" if they are codes such as 12A or 4WD."""
    amounts, units = split_units(cells)
    named, numeric = units != "", look_like_numbers(amounts)
    kinds = units[named].nunique()
    if not named.mean() > 0.2 or (numeric | cells.str.match(BOUND)).mean() <= 0.8 or kinds > _MOST_UNITS:
        return ""
    varied = bare_numbers(amounts[numeric]).nunique() > few_values
    written_out = cells[named].str.contains(r"\d\s|\d[.,]\d").mean() > 0.5
    # A few steps beside other words, as in "3 years" and "10+ years", are categories.
    measured = (varied or (written_out and numeric.all())) if kinds == 1 else (varied and written_out)
    return units[named].mode()[0] if measured else ""
