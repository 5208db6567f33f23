"""Opens whatever the user points at, as a table or as images, with its test part if it has one."""

import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pontryagin.data.images import (
    Images,
    Look,
    images_from_array,
    is_idx,
    is_image,
    read_idx_images,
    read_image_files,
)
from pontryagin.data.layout import Expected
from pontryagin.data.table import Spelling, Table
from pontryagin.data.table_files import read_table, table_from_frame
from pontryagin.errors import InputError

Data = Table | Images


class Source(NamedTuple):
    train: Data
    test: Data | None = None
    targets: tuple[str, ...] = ()  # Set where the format itself says which columns they are


def open_source(source: Any, spelling: Spelling, known: Expected | None = None, look: Look | None = None) -> Source:
    """`source` is a path, a data frame or an array. `known` and the images' `look` come from an earlier fit."""
    if not isinstance(source, str | Path):
        if not isinstance(source, pd.DataFrame | dict) and np.ndim(source) > 2:
            return Source(images_from_array(np.asarray(source)))
        if isinstance(source, pd.Series) or (isinstance(source, dict) and not any(map(np.ndim, source.values()))):
            source = [dict(source)]  # One row
        return Source(table_from_frame(pd.DataFrame(source), spelling))
    path = Path(source)
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    if path.is_dir():
        return _open_folder(path, look)
    if is_image(path):
        return Source(read_image_files(path, look))
    if is_idx(path):
        return Source(read_idx_images(path))
    if path.suffix.lower() == ".npz":
        return _open_arrays(path, spelling)
    return Source(read_table(path, spelling, known))


def _open_folder(path: Path, look: Look | None) -> Source:
    entries = {entry.name.lower(): entry for entry in sorted(path.iterdir())}
    if idx := [name for name, entry in entries.items() if is_idx(entry)]:
        tests = [name for name in idx if "t10k" in name or "test" in name]
        trains = [name for name in idx if name not in tests]
        return Source(*(read_idx_images(entries[names[0]]) for names in (trains, tests) if names))  # type: ignore[arg-type]
    if "train" not in entries or not entries["train"].is_dir():
        return Source(read_image_files(path, look))
    train = read_image_files(entries["train"], look)
    test = next((entries[name] for name in ("test", "val", "valid", "validation") if name in entries), None)
    return Source(train, read_image_files(test, Look(train.pixels.shape[1:], train.ranges)) if test else None)


def _open_arrays(path: Path, spelling: Spelling) -> Source:
    """Arrays x and y (or x_train, y_train, x_test and y_test); or else each array is one or more columns."""
    try:
        with np.load(path, allow_pickle=False) as file:
            arrays = {name: file[name] for name in file.files}
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error):
        raise InputError(f"{path} is damaged or holds Python objects. Save plain arrays with numpy.savez.") from None
    lower = {name.lower(): array for name, array in arrays.items()}

    def part(x: np.ndarray, y: np.ndarray | None) -> Data:
        return (
            images_from_array(x, y)
            if x.ndim > 2
            else _columns(path, {"x": x} | ({} if y is None else {"y": y}), spelling)
        )

    if "x_train" in lower:
        test = part(lower["x_test"], lower.get("y_test")) if "x_test" in lower else None
        train = part(lower["x_train"], lower.get("y_train"))
    elif "x" in lower and lower["x"].ndim > 1:
        train, test = part(lower["x"], lower.get("y")), None
    else:
        return Source(_columns(path, arrays, spelling))
    return Source(train, test, tuple(n for n in train.names if n[0] == "y") if isinstance(train, Table) else ())


def _columns(path: Path, arrays: dict[str, np.ndarray], spelling: Spelling) -> Table:
    if any(array.ndim not in (1, 2) for array in arrays.values()) or len({len(a) for a in arrays.values()}) != 1:
        shapes = ", ".join(f"{name} {array.shape}" for name, array in arrays.items())
        raise InputError(
            f"The arrays in {path} do not form a table ({shapes}). Save x and y with one row for each sample."
        )
    columns: dict[str, np.ndarray] = {}
    for name, array in arrays.items():
        matrix = array.reshape(len(array), -1) if len(array) else array.reshape(0, 1)
        columns |= {name if matrix.shape[1] == 1 else f"{name}{i}": column for i, column in enumerate(matrix.T)}
    return table_from_frame(pd.DataFrame(columns), spelling)
