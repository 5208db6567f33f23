"""A trained run on disk: `run.json`, `weights.safetensors`, `history.json` and `curves.png`."""

import hashlib
import json
import warnings
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from pontryagin.data.encoding import Encoding
from pontryagin.data.images import Images
from pontryagin.data.problem import open_like
from pontryagin.data.table import Spelling
from pontryagin.errors import InputError
from pontryagin.files import write_json
from pontryagin.models.networks import Architecture, Ensemble
from pontryagin.models.packed import load_packed, save_packed
from pontryagin.tabular.scores import outputs_of
from pontryagin.training.run import History, Run

FORMAT = "pontryagin-run"
RUN_VERSION = 1
_WEIGHTS = "weights.safetensors"
RUN_FILES = ("run.json", "history.json", "curves.png", _WEIGHTS)
REPORT = "report.html"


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
        for message in self.encoding.unseen_categories(opened):
            warnings.warn(message, stacklevel=2)
        predictions = self.encoding.decode(outputs_of(self.model, self.encoding.inputs(opened)))
        if isinstance(opened, Images) and opened.files:
            predictions.insert(0, "file", opened.files)
        return predictions.set_axis(data.index) if isinstance(data, pd.DataFrame) else predictions


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_run(run: SavedRun, folder: Path) -> None:
    save_packed(run.model, folder / _WEIGHTS)
    write_json(run.histories, folder / "history.json", indent=None)
    Run(run.histories[0]).plot(folder / "curves.png")
    record = {
        "format": FORMAT,
        "version": RUN_VERSION,
        "summary": run.summary,
        "architecture": asdict(run.architecture),
        "members": len(run.model.members),
        "spelling": asdict(run.spelling),
        "encoding": run.encoding.as_json(),
        "weights_sha256": _checksum(folder / _WEIGHTS),
    }
    write_json(record, folder / "run.json")


def is_run(folder: Path) -> bool:
    return (folder / "run.json").is_file() and (folder / _WEIGHTS).is_file()


def load_run(folder: str | Path) -> SavedRun:
    """Open a folder that `pontryagin fit` wrote."""
    folder = Path(folder)
    if not (folder / "run.json").is_file():
        raise InputError(
            f"{folder} is not a run folder: it has no run.json. Give the folder that `pontryagin fit -o` wrote."
        )
    damaged = f"The run folder {folder} is damaged: {{}}. Restore it from a copy, or fit again."
    try:
        record = json.loads((folder / "run.json").read_bytes())
        if record["format"] == FORMAT and record["version"] > RUN_VERSION:
            raise InputError(f"The run in {folder} has format {record['version']}. Upgrade pontryagin to open it.")
        if _checksum(folder / _WEIGHTS) != record["weights_sha256"]:
            raise InputError(damaged.replace("{}", f"{_WEIGHTS} does not match its checksum"))
        encoding, architecture = Encoding.from_json(record["encoding"]), Architecture(**record["architecture"])
        shape, outputs = tuple(encoding.image_shape or [encoding.input_width]), sum(t.width for t in encoding.targets)
        model = Ensemble([architecture.build(shape, outputs) for _ in range(record["members"])])
        load_packed(model, folder / _WEIGHTS)
        spelling = Spelling(**record["spelling"])
        histories = json.loads((folder / "history.json").read_bytes())
        return SavedRun(model.eval(), architecture, encoding, spelling, record["summary"], histories)
    except InputError:
        raise
    except FileNotFoundError as error:
        raise InputError(damaged.replace("{}", f"{Path(error.filename).name} is missing")) from None
    except (ValueError, KeyError, TypeError, RuntimeError) as error:
        raise InputError(damaged.replace("{}", "run.json or history.json is not as it was written")) from error


def check_output(output: Path, suffix: str, folder: Path, data: Path | None) -> None:
    """Refuse a name that would destroy a part of the run or its data, or that promises another format."""
    kept = [*(folder / name for name in RUN_FILES), *load_run(folder).data_paths(folder), data]
    if output.is_dir() or any(path and path.is_file() and output.exists() and output.samefile(path) for path in kept):
        raise InputError(f"{output} is a folder, the data or a part of the run. Choose another -o.")
    if output.suffix.lower() in (".xlsx", ".xls", ".parquet", ".npz", ".json", ".png", ".pdf"):
        raise InputError(f"{output} would not be what its name says. Choose an -o that ends in {suffix}.")
