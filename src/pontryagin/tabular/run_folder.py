"""A trained run on disk: `run.json`, `weights.safetensors`, `history.json` and `curves.png`."""

import hashlib
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from pontryagin.data.encoding import Encoding
from pontryagin.data.images import Images
from pontryagin.data.problem import open_like
from pontryagin.data.table import Spelling
from pontryagin.errors import InputError
from pontryagin.files import errors_naming, finite_json, replaced_atomically
from pontryagin.models.networks import Architecture, Ensemble
from pontryagin.models.packed import load_packed
from pontryagin.tabular.memory import is_out_of_memory
from pontryagin.tabular.run_record import HISTORY, RECORD, read_record, write_record
from pontryagin.tabular.scores import outputs_of
from pontryagin.training.run import History, Run

_WEIGHTS, _CURVES = "weights.safetensors", "curves.png"
RUN_FILES = (RECORD, HISTORY, _CURVES, _WEIGHTS)
REPORT = "report.html"
_OTHER_FORMATS = {".xlsx", ".xls", ".parquet", ".npz", ".json", ".png", ".pdf", ".gz", ".bz2", ".xz", ".zip"}


@dataclass
class SavedRun:
    """A model with its preprocessing. `summary` holds the settings and scores, and `histories` one for each member."""

    model: Ensemble
    architecture: Architecture
    encoding: Encoding
    spelling: Spelling
    summary: dict[str, Any]
    histories: list[History]

    def data_paths(self, folder: Path) -> tuple[Path, Path | None]:
        """Where the fit found its data and its test data, for a run that is in `folder`."""
        source, test = (self.summary["data"][key] for key in ("path", "test"))
        return (folder.resolve() / source).resolve(), test and (folder.resolve() / test).resolve()

    def predict(self, data: Any, **spelling: Any) -> pd.DataFrame:
        """One row for each row of a file, folder, data frame or array, and one column for each target.

        Keywords say how the file is spelled where it cannot tell: `missing`, `decimal`, `dates` and `header`.
        """
        given = Spelling(**spelling)
        opened = open_like(data, self.encoding, replace(given, missing=(*self.spelling.missing, *given.missing)))
        predictions = self.encoding.decode(outputs_of(self.model, self.encoding.inputs(opened)))
        self.encoding.warn_of_unseen_categories(opened)
        if isinstance(opened, Images) and opened.files:
            predictions.insert(0, "file", opened.files)
        return predictions.set_axis(data.index) if isinstance(data, pd.DataFrame) else predictions


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_run(run: SavedRun, packed_weights: bytes, folder: Path) -> None:
    with replaced_atomically(folder / _WEIGHTS) as file:
        file.write(packed_weights)
    with errors_naming(folder / _CURVES):
        Run(run.histories[0]).plot(folder / _CURVES)
    record = {
        "summary": run.summary,
        "architecture": asdict(run.architecture),
        "members": len(run.model.members),
        "spelling": asdict(run.spelling),
        "encoding": run.encoding.as_json(),
        "weights_sha256": hashlib.sha256(packed_weights).hexdigest(),
    }
    write_record(record, run.histories, folder)


def is_run(folder: Path) -> bool:
    return (folder / RECORD).is_file() and (folder / _WEIGHTS).is_file()


def load_run(folder: str | Path) -> SavedRun:
    """Open a folder that `pontryagin fit` wrote."""
    folder = Path(folder)
    if not (folder / RECORD).is_file():
        raise InputError(
            f"{folder} is not a run folder: it has no run.json. Give the folder that `pontryagin fit -o` wrote."
        )
    damaged = f"The run folder {folder} is damaged: {{}}. Restore it from a copy, or fit again."
    try:
        record, histories = read_record(folder)
        if _checksum(folder / _WEIGHTS) != record["weights_sha256"]:
            raise InputError(damaged.replace("{}", f"{_WEIGHTS} does not match its checksum"))
        encoding, architecture = Encoding.from_json(record["encoding"]), Architecture(**record["architecture"])
        spelling = Spelling(**record["spelling"])
        # Version 1 has no checksum, and a default would stand in for a key that it has lost.
        for key, part in (("encoding", encoding), ("architecture", architecture), ("spelling", spelling)):
            if finite_json(asdict(part)) != record[key]:
                raise KeyError(key)
        shape, outputs = tuple(encoding.image_shape or [encoding.input_width]), sum(t.width for t in encoding.targets)
        model = Ensemble([architecture.build(shape, outputs) for _ in range(record["members"])])
        load_packed(model, folder / _WEIGHTS)
        return SavedRun(model.eval(), architecture, encoding, spelling, record["summary"], histories)
    except InputError:
        raise
    except FileNotFoundError as error:
        raise InputError(damaged.replace("{}", f"{Path(error.filename).name} is missing")) from None
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        raise InputError(damaged.replace("{}", "run.json or history.json is not as it was written")) from error


def check_output(output: Path, suffix: str, folder: Path, data: Path | None, overwrite: bool) -> None:
    """Refuse a name that promises another format, replaces a file unasked, or is the run's or its data's."""
    kept = [*(folder / name for name in RUN_FILES), *load_run(folder).data_paths(folder), data]
    if output.is_dir() or any(path and path.is_file() and output.exists() and output.samefile(path) for path in kept):
        raise InputError(f"{output} is a folder, the data or a part of the run. Choose another -o.")
    if output.suffix.lower() in _OTHER_FORMATS:
        raise InputError(f"{output} would not be what its name says. Choose an -o that ends in {suffix}.")
    if output.is_file() and output.stat().st_size and not overwrite:  # A shell's `>` and mktemp leave an empty file.
        raise InputError(f"{output} exists. Choose another -o, or pass --overwrite.")
