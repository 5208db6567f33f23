"""How an input column becomes numbers for a network. Statistics come from training rows only."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pandas as pd

from pontryagin.data.cells import DateOrder, folded
from pontryagin.data.table import Table

MAX_CATEGORIES = 100
_FURTHEST = 1e4  # Standard deviations; keeps a wild cell from overflowing the network
_IDENTIFIER = (
    r"(?i:(^|[^a-z])(id|key|uuid|serial|row|unnamed)([^a-z]|$)|^index$|(?<![abcilmu])(?<!gr)id$)|[a-z](Id|ID)$"
)
_TIME = r"(?i)^[tx]$|time|step|day|week|month|year|hour|minute|second|cycle|age"
_TRUTHS = {"true": "1", "yes": "1", "1": "1", "false": "0", "no": "0", "0": "0"}
_CYCLES = (365.2425, 7.0, 1.0)


def _key_for(categories: Iterable[str]) -> Callable[[str], str]:
    """How to compare values with these categories: if all are truth values, any spelling of one will do."""
    if all(folded(category) in _TRUTHS for category in categories):
        return lambda text: _TRUTHS.get(folded(text), text)
    return folded


def category_codes(texts: pd.Series, categories: list[str]) -> np.ndarray:
    """Each cell's place among `categories`: −1 if it is missing, and −2 if it is not among them."""
    codes, distinct = texts.factorize()
    key = _key_for(categories)
    places = {key(category): place for place, category in enumerate(categories)}
    return np.array([*(places.get(key(text), -2) for text in distinct), -1])[codes]


def count_categories(texts: pd.Series) -> dict[str, int]:
    """Each category in its commonest spelling, with its count, the commonest first."""
    spelled: dict[str, str] = {}
    counts: dict[str, int] = {}
    key = _key_for(texts.dropna().unique())
    for text, count in texts.value_counts().items():
        spelling = spelled.setdefault(key(text), text)
        counts[spelling] = counts.get(spelling, 0) + int(count)
    return dict(sorted(counts.items(), key=lambda item: (-item[1], folded(item[0]))))


@dataclass
class Feature:
    name: str
    kind: Literal["number", "date", "category", "unused"]
    note: str = ""
    mean: float = 0.0
    scale: float = 1.0
    flags_missing: bool = False
    categories: list[str] = field(default_factory=list)
    date_order: DateOrder | None = None
    cycles: list[float] = field(default_factory=list)

    @property
    def width(self) -> int:
        if self.kind in ("number", "date"):
            return 1 + self.flags_missing + 2 * len(self.cycles)
        return len(self.categories) + self.flags_missing

    def encode(self, table: Table, column: str, out: np.ndarray) -> None:
        """Fill `out`, zeros of shape (rows, width). A missing number counts as the mean, an unseen category as none."""
        if self.kind == "category":
            codes = category_codes(table.texts(column), self.categories)
            out[np.flatnonzero(codes >= 0), codes[codes >= 0]] = 1
            missing = codes == -1
        else:
            values = table.numbers(column) if self.kind == "number" else table.days(column, self.date_order)[0]
            missing = np.isnan(values)
            waves = [wave(2 * np.pi * values / cycle) for cycle in self.cycles for wave in (np.sin, np.cos)]
            for place, part in enumerate([((values - self.mean) / self.scale).clip(-_FURTHEST, _FURTHEST), *waves]):
                out[:, place] = np.nan_to_num(part)
        if self.flags_missing:
            out[:, -1] = missing


def _is_identifier(name: str, values: np.ndarray, alone: bool) -> bool:
    if alone or len(values) < 10 or not np.array_equal(values, values.round()):
        return False
    counts_rows = values[0] in (0, 1) and bool((np.diff(values) == 1).all()) and not re.search(_TIME, name)
    return counts_rows or bool(re.search(_IDENTIFIER, name) and len(np.unique(values)) == len(values))


def fit_feature(table: Table, name: str, rows: np.ndarray, alone: bool) -> Feature:
    """`rows` are the training rows; `alone` says that no other column could be an input."""
    kind = table.kind(name)
    if kind == "empty":
        return Feature(name, "unused", "empty")
    if kind == "text":
        return _fit_category(name, table.texts(name).iloc[rows])
    values, order = (table.numbers(name), None) if kind == "number" else table.days(name)
    if kind == "number" and _is_identifier(name, values, alone):
        return Feature(name, "unused", "an identifier")
    present = values[rows][~np.isnan(values[rows])]
    missing = len(rows) - len(present)
    varies = len(present) > 0 and np.ptp(present) > 0
    if not len(present) or not (varies or missing):
        return Feature(name, "unused", "constant" if len(present) else "empty")
    # A cycle is learnable only if the data span it twice and fall at more than one point of it.
    cycles = [c for c in _CYCLES if kind == "date" and np.ptp(present) > 2 * c and np.ptp(present % c) > 0]
    note = ", ".join(filter(None, [order, f"{missing:,} missing" if missing else ""]))
    scale = float(present.std()) if varies else 1.0
    return Feature(name, kind, note, float(present.mean()), scale, missing > 0, date_order=order, cycles=cycles)


def _fit_category(name: str, texts: pd.Series) -> Feature:
    counts, missing = count_categories(texts), int(texts.isna().sum())
    if len(counts) + bool(missing) < 2:
        return Feature(name, "unused", "constant")
    kept = [category for category, count in counts.items() if count > 1][:MAX_CATEGORIES]
    if not kept or (len(counts) > 20 and len(counts) > 0.5 * (len(texts) - missing)):
        return Feature(name, "unused", "an identifier or free text")
    notes = [f"{len(kept)} values", f"{len(counts) - len(kept):,} rare ones pooled" * (len(counts) > len(kept))]
    note = ", ".join(filter(None, [*notes, f"{missing:,} missing" if missing else ""]))
    return Feature(name, "category", note, flags_missing=missing > 0, categories=kept)
