"""The fitted preprocessing of a whole data set, which a run folder stores as JSON."""

import warnings
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd

from pontryagin.data.categories import UNSEEN_CODE
from pontryagin.data.cells import Decimal
from pontryagin.data.features import Feature
from pontryagin.data.images import Images
from pontryagin.data.pictures import Ranges
from pontryagin.data.sources import Data
from pontryagin.data.table import Spelling, Table, name_cells
from pontryagin.data.targets import CLOCK, Target
from pontryagin.errors import InputError

IMAGE_TARGET = "label"


def label_table(images: Images, spelling: Spelling) -> Table:
    if images.labels is None or not np.any(images.labels != ""):
        raise InputError(
            "The images have no labels. Give one folder for each class, an idx labels file, or an array y."
        )
    return Table(pd.DataFrame({IMAGE_TARGET: images.labels}), spelling)


@dataclass
class Encoding:
    """Tables have `features`, one for each column that is no target; images have an `image_shape`.

    `decimal_comma` and `decimal_point` say which marks the training text had. What is left out of the repr is left out
    of a fit's fingerprint, as in `Feature`.
    """

    targets: list[Target]
    features: list[Feature] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    named: bool = True
    decimal_comma: bool = False
    decimal_point: bool = field(default=False, repr=False)
    image_shape: list[int] = field(default_factory=list)
    pixel_ranges: Ranges = field(default_factory=dict, repr=False)

    @property
    def used(self) -> list[Feature]:
        return [feature for feature in self.features if feature.kind != "unused"]

    @property
    def decimals(self) -> set[Decimal]:
        seen: dict[Decimal, bool] = {"comma": self.decimal_comma, "point": self.decimal_point}
        return {mark for mark in seen if seen[mark]}

    @property
    def input_width(self) -> int:
        return sum(feature.width for feature in self.used)

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        targets, features = [Target(**t) for t in saved["targets"]], [Feature(**f) for f in saved["features"]]
        return cls(**{**saved, "targets": targets, "features": features})

    def _locate(self, table: Table, wanted: list[str]) -> list[str]:
        """The table's own names for the columns wanted: by name or, where either has no header, by position."""
        # Without a header the names were places, which a data frame's columns may still carry in another order.
        if table.named and (self.named or {*wanted, *(f.name for f in self.features)} <= set(table.names)):
            found = [table.find(name) for name in wanted]
            taken = Counter([*found, *self.columns])  # A column that is spelled alike stands in for no other.
            pairs = zip(wanted, found, strict=True)
            if missing := [repr(name) for name, own in pairs if own != name and (own is None or taken[own] > 1)]:
                raise InputError(f"The table lacks the column {', '.join(missing)}, which the run needs. Add it.")
            return [own for own in found if own is not None]
        needed = set(self.columns) - {f.name for f in self.features if f.kind == "unused"}
        choices = [set(self.columns), {f.name for f in self.features}, needed, {f.name for f in self.used}]
        orders = [[name for name in self.columns if name in kept] for kept in choices if len(kept) == len(table.names)]
        places = {tuple(map(order.index, wanted)) for order in orders if set(wanted) <= set(order)}
        if len(places) != 1:
            raise InputError(
                f"Without a header, columns are matched by position, and {len(table.names)} do not tell them apart. "
                f"Give all {len(self.columns)} that the run was fitted on, or only the {len(self.used)} that it uses."
            )
        return [table.names[place] for place in places.pop()]

    def inputs(self, data: Data, holding: bool = True) -> np.ndarray:
        if isinstance(data, Images) != bool(self.image_shape):
            raise InputError(
                f"The run was fitted on {'images' if self.image_shape else 'a table'}. Give the same kind."
            )
        if isinstance(data, Images):
            if list(data.pixels.shape[1:]) != self.image_shape:
                raise InputError(f"The images are {data.pixels.shape[1:]}. Resize them to {tuple(self.image_shape)}.")
            return data.pixels
        out, start = np.zeros((len(data), self.input_width), np.float32), 0
        for feature, column in zip(self.used, self._locate(data, [f.name for f in self.used]), strict=True):
            feature.encode(data, column, out[:, start : start + feature.width], holding)
            start += feature.width
        return out

    def warn_of_unseen_categories(self, data: Data) -> None:
        """For each column that holds categories which the network has no input for."""
        if not isinstance(data, Table) or self.image_shape:
            return
        for feature, column in zip(self.used, self._locate(data, [f.name for f in self.used]), strict=True):
            if not feature.categories:
                continue
            if len(unseen := data.texts(column)[feature.codes(data, column) == UNSEEN_CODE]):
                warnings.warn(
                    f"Column {column!r} holds {name_cells(unseen)}, rare or absent in training.",
                    stacklevel=3,
                )

    def labels(self, data: Data, checked: bool = False) -> np.ndarray:
        """(rows, targets), as `Target.encode` gives them. Those from another file than training's are `checked`."""
        table = label_table(data, Spelling()) if isinstance(data, Images) else data
        encoded = []
        for target, column in zip(self.targets, self._locate(table, [t.name for t in self.targets]), strict=True):
            encoded.append(target.encode(table, column))
            if checked:
                target.check_labels(table, column, encoded[-1])
        return np.stack(encoded, 1).astype(np.float32)

    def split(self, outputs: np.ndarray) -> list[np.ndarray]:
        """A network's outputs, target by target."""
        return np.split(outputs, np.cumsum([target.width for target in self.targets])[:-1], 1)

    def guesses(self, outputs: np.ndarray) -> list[np.ndarray]:
        """The same as one value a row, like a column of `labels`."""
        return [part.argmax(1) if part.shape[1] > 1 else part[:, 0] for part in self.split(outputs)]

    def describe(self) -> list[tuple[str, str, str]]:
        """Each column's name, how it was read, and a detail."""
        rows: dict[str, tuple[str, str, str]] = {
            f.name: (f.name, "time" if f.of_times else f.kind, f.note) for f in self.features
        }
        for target in self.targets:
            detail = f"classification, {len(target.classes)} classes" if target.classes else "regression"
            unit = "seconds" if target.unit == CLOCK else target.unit
            rows[target.name] = target.name, "target", f"{detail}, in {unit}" if unit else detail
        if self.image_shape:
            return [("image", "pixels", "×".join(map(str, self.image_shape))), *rows.values()]
        return [rows[name] for name in self.columns]
