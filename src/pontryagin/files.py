"""Writing a file so that a crash leaves either the old one or the whole new one."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO


@contextmanager
def errors_naming(path: Path | str) -> Iterator[None]:
    """A failed read or write, as on a full disk, does not say which file it was."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(path)
        raise


@contextmanager
def replaced_atomically(path: Path) -> Iterator[BinaryIO]:
    if path.exists() and not path.is_file():  # A pipe or a device is written to, not replaced.
        with errors_naming(path), path.open("wb") as file:
            yield file
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with errors_naming(path), unfinished.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def finite_json(value: Any) -> Any:
    """JSON has no NaN or infinity; they become null."""
    if isinstance(value, dict):
        return {key: finite_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(finite_json, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_json(value: Any, path: Path, indent: int | None = 1) -> None:
    with replaced_atomically(path) as file:
        file.write(json.dumps(finite_json(value), indent=indent).encode() + b"\n")
