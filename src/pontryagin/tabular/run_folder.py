"""A trained run on disk."""

import hashlib
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from pontryagin.data.encoding import Encoding
from pontryagin.data.table import Spelling
from pontryagin.errors import InputError
from pontryagin.files import errors_naming, finite_json, replaced_atomically
from pontryagin.models.networks import Architecture, Ensemble, count_outputs
from pontryagin.models.packed import float_size, load_packed, packed_bytes
from pontryagin.tabular.memory import is_out_of_memory
from pontryagin.tabular.run_record import HISTORY, RECORD, read_record, write_record
from pontryagin.tabular.saved_run import SavedRun
from pontryagin.tabular.uncertainty import Uncertainty
from pontryagin.training.run import History, Run

_WEIGHTS, _UNCERTAINTY, _CURVES = "weights.safetensors", "uncertainty.safetensors", "curves.png"
RUN_FILES = (RECORD, HISTORY, _CURVES, _WEIGHTS, _UNCERTAINTY)
REPORT = "report.html"


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _write(content: bytes, path: Path) -> str:
    """Returns the checksum."""
    with replaced_atomically(path) as file:
        file.write(content)
    return hashlib.sha256(content).hexdigest()


def write_run(run: SavedRun, folder: Path) -> None:
    """Also adds the weights' size to the run's summary."""
    weights = packed_bytes(run.model)
    run.summary["bytes"] = {"stored": len(weights), "as_float": float_size(run.model)}
    members = zip(run.architectures, run.model.members, run.model.shares.tolist(), strict=True)
    uncertainty = run.uncertainty and safetensors.torch.save(run.uncertainty.state_dict())
    record = {
        "summary": run.summary,
        "members": [{"architecture": asdict(a), "outputs": count_outputs(net), "shares": s} for a, net, s in members],
        "spelling": asdict(run.spelling),
        "encoding": run.encoding.as_json(),
        "calibrated": run.calibrated,
        "weights_sha256": _write(weights, folder / _WEIGHTS),
        "uncertainty_sha256": uncertainty and _write(uncertainty, folder / _UNCERTAINTY),
        "held_out_predictions": run.held_out_predictions,
    }
    if run.histories:
        with errors_naming(folder / _CURVES):
            Run(run.histories[0]).plot(folder / _CURVES)
    write_record(record, run.histories, folder)


def is_run(folder: Path) -> bool:
    return (folder / RECORD).is_file() and (folder / _WEIGHTS).is_file()


def _rebuilt(record: dict[str, Any], histories: list[History], folder: Path) -> SavedRun:
    encoding, spelling = Encoding.from_json(record["encoding"]), Spelling(**record["spelling"])
    # Version 1 has no checksum, and a default would stand in for a key that it has lost.
    for key, part in (("encoding", encoding), ("spelling", spelling)):
        if finite_json(asdict(part)) != record[key]:
            raise KeyError(key)
    members, shape = record["members"], tuple(encoding.image_shape or [encoding.input_width])
    architectures = [Architecture(**member["architecture"]) for member in members]
    with torch.random.fork_rng([]):
        networks = [own.build(shape, member["outputs"]) for own, member in zip(architectures, members, strict=True)]
    model = load_packed(Ensemble(networks, torch.tensor([m["shares"] for m in members])), folder / _WEIGHTS).eval()
    uncertainty = None
    if record["uncertainty_sha256"]:
        uncertainty = Uncertainty(math.prod(shape), sum(not target.classes for target in encoding.targets))
        uncertainty.load_state_dict(safetensors.torch.load((folder / _UNCERTAINTY).read_bytes()))
    rest = record["summary"], histories, record["held_out_predictions"], record["calibrated"]
    return SavedRun(model, architectures, uncertainty, encoding, spelling, *rest)


def load_run(folder: str | Path) -> SavedRun:
    """Open a folder that `pontryagin fit` or an estimator's `save` wrote.

    Args:
        folder: The one that holds `run.json`. Its files are checked against their checksums.
    """
    folder = Path(folder)
    if not (folder / RECORD).is_file():
        raise InputError(f"{folder} is not a run folder: it has no run.json. Give the folder that a fit wrote.")
    damaged = f"The run folder {folder} is damaged: {{}}. Restore it from a copy, or fit again."
    try:
        record, histories = read_record(folder)
        for name, checksum in ((_WEIGHTS, record["weights_sha256"]), (_UNCERTAINTY, record["uncertainty_sha256"])):
            if (checksum or name == _WEIGHTS) and _checksum(folder / name) != checksum:
                raise InputError(damaged.replace("{}", f"{name} does not match its checksum"))
        return _rebuilt(record, histories, folder)
    except InputError:
        raise
    except FileNotFoundError as error:
        raise InputError(damaged.replace("{}", f"{Path(error.filename).name} is missing")) from None
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        raise InputError(damaged.replace("{}", "run.json or history.json is not as it was written")) from error
