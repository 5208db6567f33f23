"""The JSON files of a run folder: their version, their checksum, and what an older version lacks."""

import hashlib
import json
from pathlib import Path
from typing import Any

from pontryagin.errors import InputError
from pontryagin.files import finite_json, write_json
from pontryagin.training.run import History

FORMAT = "pontryagin-run"
RUN_VERSION = 4
RECORD, HISTORY = "run.json", "history.json"
_SUMMARY_KEYS = {"data", "recipe", "fingerprint", "chosen", "members", "scores", "bytes", "seconds"}
_DATA_KEYS = {"path", "test", "sha256", "targets", "drop", "task"}


def _checksum(record: dict[str, Any], histories: list[History]) -> str:
    """Of the values, so that other line ends or indents do no harm."""
    values = finite_json([{key: value for key, value in record.items() if key != "sha256"}, histories])
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def write_record(contents: dict[str, Any], histories: list[History], folder: Path) -> None:
    record = {"format": FORMAT, "version": RUN_VERSION, **contents}
    write_json(histories, folder / HISTORY, indent=None)
    write_json(record | {"sha256": _checksum(record, histories)}, folder / RECORD)


def read_record(folder: Path) -> tuple[dict[str, Any], list[History]]:
    """In the current version's form. Damage raises whichever built-in error it runs into."""
    record = json.loads((folder / RECORD).read_bytes())
    if record["format"] == FORMAT and record["version"] > RUN_VERSION:
        raise InputError(f"The run in {folder} has format {record['version']}. Upgrade pontryagin to open it.")
    histories = json.loads((folder / HISTORY).read_bytes())
    if record["version"] == 1 and "sha256" not in record:
        _migrate_version_1(record)
    elif record["sha256"] != _checksum(record, histories):
        raise ValueError("The record does not match its checksum.")
    if record["version"] < 3:
        _migrate_version_2(record)
    if record["version"] < 4:  # They noted only a decimal comma.
        record["encoding"]["decimal_point"] = record["spelling"]["decimal"] == "point"
    return record, histories


def _migrate_version_1(record: dict[str, Any]) -> None:
    """Version 1 had no checksum and no units. It held inputs to 10,000 deviations, and fixed the range of pixels."""
    summary, encoding = record["summary"], record["encoding"]
    if _SUMMARY_KEYS - summary.keys() or _DATA_KEYS - summary["data"].keys() or "seed" not in summary["recipe"]:
        raise ValueError("The summary lacks a key.")
    for feature in encoding["features"]:
        mean, furthest = feature["mean"], 1e4 * feature["scale"]
        feature |= {"low": mean - furthest, "high": mean + furthest, "margin": 0.0, "flags_wild": False}
        feature |= {"unit": "", "of_times": feature["kind"] == "date" and 0 <= mean < 1}
    for target in encoding["targets"]:
        target["unit"] = ""
    encoding["pixel_ranges"] = {"whole": [0, 65535], "float": [0, 255]}


def _migrate_version_2(record: dict[str, Any]) -> None:
    """Version 2 averaged networks of one architecture, had no calibration, and never learnt from held-out rows."""
    outputs, count = sum(len(target["classes"]) or 1 for target in record["encoding"]["targets"]), record["members"]
    record["members"] = [{"architecture": record["architecture"], "outputs": outputs, "shares": [1 / count] * outputs}]
    record["members"] *= count
    record |= {"calibrated": False, "uncertainty_sha256": None, "held_out_predictions": None}
    record["spelling"]["encoding"] = None
    record["summary"]["chosen"] = f"{count} × {record['summary']['chosen']}"
