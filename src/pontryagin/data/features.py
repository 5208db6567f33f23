"""How an input column becomes numbers for a network. Statistics come from training rows only."""

import re
import warnings
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pandas as pd

from pontryagin.data.categories import MISSING_CODE, category_codes, count_categories
from pontryagin.data.cells import name_words
from pontryagin.data.digit_codes import are_digit_codes, with_their_zeros
from pontryagin.data.extremes import ordinary_range, reach
from pontryagin.data.table import Table, name_cells
from pontryagin.data.times import DateOrder

IDENTIFIER = "an identifier"
_USUAL_CATEGORIES, _MOST_CATEGORIES = 100, 1000
_MOST_CELLS = 2**28  # 1 GiB of inputs from one column
_WILD_GAP, _WILD_SHARE = 5, 0.05
_IDENTIFIER = r"^(id|unnamed)\b|^index$|\b(id|key|uuid|serial|row)( (number|num|no|nr))?$|(?<![abcilmu])(?<!gr)id$"
_TIME = r"(?i)^[tx]$|time|step|day|week|month|year|hour|minute|second|cycle|age"
_FURTHEST = 1e15  # Its square is still a float32.
_CYCLES = (365.2425, 7.0, 1.0)


@dataclass
class Feature:
    """`low` and `high` are the ends of the ordinary training values. A value over `margin` beyond them is wild."""

    name: str
    kind: Literal["number", "date", "category", "unused"]
    note: str = ""
    mean: float = 0.0
    scale: float = 1.0
    flags_missing: bool = False
    categories: list[str] = field(default_factory=list)
    date_order: DateOrder | None = None
    cycles: list[float] = field(default_factory=list)
    # The repr is part of a fit's fingerprint, which must stay the same for a stopped fit to be resumed.
    low: float = field(default=0.0, repr=False)
    high: float = field(default=0.0, repr=False)
    margin: float = field(default=0.0, repr=False)
    flags_wild: bool = field(default=False, repr=False)  # Training met wild values, and flagged them as it does gaps.
    unit: str = field(default="", repr=False)
    of_times: bool = field(default=False, repr=False)  # The "dates" are durations or times of day.

    @property
    def width(self) -> int:
        if self.kind in ("number", "date"):
            return 1 + self.flags_missing + 2 * len(self.cycles)
        return len(self.categories) + self.flags_missing

    def encode(self, table: Table, column: str, out: np.ndarray, holding: bool = True) -> None:
        """Fill `out`, zeros of shape (rows, width).

        A missing number counts as the mean, a wild one as `low` or `high`, and an unseen category as none.
        Without `holding`, a wild number of a kind that training never met stays as far out as it is.
        """
        if self.kind == "category":
            codes = self.codes(table, column)
            out[np.flatnonzero(codes >= 0), codes[codes >= 0]] = 1
            unknown = codes == MISSING_CODE
        else:
            values = self._values(table, column)
            wild = (values < self.low - self.margin) | (values > self.high + self.margin)
            if holding and wild.any():
                self._warn_of_wild(table.frame[column][wild], column)
            unknown = np.isnan(values) | (wild & self.flags_wild)
            held = np.where(wild & (holding or self.flags_wild), values.clip(self.low, self.high), values)
            waves = [wave(2 * np.pi * values / cycle) for cycle in self.cycles for wave in (np.sin, np.cos)]
            for place, part in enumerate([(held - self.mean) / self.scale, *waves]):
                out[:, place] = np.nan_to_num(part).clip(-_FURTHEST, _FURTHEST)
        if self.flags_missing:
            out[:, -1] = unknown

    def codes(self, table: Table, column: str) -> np.ndarray:
        """Training settled whether NA is a category, so that a row does not depend on the rows beside it."""
        texts = table.texts(column, na_is_code="NA" in self.categories)
        return category_codes(with_their_zeros(texts, self.categories), self.categories)

    def _values(self, table: Table, column: str) -> np.ndarray:
        if self.kind == "number":
            return table.numbers(column, self.unit, self.mean, self.scale)
        return table.days(column, self.date_order, self.of_times)[0]

    def _warn_of_wild(self, cells: pd.Series, column: str) -> None:
        usual = f" from {self.low:g} to {self.high:g}" if self.kind == "number" else ""
        warnings.warn(
            f"Column {column!r} holds {name_cells(cells)}, far outside the training values{usual}. "
            "The nearest of those is used instead.",
            stacklevel=2,
        )


def _is_identifier(name: str, values: np.ndarray) -> bool:
    if len(values) < 10 or not np.array_equal(values, values.round()):
        return False
    counts_rows = values[0] in (0, 1) and bool((np.diff(values) == 1).all()) and not re.search(_TIME, name)
    return counts_rows or bool(re.search(_IDENTIFIER, name_words(name)) and len(np.unique(values)) == len(values))


def fit_feature(table: Table, name: str, rows: np.ndarray, targets: np.ndarray, wanted: bool) -> Feature:
    """`rows` are the training rows, with their encoded `targets`. A `wanted` column is taken for no identifier."""
    kind = table.kind(name)
    if kind == "empty":
        return Feature(name, "unused", "empty")
    if kind == "text" or (kind == "number" and are_digit_codes(table, name)):
        return _fit_category(name, table.texts(name).iloc[rows], targets)
    unit = table.unit(name) if kind == "number" else ""
    values, order = (table.numbers(name, unit), None) if kind == "number" else table.days(name, of_times=kind == "time")
    if kind == "number" and not unit and not wanted and _is_identifier(name, values):
        return Feature(name, "unused", IDENTIFIER)
    present = values[rows][~np.isnan(values[rows])]
    missing = len(rows) - len(present)
    if not len(present) or not (np.ptp(present) > 0 or missing):
        return Feature(name, "unused", "constant" if len(present) else "empty")
    low, high = ordinary_range(present, _WILD_GAP, _WILD_SHARE)
    ordinary = present[(low <= present) & (present <= high)]
    wild = len(present) - len(ordinary)
    # A cycle is learnable only if the data span it twice and fall at more than one point of it.
    cycles = [c for c in _CYCLES if kind == "date" and high - low > 2 * c and np.ptp(ordinary % c) > 0]
    note = _joined(order, unit and f"in {unit}", missing and f"{missing:,} missing", wild and f"{wild:,} far out")
    mean, scale = float(ordinary.mean()), float(ordinary.std()) if high > low else 1.0
    return Feature(
        name,
        "number" if kind == "number" else "date",
        note,
        mean,
        scale,
        flags_missing=missing + wild > 0,
        date_order=order,
        cycles=cycles,
        low=low,
        high=high,
        margin=reach(low, high, mean, scale),
        flags_wild=wild > 0,
        unit=unit,
        of_times=kind == "time",
    )


def _fit_category(name: str, texts: pd.Series, targets: np.ndarray) -> Feature:
    counts, missing = count_categories(texts), int(texts.isna().sum())
    if len(counts) + bool(missing) < 2:
        return Feature(name, "unused", "constant")
    most = min(_MOST_CATEGORIES, max(_USUAL_CATEGORIES, _MOST_CELLS // len(texts)))
    kept = [category for category, count in counts.items() if count > 1][:most]
    if not kept or (len(counts) > 20 and len(counts) > 0.5 * (len(texts) - missing)):
        return Feature(name, "unused", f"{IDENTIFIER} or free text")
    if len(kept) > _USUAL_CATEGORIES and not _explains(category_codes(texts, kept), targets):
        kept = kept[:_USUAL_CATEGORIES]  # More would only cost memory, and be memorised.
    pooled = len(counts) - len(kept)
    note = _joined(f"{len(kept)} values", pooled and f"{pooled:,} rare ones pooled", missing and f"{missing:,} missing")
    return Feature(name, "category", note, flags_missing=missing > 0, categories=kept)


def _explains(codes: np.ndarray, targets: np.ndarray) -> bool:
    """Whether some target's mean differs between the categories by four standard errors of the F statistic."""
    frame, codes = pd.DataFrame(targets[codes >= 0], dtype=float), codes[codes >= 0]
    means, count = frame.groupby(codes).transform("mean"), codes.max() + 1
    between, within, spare = ((means - frame.mean()) ** 2).sum(), ((frame - means) ** 2).sum(), len(frame) - count
    error = np.sqrt(2 / (count - 1) + 2 / spare)
    return bool((between / (count - 1) > (1 + 4 * error) * within / spare).any())


def _joined(*notes: str | int | None) -> str:
    return ", ".join(str(note) for note in notes if note)
