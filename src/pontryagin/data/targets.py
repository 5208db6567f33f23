"""What is predicted: a number or a class, to and from the network's units."""

import difflib
import re
import warnings
from dataclasses import dataclass, field

import numpy as np

from pontryagin.data.categories import UNSEEN_CODE, category_codes, count_categories, in_natural_order
from pontryagin.data.cells import folded
from pontryagin.data.extremes import ordinary_range
from pontryagin.data.table import Table, name_cells
from pontryagin.data.tasks import Task
from pontryagin.data.times import SECONDS_A_DAY, as_clock
from pontryagin.errors import InputError

MAX_CLASSES = 1000
CLOCK = "h:mm:ss"  # The unit of a duration, which is learnt and scored in seconds
_WILD_GAP, _WILD_SHARE = 20, 0.01  # Stricter than for inputs, since a wild target costs its whole row


@dataclass
class Target:
    """A class target has `classes`; a number has a `mean`, a `scale` and maybe a `unit`."""

    name: str
    classes: list[str] = field(default_factory=list)
    mean: float = 0.0
    scale: float = 1.0
    unit: str = field(default="", repr=False)  # Left out of the fingerprint, as in `Feature`

    @property
    def width(self) -> int:
        return len(self.classes) or 1

    @property
    def task(self) -> Task:
        return "classification" if self.classes else "regression"

    @property
    def labels(self) -> np.ndarray:
        """The classes, as whole numbers if that is what all are."""
        whole = all(re.fullmatch(r"-?[1-9]\d{0,17}|0", label) for label in self.classes)
        return np.array(self.classes, np.int64 if whole else object)

    def encode(self, table: Table, column: str) -> np.ndarray:
        """Standardised numbers or class numbers. NaN where missing, and −2 for a class that training never saw."""
        if not self.classes:
            return (_amounts(table, column, self.unit, self.mean, self.scale) - self.mean) / self.scale
        return np.where(has_value(table, column), category_codes(table.texts(column), self.classes), np.nan)

    def decode(self, outputs: np.ndarray) -> np.ndarray:
        """From the network's (rows, width) to the target's own units or labels."""
        if not self.classes:
            return outputs[:, 0].astype(np.float64) * self.scale + self.mean
        return self.labels[outputs.argmax(1)]

    def written(self, outputs: np.ndarray) -> np.ndarray:
        """As `decode`, with durations as the file wrote them."""
        values = self.decode(outputs)
        return np.array(list(map(as_clock, values)), object) if self.unit == CLOCK else values

    def check_labels(self, table: Table, column: str, codes: np.ndarray) -> None:
        """Test labels that training never saw count as wrong, unless they show that the files are spelled apart."""
        if not self.classes or not len(unseen := table.texts(column)[codes == UNSEEN_CODE]):
            return
        spellings = {_bare(label): label for label in self.classes}
        respelled = [label for label in unseen.unique() if _bare(label) in spellings]
        if respelled or 2 * len(unseen) > np.isfinite(codes).sum():
            label = (respelled or unseen.mode())[0]
            nearest = spellings.get(_bare(label)) or difflib.get_close_matches(label, self.classes, 1, 0)[0]
            raise InputError(
                f"The test rows have the label {label!r} in {column!r}, where training has labels such as {nearest!r}. "
                "Spell them the same way in both."
            )
        warnings.warn(
            f"Training never saw the test labels {name_cells(unseen)} of {column!r}. They count as wrong.", stacklevel=2
        )


def _bare(label: str) -> str:
    """Without what exporting tends to add or lose: a full stop, quotes, and zeros in front."""
    return re.sub(r"^0+(?=\d+$)", "", folded(label).rstrip(".;").strip("'\" "))


def _unit(table: Table, name: str) -> str:
    return CLOCK if table.kind(name) == "time" else table.unit(name)


def _amounts(table: Table, name: str, unit: str, mean: float = 0.0, scale: float = 0.0) -> np.ndarray:
    if unit == CLOCK:
        return table.days(name, of_times=True)[0] * SECONDS_A_DAY
    return table.numbers(name, unit, mean, scale)


def has_value(table: Table, name: str) -> np.ndarray:
    if table.kind(name) == "text":
        return table.texts(name).notna().to_numpy()
    return table.frame.index.isin(table.present(name).index)


def is_ordinary(table: Table, name: str) -> np.ndarray:
    """Which rows of a numeric target can be learnt. One slip such as 999999 would swamp the loss of all others."""
    values = _amounts(table, name, _unit(table, name))
    low, high = ordinary_range(values[~np.isnan(values)], _WILD_GAP, _WILD_SHARE)
    if (wild := (values < low) | (values > high)).any():
        warnings.warn(
            f"The target {name!r} holds {name_cells(table.frame[name][wild])}, far outside its other values from "
            f"{low:g} to {high:g}. Such rows count as having no target.",
            stacklevel=2,
        )
    return ~np.isnan(values) & ~wild


def fit_target(table: Table, name: str, task: Task, rows: np.ndarray) -> Target:
    if task == "regression":
        unit = _unit(table, name)
        values = _amounts(table, name, unit)[rows]
        if np.ptp(values) > 0:
            return Target(name, mean=float(values.mean()), scale=float(values.std()), unit=unit)
    elif len(classes := _fit_classes(table, name, rows)) > 1:
        return Target(name, classes)
    raise InputError(f"The target {name!r} has one value in all training rows. Choose another with `target`.")


def _fit_classes(table: Table, name: str, rows: np.ndarray) -> list[str]:
    classes = in_natural_order(count_categories(table.texts(name).iloc[rows]))
    if len(classes) > MAX_CLASSES or len(classes) > max(20, 0.9 * len(rows)):
        raise InputError(
            f"The target {name!r} has {len(classes):,} classes in {len(rows):,} rows; the limit is "
            f"{MAX_CLASSES:,}, with several rows each. Choose another with `target`."
        )
    if twice := [label for label in classes if label.endswith(".") and label[:-1] in classes]:
        raise InputError(f"The target {name!r} has both {twice[0][:-1]!r} and {twice[0]!r}. Spell each label one way.")
    return classes
