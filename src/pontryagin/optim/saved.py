"""The versioned part of an optimizer's `state_dict`."""

from typing import Any

STATE_VERSION = 1
KEY = "pontryagin"


def with_progress(state_dict: dict[str, Any], method: str, progress: dict[str, Any]) -> dict[str, Any]:
    """Adds what belongs to the run rather than to one parameter. `progress` holds plain numbers and lists only."""
    return {**state_dict, KEY: {"version": STATE_VERSION, "method": method, **progress}}


def progress_of(state_dict: dict[str, Any], method: str, newest: int = STATE_VERSION) -> dict[str, Any]:
    progress = state_dict.get(KEY, {})
    if progress.get("method") != method:
        raise ValueError(f"This state was not saved by {method}. Load the model's weights only, and start afresh.")
    if progress["version"] > newest:
        raise ValueError(f"This optimizer state has format {progress['version']}. Upgrade pontryagin to load it.")
    return progress
