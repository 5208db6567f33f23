"""Nested state as one safetensors file: its tensors as they are, and the rest as JSON."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from pontryagin.control.tensors import storable
from pontryagin.errors import InputError
from pontryagin.files import replaced_atomically

CHECKPOINT_VERSION = 1


def save_checkpoint(state: Any, path: Path) -> None:
    tensors: dict[str, Tensor] = {}

    def encode(value: Any) -> Any:
        if isinstance(value, Tensor):
            tensors[key := str(len(tensors))] = storable(value)
            return {"tensor": key}
        if isinstance(value, dict):
            return {"dict": [[key, encode(item)] for key, item in value.items()]}
        if isinstance(value, tuple):
            return {"tuple": list(map(encode, value))}
        return list(map(encode, value)) if isinstance(value, list) else value

    tree = json.dumps({"version": CHECKPOINT_VERSION, "state": encode(state)})
    tensors["tree"] = torch.frombuffer(bytearray(tree, "utf-8"), dtype=torch.uint8)
    with replaced_atomically(path) as file:
        file.write(safetensors.torch.save(tensors))


def _decoded(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, list):
        return [_decoded(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    if "tensor" in value:
        return tensors[value["tensor"]].clone()
    if "tuple" in value:
        return tuple(_decoded(value["tuple"], tensors))
    return {key: _decoded(item, tensors) for key, item in value["dict"]}


def load_checkpoint(path: Path) -> Any:
    """The result shares nothing with the file: Windows cannot replace one while any tensor maps it."""
    try:
        tensors = safetensors.torch.load_file(path)
        tree = json.loads(tensors["tree"].numpy().tobytes())
    except (safetensors.SafetensorError, KeyError, ValueError):
        raise InputError(f"{path} is not a whole checkpoint. Delete it to start that fit afresh.") from None
    if tree["version"] > CHECKPOINT_VERSION:
        raise InputError(f"{path} has format {tree['version']}. Upgrade pontryagin to resume it.")
    return _decoded(tree["state"], tensors)
