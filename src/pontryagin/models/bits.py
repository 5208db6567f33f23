"""A vector of codes in few bytes: a table of levels with an index for each entry, and a mask if many are zero."""

import zlib

import torch
import torch.nn.functional as F
from torch import Tensor

_MOST_LEVELS = 256
Parts = dict[str, Tensor]


def _pack_bits(bits: Tensor) -> Tensor:
    """Eight bits to a byte along the last dimension, lowest first."""
    octets = F.pad(bits.to(torch.uint8), (0, -bits.shape[-1] % 8)).unflatten(-1, (-1, 8))
    return (octets << torch.arange(8, dtype=torch.uint8, device="cpu")).sum(-1, dtype=torch.uint8)


def _unpack_bits(packed: Tensor, count: int) -> Tensor:
    if packed.shape[-1] != -(-count // 8):
        raise IndexError(f"{packed.shape[-1]} bytes do not hold {count} bits.")
    return (packed[..., None] >> torch.arange(8, dtype=torch.uint8, device="cpu") & 1).flatten(-2)[..., :count]


def _smallest(*forms: Parts) -> Parts:
    return min(forms, key=lambda parts: sum(part.nbytes for part in parts.values()))


def _encode_values(values: Tensor) -> Parts:
    levels = values.unique()
    if not 0 < len(levels) <= _MOST_LEVELS:
        return {"values": values}
    places = torch.arange(max(1, (len(levels) - 1).bit_length()), dtype=torch.uint8, device="cpu")
    planes = torch.searchsorted(levels, values).to(torch.uint8) >> places[:, None] & 1
    return _smallest({"values": values}, {"levels": levels, "planes": _pack_bits(planes)})


def encode(codes: Tensor) -> Parts:
    """The smallest of the forms that `decode` reads."""
    kept = codes != 0
    if kept.all():
        return _encode_values(codes)
    mask = torch.frombuffer(bytearray(zlib.compress(_pack_bits(kept).numpy().tobytes())), dtype=torch.uint8)
    return _smallest(_encode_values(codes), {"mask": mask, **_encode_values(codes[kept])})


def _decode_values(parts: Parts, count: int) -> Tensor:
    if "values" in parts:
        return parts["values"].view(count)
    places = torch.arange(len(parts["planes"]), dtype=torch.uint8, device="cpu")
    return parts["levels"][(_unpack_bits(parts["planes"], count) << places[:, None]).sum(0)]


def decode(parts: Parts, count: int) -> Tensor:
    if "mask" not in parts:
        return _decode_values(parts, count)
    mask = zlib.decompressobj().decompress(parts["mask"].numpy().tobytes(), -(-count // 8))
    if not mask:
        raise IndexError("The mask is empty.")
    kept = _unpack_bits(torch.frombuffer(bytearray(mask), dtype=torch.uint8), count).bool()
    values = _decode_values(parts, int(kept.sum()))
    return values.new_zeros(count).masked_scatter_(kept, values)
