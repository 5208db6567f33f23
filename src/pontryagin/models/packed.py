"""A model's weights in one safetensors file, with the constrained ones packed."""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from pontryagin.control.layers import AffineLayer
from pontryagin.control.tensors import storable
from pontryagin.files import replaced_atomically
from pontryagin.maximisers.sets import Binary, Box, Integer, Sparse, Ternary, WeightSet
from pontryagin.models import bits
from pontryagin.models.constraints import (
    Model,
    attach,
    codes_in,
    codes_of,
    constrainable_layers,
    constrained_layers,
    scale_of,
    set_of,
    stored_scale,
    write_codes,
)

FORMAT = "pontryagin-packed"
PACKED_VERSION = 3
_KNOWN_SETS: dict[str, Any] = {kind.__name__: kind for kind in (Binary, Ternary, Integer, Sparse, Box)}


def _named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The model's state, less its scales, with each shared tensor under its first name."""
    seen = {id(stored_scale(layer)) for layer, kind in constrained_layers(model).items() if kind.scaled}
    named, model = {}, model.module if isinstance(model, DistributedDataParallel) else model
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not isinstance(tensor, Tensor):
            raise ValueError(f"A packed file holds tensors only, and the model's {name} is not one.")
        if id(tensor) not in seen:
            seen.add(id(tensor))
            named[name.replace("_orig_mod.", "")] = tensor  # torch.compile adds that.
    return named


def _stored(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: storable(tensor) for name, tensor in tensors.items()}


def _checksum(tensors: dict[str, Tensor], packed: dict[str, Any]) -> str:
    described = [[name, str(t.dtype), t.shape] for name, t in sorted(tensors.items())]
    total = zlib.crc32(json.dumps([described, packed]).encode())
    for name in sorted(tensors):
        total = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy(), total)  # type: ignore[arg-type]
    return f"{total:08x}"


def _version_needed(layer: AffineLayer) -> int:
    """A file is written in the oldest version that can hold it, which the most releases read."""
    return 3 if layer.holder else 2 if type(set_of(layer)) is Integer else 1


def packed_bytes(model: nn.Module) -> bytes:
    layers: dict[Tensor, AffineLayer] = {layer.weight: layer for layer in constrained_layers(model)}
    tensors, packed = {}, {}
    for name, tensor in _named_tensors(model).items():
        if (layer := layers.get(tensor)) is None or (weight_set := set_of(layer)) is None:
            tensors[name] = tensor
            continue
        scale = scale_of(layer) if weight_set.scaled else None
        if (codes := codes_in(weight_set, layer.as_matrices(tensor.detach()), scale)) is None:
            raise ValueError(f"{name} has left {weight_set}, by a cast or another optimizer. Call constrain again.")
        parts = bits.encode(codes.cpu().flatten()) | ({} if scale is None else {"scale": scale.flatten()})
        tensors |= {f"{name}:{part}": value for part, value in parts.items()}
        known = type(weight_set) in _KNOWN_SETS.values()
        described = [type(weight_set).__name__, *(str(float(x)) for x in astuple(weight_set))] if known else None  # type: ignore[call-overload]
        packed[name] = {"shape": tensor.shape, "set": described}
    tensors = _stored(tensors)
    version = max(map(_version_needed, layers.values()), default=1)
    header = {"version": version, "crc32": _checksum(tensors, packed), "packed": packed}
    return safetensors.torch.save(tensors, {FORMAT: json.dumps(header, separators=(",", ":"))})


def float_size(model: nn.Module) -> int:
    """The bytes of a safetensors file with nothing packed."""
    return len(safetensors.torch.save(_stored(_named_tensors(model))))


def save_packed(model: nn.Module, path: str | Path) -> None:
    """Write the model's whole state: one bit for a binary weight, two at most for a ternary one, less for a zero.

    Args:
        model: The network. Its constrained weights must still be in their sets.
        path: The safetensors file to write. One that exists is replaced atomically.
    """
    content = packed_bytes(model)
    with replaced_atomically(Path(path)) as file:
        file.write(content)


class _Packed(NamedTuple):
    """A constrained weight as the file has it."""

    shape: tuple[int, ...]
    weight_set: WeightSet | None  # None for a user's own
    parts: bits.Parts


@contextmanager
def _damage_reported(path: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, IndexError, TypeError, RuntimeError, json.JSONDecodeError, zlib.error) as error:
        raise ValueError(f"{path} is damaged: its header does not describe its contents.") from error


def _read(path: Path) -> tuple[dict[str, Tensor], dict[str, _Packed]]:
    """The free tensors and the packed ones, by name."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            # Copied, since a tensor that maps the file would keep Windows from replacing it.
            metadata, tensors = file.metadata() or {}, {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is cut off, or is not a file of packed weights ({error}).") from None
    if FORMAT not in metadata:
        return tensors, {}
    with _damage_reported(path):
        header = json.loads(metadata[FORMAT])
        if header["version"] > PACKED_VERSION:
            raise ValueError(f"{path} has packed format {header['version']}. Upgrade pontryagin to load it.")
        if header["crc32"] != _checksum(tensors, header["packed"]):
            raise ValueError(f"{path} is damaged: it does not match its checksum.")
        packed = {name: _described(entry) for name, entry in header["packed"].items()}
    for key in list(tensors):
        name, _, part = key.rpartition(":")
        if name in packed:
            packed[name].parts[part] = tensors.pop(key)
    return tensors, packed


def _described(entry: dict[str, Any]) -> _Packed:
    kind, *arguments = entry["set"] or [None]
    return _Packed(tuple(entry["shape"]), kind and _KNOWN_SETS[kind](*map(float, arguments)), {})


def _check_same_model(path: Path, stored: dict[str, tuple[int, ...]], own: dict[str, Tensor]) -> None:
    for name in own | stored:
        there, here = stored.get(name, "missing"), tuple(own[name].shape) if name in own else "missing"
        if there != here:
            raise ValueError(f"{path} is from another model: {name} is {there} in the file, and {here} in this one.")


def _unpacked(layer: AffineLayer, parts: bits.Parts) -> tuple[Tensor, Tensor | None]:
    """The weight as (groups, outputs, inputs), and its scales."""
    weights = bits.decode(parts, layer.weight.numel()).view(layer.groups, layer.outputs, -1)
    if (scale := parts.get("scale")) is not None:
        scale = scale.view(layer.groups, layer.outputs, 1)
    return weights if scale is None else weights * scale, scale


def _checked_scale(
    path: Path, name: str, weight_set: WeightSet, weights: Tensor, scale: Tensor | None
) -> Tensor | None:
    """The scale that the set needs, once the weights are known to lie in it."""
    scale = scale if weight_set.scaled else None
    if (weight_set.scaled and scale is None) or codes_in(weight_set, weights, scale) is None:
        raise ValueError(f"{path} is from another model: its {name} is not in this one's {weight_set}.")
    return scale


@torch.no_grad()
def load_packed(model: Model, path: str | Path) -> Model:
    """Load a packed or a plain safetensors file, and return the model. After an error the model is as it was.

    A free layer takes the set that it was saved with, unless that is your own. A constrained one keeps its set.

    Args:
        model: A network whose tensors have the names and shapes of those saved. It is changed in place.
        path: The file to read.
    """
    path, own = Path(path), _named_tensors(model)
    layers: dict[Tensor, AffineLayer] = {layer.weight: layer for layer in constrainable_layers(model)}
    tensors, packed = _read(path)
    _check_same_model(path, {name: tuple(stored.shape) for name, stored in (tensors | packed).items()}, own)
    sets: list[tuple[AffineLayer, WeightSet, Tensor | None]] = []
    for name, tensor in own.items():
        if (layer := layers.get(tensor)) is None:
            if name in packed:
                raise ValueError(f"{path} is from another model: {name} is not a layer's weight in this one.")
            continue
        weight_set, scale = set_of(layer), None
        if name in packed:
            with _damage_reported(path):
                weights, scale = _unpacked(layer, packed[name].parts)
            tensors[name], weight_set = layer.as_weight(weights), weight_set or packed[name].weight_set
        if weight_set:
            scale = _checked_scale(path, name, weight_set, layer.as_matrices(tensors[name]), scale)
            sets.append((layer, weight_set, scale))
    for name, tensor in own.items():
        tensor.copy_(tensors[name])
    for layer, weight_set, scale in sets:
        attach(layer, weight_set, scale)
        # A cast to another precision can round a weight out of its set.
        write_codes(layer, weight_set, weight_set.nearest(codes_of(layer, weight_set)))
    return model
