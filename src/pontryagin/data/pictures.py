"""One image file as the picture that a viewer shows: upright, opaque, and in eight bits."""

import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import PHOTOMETRIC_INTERPRETATION, SAMPLEFORMAT

from pontryagin.errors import InputError

Ranges = dict[str, list[float]]  # For "whole" and for "float" pixels, the values that are black and white
_WHITE_IS_ZERO, _SIGNED = 0, 2
_NEARLY_WHITE = 235


def open_picture(path: Path) -> Image.Image:
    """Pixels of more than eight bits stay as they are, for `in_eight_bits`."""
    try:
        # Given a name, Pillow maps an uncompressed TIFF into memory, and garbles one that is rotated.
        with path.open("rb") as file, Image.open(file) as stored:
            picture, tags = ImageOps.exif_transpose(stored), dict(getattr(stored, "tag_v2", {}))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        raise InputError(f"{path} cannot be read as an image. Remove or replace it.") from None
    if picture.mode == "L" and tags.get(SAMPLEFORMAT) == (_SIGNED,):  # Pillow takes these bytes as unsigned.
        return Image.fromarray(np.asarray(picture).view(np.int8).astype(np.int32))
    if depth_of(picture):
        picture.info["inverted"] = tags.get(PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO  # Pillow inverts bytes only.
        return picture
    return _on_a_ground(picture.convert("RGBA")) if picture.has_transparency_data else picture


def _on_a_ground(picture: Image.Image) -> Image.Image:
    """White, unless all that is drawn is white too."""
    shade, opacity = np.moveaxis(np.asarray(picture.convert("LA")), 2, 0)
    drawn = shade[opacity > opacity.max() // 2]
    ground = "black" if len(drawn) and drawn.min() >= _NEARLY_WHITE else "white"
    return Image.alpha_composite(Image.new("RGBA", picture.size, ground), picture)


def depth_of(picture: Image.Image) -> str | None:
    """A key of `Ranges`, or None for a picture in eight bits."""
    return {"I": "whole", "F": "float"}.get(picture.mode[0])


def extent_of(picture: Image.Image) -> tuple[str, float, float]:
    """A deep picture's depth, and its least and greatest values, taking in 0."""
    values = np.asarray(picture)
    finite = values[np.isfinite(values)]
    return depth_of(picture) or "", float(finite.min(initial=0)), float(finite.max(initial=0))


def shared_ranges(extents: Iterable[tuple[str, float, float]]) -> Ranges:
    """The range that holds all of the pictures: for whole numbers from 0, that of the bits which they use."""
    ranges: Ranges = {}
    for depth, low, high in extents:
        black, white = ranges.get(depth, (0, 0))
        ranges[depth] = [min(black, low), max(white, high)]
    for depth, (black, white) in ranges.items():
        if black == 0 and depth == "whole":
            ranges[depth] = [0, 2 ** max(8, math.ceil(math.log2(white + 1))) - 1]
        elif black == 0 and (white == 0 or 0.5 < white <= 1):
            ranges[depth] = [0, 1]
    return ranges


def in_eight_bits(picture: Image.Image, ranges: Ranges) -> Image.Image:
    if (depth := depth_of(picture)) is None:
        return picture
    black, white = ranges[depth]
    # The small term keeps a level that was stored as float32 from rounding down to the one below.
    levels = np.nan_to_num((np.asarray(picture, np.float64) - black) * 255 / (white - black) + 1e-4).clip(0, 255)
    shades = levels.astype(np.uint8)
    return Image.fromarray(~shades if picture.info.get("inverted") else shades)
