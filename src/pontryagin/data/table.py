"""A table whose columns can be asked for as numbers, dates or text."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd

from pontryagin.data import cells, times
from pontryagin.data.cells import TEXT, Decimal, folded
from pontryagin.data.times import DateOrder
from pontryagin.data.units import column_unit, split_units
from pontryagin.errors import InputError

Kind = Literal["empty", "number", "date", "time", "text"]
_FEW_VALUES = 12
_SAMPLED_ROWS, _SAMPLED_MARKS = 5000, 100
_LIKELY_DEVIATIONS = 5


def name_cells(found: pd.Series) -> str:
    """For a message: the first few different cells with their rows. `found` is a part of a column."""
    shown = [f"{str(cell)[:60]!r} in data row {row + 1}" for row, cell in found.drop_duplicates().head(3).items()]
    return ", ".join(shown) + (f" and {len(found) - len(shown):,} more" if len(found) > len(shown) else "")


def _letters_and_digits(name: str) -> str:
    return "".join(filter(str.isalnum, folded(name)))


def _are_letter_codes(texts: pd.Series) -> bool:
    """Among codes such as EU and APAC, NA is North America or Namibia."""
    return bool(texts.str.fullmatch("[A-Z]{2,5}").all() and (texts.str.len() == 2).any() and not texts.eq("NO").any())


@dataclass(frozen=True)
class Spelling:
    """What only the user can say about a file. None means: tell from the file."""

    missing: tuple[str, ...] = ()
    decimal: Decimal | None = None
    dates: DateOrder | None = None
    header: bool | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        markers = [self.missing] if isinstance(self.missing, str | int | float) else self.missing
        object.__setattr__(self, "missing", tuple(map(str, markers)))
        try:
            " ".encode(self.encoding or "utf-8")
        except LookupError:
            raise InputError(f"Unknown `encoding` {self.encoding!r}. Give one such as utf-8 or cp1251.") from None

    @property
    def missing_numbers(self) -> list[float]:
        markers = pd.to_numeric([marker.replace(",", ".") for marker in self.missing], errors="coerce")
        return [float(marker) for marker in markers if not np.isnan(marker)]


class Table:
    """`frame` holds the file's text, or values where the format has types. `named` is False without a header."""

    def __init__(self, frame: pd.DataFrame, spelling: Spelling, named: bool = True, separator: str = "") -> None:
        self.frame, self.spelling, self.named = frame.reset_index(drop=True), spelling, named
        self._separator = separator
        self._kinds: dict[str, Kind] = {}
        self._plain: dict[str, bool] = {}
        self.names: list[str] = list(self.frame.columns)
        self.decimals_read: set[Decimal] = {spelling.decimal} if spelling.decimal else set()
        self.usual_decimals: set[Decimal] = set()  # Those of a run's own data, for cells that can be read both ways

    def __len__(self) -> int:
        return len(self.frame)

    def find(self, name: str) -> str | None:
        """The column of this name, whatever its letter case and spacing."""
        if name in self.frame.columns:
            return name
        for form, names in self._names_by_form.items():
            if len(alike := names.get(form(name), [])) == 1 and form(name):
                return alike[0]
        return None

    @cached_property
    def _names_by_form(self) -> dict[Callable[[str], str], dict[str, list[str]]]:
        forms: dict[Callable[[str], str], dict[str, list[str]]] = {folded: {}, _letters_and_digits: {}}
        for (form, names), name in itertools.product(forms.items(), self.names):
            names.setdefault(form(name), []).append(name)
        return forms

    def column(self, reference: str | int) -> str:
        """The column with this name or, failing that, this number. Numbers count from 0, or from −1 at the end."""
        text, names = str(reference), self.names
        if (name := self.find(text) if not text.startswith("-") else None) is not None:
            return name
        if text.removeprefix("-").isdecimal() and -len(names) <= int(text) < len(names):
            return names[int(text)]
        listed = ", ".join(map(repr, names[:30])) + (", …" if len(names) > 30 else "")
        raise InputError(f"There is no column {text!r}. Give a number from 0 to {len(names) - 1}, or one of {listed}.")

    def is_typed_number(self, name: str) -> bool:
        return self.frame[name].dtype.kind in "iuf"

    def texts(self, name: str, na_is_code: bool | None = None) -> pd.Series:
        """The column as text, with NaN where it is missing. Unless told, the other cells show what NA means."""
        text = self.frame[name].astype(TEXT)
        if self.is_typed_number(name):
            return text.str.removesuffix(".0").mask(np.isnan(self.numbers(name)))
        own = {marker.lower() for marker in self.spelling.missing}
        missing = text.str.lower().isin(cells.MISSING | own)
        if own:
            missing |= text.str.replace(r"[.,]0+$", "", regex=True).isin(set(map(folded, own)))
        if "na" not in own and (code := text == "NA").any():
            is_code = _are_letter_codes(text[~missing].dropna()) if na_is_code is None else na_is_code
            missing &= ~(code & is_code)
        return text.mask(missing)

    def _is_plain(self, name: str) -> bool:
        """Whether every cell is a plain number, which spares a large clean table all other searches."""
        if name not in self._plain:
            self._plain[name] = cells.all_match(self.frame[name].astype(TEXT), cells.PLAIN_NUMBER)
        return self._plain[name]

    def _is_plain_where_present(self, name: str, present: pd.Series) -> bool:
        return self._is_plain(name) or cells.all_match(present, cells.PLAIN_NUMBER)

    def present(self, name: str) -> pd.Series:
        """The cells that are not missing, if the column is one of numbers or dates."""
        if not self.spelling.missing and not self.is_typed_number(name) and self._is_plain(name):
            return self.frame[name]
        text = self.texts(name).dropna()
        return text[~text.str.fullmatch(cells.NOT_A_NUMBER)]

    def take_as_categories(self, name: str) -> None:
        self._kinds[name] = "text"

    def kind(self, name: str) -> Kind:
        if name not in self._kinds:
            self._kinds[name] = self._find_kind(name)
        return self._kinds[name]

    def _find_kind(self, name: str) -> Kind:
        if self.is_typed_number(name):
            return "empty" if np.isnan(self.numbers(name)).all() else "number"
        if (present := self.present(name)).empty:
            return "text" if self.texts(name).nunique() > 1 else "empty"
        if self._is_plain_where_present(name, present) or self.unit(name):
            return "number"
        numeric = cells.look_like_numbers(present)
        # A few numbers beside a word, as in "1, 2, 3, more", are categories. Many are a measurement with a stray cell.
        measured = present[numeric].nunique() > _FEW_VALUES or present[numeric].str.contains("[.,]").any()
        if numeric.all() or (measured and (numeric | present.str.match(cells.BOUND)).mean() > 0.8):
            return "number"
        if times.look_like_times(present).mean() > 0.8:
            return "time"
        return "date" if times.look_like_dates(present).mean() > 0.8 else "text"

    def unit(self, name: str) -> str:
        """What follows the numbers in the column, if anything does."""
        if self.is_typed_number(name) or self._is_plain(name):
            return ""
        present = self.present(name)
        return column_unit(present.iloc[:: 1 + len(present) // _SAMPLED_ROWS], _FEW_VALUES)

    def numbers(self, name: str, unit: str | None = None, mean: float = 0.0, scale: float = 0.0) -> np.ndarray:
        """The column as float64, with NaN where it is missing. Cells may carry `unit`, by default the column's own.

        The `mean` and `scale` that a run knows of the column show whether 1.234 could be thousands.
        """
        markers = np.array(self.spelling.missing_numbers)
        if self.is_typed_number(name):
            values = self.frame[name].to_numpy(np.float64, na_value=np.nan, copy=True)
            if len(markers) and self.frame[name].dtype.kind == "f":  # In float32, −999.9 is another number.
                markers = pd.Series(markers).astype(self.frame[name].dtype).to_numpy(np.float64)
        else:
            present, values = self.present(name), np.full(len(self), np.nan)
            if unit := self.unit(name) if unit is None else unit:
                amounts, units = split_units(present)
                self._refuse_strays(name, present, units.isin([unit, ""]), f"number of {unit}")
                present = amounts
            values[present.index] = self._parse(name, present, abs(mean) + _LIKELY_DEVIATIONS * scale)
        values[np.isinf(values) | np.isin(values, markers)] = np.nan
        return values

    def _parse(self, name: str, present: pd.Series, largest: float) -> np.ndarray:
        plain = self._is_plain_where_present(name, present)
        if plain and self.spelling.decimal != "comma" and not self._may_hold_thousands(present):
            # Sources with no separator hold values, not their spelling.
            if self._separator and "point" not in self.decimals_read and present.str.contains(".", regex=False).any():
                self.decimals_read.add("point")
            return cells.plain_floats(present)
        bare = cells.bare_numbers(present)
        point, comma = cells.spellings(bare)
        decimal, marked = self.spelling.decimal, bare.str.contains("[.,]")
        if decimal is None and point.all() and comma.all() and marked.any():
            decimal = self._likely_decimal(name, present[marked], largest)
        decimal = decimal or ("point" if point.sum() >= comma.sum() else "comma")
        self._refuse_strays(name, present, point if decimal == "point" else comma, "number")
        if decimal == "comma" or bare.str.contains("[.,]" if self._separator else ",").any():
            self.decimals_read.add(decimal)
        # A per-cent sign divides by 100, as it does in a workbook.
        return cells.to_floats(bare, decimal) / np.where(present.str.contains("%"), 100, 1)

    def _may_hold_thousands(self, plain: pd.Series) -> bool:
        if not cells.all_match(plain, r"[+-]?(?:\d{1,3}|[1-9]\d{0,2}\.\d{3})"):
            return False
        return plain.str.contains(".", regex=False).any() and "comma" in (self._proven_decimals or self.usual_decimals)

    def _likely_decimal(self, name: str, marked: pd.Series, largest: float) -> Decimal:
        """For cells such as 1,234: the file's other columns decide, and then the data that a run was fitted on."""
        likely, with_commas = self._proven_decimals or self.usual_decimals, marked.str.contains(",").any()
        if not likely and (self._separator == "," or not with_commas):
            return "point"
        # Most programs that put commas between cells write 1.234 for a fraction, whichever mark training saw.
        if not self._proven_decimals and self._separator == "," and not with_commas:
            as_thousands = cells.to_floats(cells.bare_numbers(marked), "comma")
            likely = {"point"} if np.median(np.abs(as_thousands)) > largest else likely
        if len(likely) == 1:
            return next(iter(likely))
        raise InputError(
            f"{marked.iloc[0]!r} in column {name!r} may have a decimal mark or a thousands mark. "
            "Pass `decimal='point'` or `decimal='comma'`."
        )

    @cached_property
    def _proven_decimals(self) -> set[Decimal]:
        """The decimal marks that some numeric column can only be read with."""
        proven: set[Decimal] = set()
        for name in self.names:
            if not self.is_typed_number(name):
                text = self.frame[name].astype(TEXT).dropna()
                marked = text.str.contains("[.,]")  # Whole numbers may run on for long before the first fraction.
                sample = text[(text.index < _SAMPLED_ROWS) | (marked & (marked.cumsum() <= _SAMPLED_MARKS))]
                bare = cells.bare_numbers(split_units(sample)[0])
                point, comma = cells.spellings(bare)
                if (point | comma).sum() > 0.5 * (bare != "").sum():
                    proven |= {"point"} if (point & ~comma).any() else set()
                    proven |= {"comma"} if (comma & ~point).any() else set()
        return proven

    @staticmethod
    def _refuse_strays(name: str, present: pd.Series, understood: pd.Series | np.ndarray, kind: str) -> None:
        if len(strays := present[~understood]):
            raise InputError(
                f"Column {name!r} holds what is not a {kind}: {name_cells(strays)}. "
                "Correct such cells, or name them with `missing`."
            )

    def days(
        self, name: str, usual_order: DateOrder | None = None, of_times: bool = False
    ) -> tuple[np.ndarray, DateOrder | None]:
        """The column as days, which for dates count from 1970, and the order of day and month that it was read with."""
        present, values = self.present(name), np.full(len(self), np.nan)
        codes, distinct = present.factorize()
        distinct = pd.Series(distinct, dtype=TEXT)
        if of_times:  # pandas leaves out the clock if all its durations are whole days.
            distinct = distinct.str.replace(r"^(-?\d+ days?)$", r"\1 0:00:00", regex=True)
        order = self.spelling.dates or times.date_order(distinct, name, usual_order)
        days = times.to_days(distinct, order)
        days = np.where(np.isnan(days), times.serials_to_days(distinct, of_times), days)[codes]
        self._refuse_strays(name, present, ~np.isnan(days), "time such as 1:30:00" if of_times else "date")
        values[present.index] = days
        return values, order
