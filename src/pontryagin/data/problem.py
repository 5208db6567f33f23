"""From a file and the user's choices to training and held-out arrays."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from pontryagin.data.cells import folded
from pontryagin.data.encoding import IMAGE_TARGET, Encoding, label_table
from pontryagin.data.features import Feature, fit_feature
from pontryagin.data.images import Images, Look
from pontryagin.data.layout import Expected
from pontryagin.data.sources import Data, open_source
from pontryagin.data.table import Spelling, Table
from pontryagin.data.targets import Target, fit_target, has_value, is_ordinary
from pontryagin.data.tasks import Task, infer_task
from pontryagin.errors import InputError

MIN_ROWS = 10
HELD_OUT_SHARE = 0.15
_MAX_HELD_OUT = 50_000
_MAX_INPUT_BYTES = 8 * 2**30


class Split(NamedTuple):
    x: np.ndarray
    y: np.ndarray


@dataclass(frozen=True)
class Reading:
    """The user's choices about the data. Without `targets`, the last column is the target."""

    targets: tuple[str, ...] = ()
    drop: tuple[str, ...] = ()
    task: Task | None = None
    spelling: Spelling = field(default_factory=Spelling)


@dataclass
class Problem:
    encoding: Encoding
    train: Split
    test: Split
    rows_without_target: int
    held_out: bool = False  # Whether the test rows were taken from the training data, rather than given apart


def split_rows(
    count: int, held_out: int, seed: int, classes: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Rows to train on and rows to hold out, at random. Each class is held out in proportion, and never wholly."""
    order = np.random.default_rng(seed).permutation(count)
    if classes is not None:
        _, codes, sizes = np.unique(classes[order], return_inverse=True, return_counts=True)
        places = np.empty(count)
        places[np.argsort(codes, kind="stable")] = np.concatenate([np.arange(1, size + 1) / size for size in sizes])
        order = order[np.argsort(places, kind="stable")]
    return np.sort(order[held_out:]), np.sort(order[:held_out])


def _look_of(encoding: Encoding | None) -> Look | None:
    return Look(tuple(encoding.image_shape), encoding.pixel_ranges) if encoding and encoding.image_shape else None


def open_like(source: Any, encoding: Encoding, spelling: Spelling) -> Data:
    """Open data that is to match an earlier fit. Of a source with a training and a test part, this is the test part."""
    columns: list[Feature | Target] = [*encoding.used, *encoding.targets]
    categories = [c for f in encoding.used for c in f.categories] + [c for t in encoding.targets for c in t.classes]
    known = Expected({folded(c.name) for c in columns if encoding.named}, set(map(folded, categories)))
    opened = open_source(source, spelling, known, _look_of(encoding))
    data = opened.train if opened.test is None else opened.test
    if isinstance(data, Table):
        data.usual_decimals = encoding.decimals
    return data


def labelled(data: Data, encoding: Encoding) -> Split:
    y, x = encoding.labels(data, checked=True), encoding.inputs(data)
    encoding.warn_of_unseen_categories(data)
    complete = ~np.isnan(y).any(1)
    if not complete.any():
        raise InputError("No test row has a target. Give test data with the targets filled in.")
    return Split(x[complete], y[complete])


def load_problem(
    source: Any, reading: Reading, seed: int, test_source: Any = None, fitted: Encoding | None = None
) -> Problem:
    """Without test data, a share of the rows is held out before anything is fitted.

    With the encoding that a run `fitted` to the same source, this gives that run's arrays again.
    """
    data, own_test, own_targets = open_source(source, reading.spelling, look=_look_of(fitted))
    table = label_table(data, reading.spelling) if isinstance(data, Images) else data
    dropped = [table.column(name) for name in reading.drop]
    last = [name for name in table.names if name not in dropped][-1:]
    names = [table.column(name) for name in reading.targets or own_targets or last]
    if not names or max(Counter(names + list(set(dropped))).values()) > 1:
        raise InputError("A column is named as a target twice, or both as a target and to be dropped. Name it once.")
    usable = _rows_with_targets(table, names)
    tasks = [t.task for t in fitted.targets] if fitted else [reading.task or _task(data, table, name) for name in names]
    for name, task in zip(names, tasks, strict=True):
        if task == "regression":
            usable = usable[is_ordinary(table, name)[usable]]
    rows, held_out = usable, usable[:0]
    if test_source is None and own_test is None:
        classes = table.texts(names[0]).str.lower().factorize()[0][usable] if tasks[0] == "classification" else None
        count = min(_MAX_HELD_OUT, round(HELD_OUT_SHARE * len(usable)))
        rows, held_out = (usable[part] for part in split_rows(len(usable), count, seed, classes))
    if (encoding := fitted) is None:
        encoding = Encoding([fit_target(table, name, task, rows) for name, task in zip(names, tasks, strict=True)])
        if isinstance(data, Images):
            encoding.image_shape, encoding.columns = list(data.pixels.shape[1:]), [IMAGE_TARGET]
            encoding.pixel_ranges = data.ranges
        else:
            encoding.columns, encoding.named = data.names, data.named
            fit_features(encoding, data, rows, encoding.labels(data)[rows], dropped)
    x, y = encoding.inputs(data), encoding.labels(data)
    test_data = own_test if test_source is None else open_like(test_source, encoding, reading.spelling)
    test = Split(x[held_out], y[held_out]) if test_data is None else labelled(test_data, encoding)
    return Problem(encoding, Split(x[rows], y[rows]), test, len(table) - len(usable), test_data is None)


def _rows_with_targets(table: Table, names: list[str]) -> np.ndarray:
    if dated := [name for name in names if table.kind(name) == "date"]:
        raise InputError(f"The target {dated[0]!r} holds dates. Choose another with `target`, or turn it into numbers.")
    rows = np.flatnonzero(np.all([has_value(table, name) for name in names], 0))
    if len(rows) < MIN_ROWS:
        raise InputError(
            f"Only {len(rows)} rows have {', '.join(map(repr, names))}. Give at least "
            f"{MIN_ROWS}, or choose another `target`."
        )
    return rows


def _task(data: Data, table: Table, name: str) -> Task:
    """The names of folders are classes, whatever they look like."""
    return "classification" if isinstance(data, Images) and data.files else infer_task(table, name)


def fit_features(
    encoding: Encoding, table: Table, rows: np.ndarray, y: np.ndarray, dropped: Sequence[str] = (), array: bool = False
) -> None:
    """From the training `rows` and their encoded targets `y`. No column of an `array` is taken for an identifier."""
    others = [name for name in table.names if name not in {target.name for target in encoding.targets}]
    wanted = array or len(set(others) - set(dropped)) == 1
    encoding.features = [
        Feature(name, "unused", "dropped") if name in dropped else fit_feature(table, name, rows, y, wanted)
        for name in others
    ]
    encoding.decimal_comma, encoding.decimal_point = "comma" in table.decimals_read, "point" in table.decimals_read
    if not encoding.used:
        raise InputError("No column is left to predict from. Check the separator, and that some column varies.")
    if 4 * len(table) * encoding.input_width > _MAX_INPUT_BYTES:
        raise InputError(
            f"{len(table):,} rows of {encoding.input_width:,} inputs pass the limit of 8 GiB. Drop columns or rows."
        )
