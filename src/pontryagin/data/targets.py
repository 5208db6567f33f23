"""What is predicted: a number or a class, to and from the network's units."""

import re
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from pontryagin.data.cells import folded
from pontryagin.data.features import category_codes, count_categories
from pontryagin.data.table import Table
from pontryagin.errors import InputError

Task = Literal["regression", "classification"]
MAX_CLASSES = 1000


@dataclass
class Target:
    """A class target has `classes`; a number has a `mean` and a `scale`."""

    name: str
    classes: list[str] = field(default_factory=list)
    mean: float = 0.0
    scale: float = 1.0

    @property
    def width(self) -> int:
        return len(self.classes) or 1

    def encode(self, table: Table, column: str) -> np.ndarray:
        """Standardised numbers or class numbers. NaN where missing, and −2 for a class that training never saw."""
        if not self.classes:
            return (table.numbers(column) - self.mean) / self.scale
        codes = category_codes(table.texts(column), self.classes)
        return np.where(has_value(table, column), codes, np.nan)

    def decode(self, outputs: np.ndarray) -> np.ndarray:
        """From the network's (rows, width) to the target's own units or labels."""
        if not self.classes:
            return outputs[:, 0].astype(np.float64) * self.scale + self.mean
        whole = all(re.fullmatch(r"-?[1-9]\d{0,17}|0", label) for label in self.classes)
        return np.array(self.classes, np.int64 if whole else object)[outputs.argmax(1)]


def has_value(table: Table, name: str) -> np.ndarray:
    return ~np.isnan(table.numbers(name)) if table.kind(name) == "number" else table.texts(name).notna().to_numpy()


def infer_task(table: Table, name: str) -> Task:
    """Text is classes. So are two values, and whole numbers that count up from 0 or 1 or are named as labels."""
    if table.kind(name) != "number":
        return "classification"
    values = table.numbers(name)
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    if not np.array_equal(distinct, distinct.round()) or 2 * len(distinct) > counts.sum():
        return "regression"
    named = (
        re.search(r"(?i)(^|[^a-z])(class|label|category|type|species|digit)s?([ _]?id)?$", name)
        and len(distinct) <= 100
    )
    counting = distinct[0] in (-1, 0, 1) and distinct[-1] - distinct[0] == len(distinct) - 1
    # Counts of events also run up from 0, but thin out where classes do not.
    plausible = len(distinct) <= 5 or (len(distinct) <= 30 and counts[-1] > 0.2 * counts.mean())
    return "classification" if len(distinct) == 2 or named or (counting and plausible) else "regression"


def fit_target(table: Table, name: str, task: Task, rows: np.ndarray) -> Target:
    if table.kind(name) == "date":
        raise InputError(f"The target {name!r} holds dates. Choose another with --target, or turn it into numbers.")
    if task == "regression":
        values = table.numbers(name)[rows]
        if np.ptp(values) > 0:
            return Target(name, mean=float(values.mean()), scale=float(values.std()))
    else:
        classes = list(count_categories(table.texts(name).iloc[rows]))
        if len(classes) > MAX_CLASSES or len(classes) > max(20, 0.9 * len(rows)):
            raise InputError(
                f"The target {name!r} has {len(classes):,} classes in {len(rows):,} rows; the limit is "
                f"{MAX_CLASSES:,}, with several rows each. Choose another with --target."
            )
        if len(classes) > 1:
            return Target(name, sorted(classes, key=folded))
    raise InputError(f"The target {name!r} has one value in all training rows. Choose another with --target.")
