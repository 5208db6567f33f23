"""Reads images from idx files, or from one folder for each class."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from pontryagin.data.contents import is_hidden, read_contents
from pontryagin.data.pictures import Ranges, depth_of, extent_of, in_eight_bits, open_picture, shared_ranges
from pontryagin.errors import InputError

MAX_SIDE = 48
_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm"}
_IDX_TYPES = {8: ">u1", 9: ">i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_MODES = {1: "L", 2: "LA", 3: "RGB"}


class Look(NamedTuple):
    """How an earlier fit read its image files."""

    shape: tuple[int, ...]  # (channels, height, width)
    ranges: Ranges


@dataclass
class Images:
    pixels: np.ndarray  # (count, channels, height, width)
    labels: np.ndarray | None = None
    files: list[str] | None = None
    ranges: Ranges = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.pixels)


def images_from_array(pixels: np.ndarray, labels: np.ndarray | None = None) -> Images:
    """Takes (count, height, width), with 1 to 4 channels second, last or absent."""
    if pixels.ndim == 3:
        pixels = pixels[:, None]
    elif pixels.ndim == 4 and pixels.shape[3] <= 4 < pixels.shape[1]:
        pixels = pixels.transpose(0, 3, 1, 2)
    if pixels.ndim != 4 or not pixels.size or pixels.dtype.kind not in "biuf" or not np.isfinite(pixels).all():
        raise InputError(f"An array of shape {pixels.shape} is no set of images. Give finite (count, height, width).")
    if labels is not None and labels.size != len(pixels):
        raise InputError(f"There are {len(pixels):,} images and {labels.size:,} labels. Give one label for each.")
    pixels = np.array(pixels, np.uint8 if pixels.dtype == np.uint8 else np.float32, order="C")
    return Images(pixels, None if labels is None else labels.ravel())


def is_idx(path: Path) -> bool:
    return (
        path.is_file()
        and not is_hidden(Path(path.name))
        and ("idx" in path.name.lower() or "ubyte" in path.name.lower())
        and "images" in path.name.lower()
    )


def read_idx(path: Path) -> np.ndarray:
    raw = read_contents(path).data
    try:
        shape = np.frombuffer(raw, ">u4", raw[3], 4).tolist()
        values = np.frombuffer(raw, _IDX_TYPES[raw[2]], math.prod(shape), 4 + 4 * len(shape))
    except (ValueError, LookupError, OverflowError):
        raise InputError(f"{path} is not a whole idx file. Download it again.") from None
    return values.reshape(shape)


def read_idx_images(path: Path) -> Images:
    """With the labels beside them, if there are any."""
    prefix = path.name.lower().split("images")[0] + "labels"
    labels = [
        other for other in sorted(path.parent.iterdir()) if other.is_file() and other.name.lower().startswith(prefix)
    ]
    return images_from_array(read_idx(path), read_idx(labels[0]) if labels else None)


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and path.is_file()


def _common_shape(paths: list[Path]) -> tuple[int, ...]:
    sizes, coloured = [], False
    for path in paths[:: max(1, len(paths) // 100)]:
        picture = open_picture(path)
        sizes.append(picture.size)
        coloured = coloured or bool(np.ptp(np.asarray(picture.convert("RGB").resize((16, 16))), axis=2).any())
    size = np.median(sizes, 0)
    width, height = np.maximum(1, np.round(size * min(1, MAX_SIDE / size.max()))).astype(int).tolist()
    return 3 if coloured else 1, height, width


def read_image_files(path: Path, look: Look | None) -> Images:
    """One image, or all below a folder, in order of name. An image's label is the name of its first subfolder."""
    root = path if path.is_dir() else path.parent
    found = sorted(path.rglob("*")) if path.is_dir() else [path]
    names = [name for file in found if is_image(file) and not is_hidden(name := file.relative_to(root))]
    if not names:
        raise InputError(
            f"{path} holds no images or idx files. Give a table file, or one folder of images for each class."
        )
    (channels, height, width), ranges = look or Look(_common_shape([root / name for name in names]), {})
    pixels = np.empty((len(names), channels, height, width), np.uint8)

    def store(place: int, picture: Image.Image) -> None:
        resized = in_eight_bits(picture, ranges).convert(_MODES.get(channels, "RGBA")).resize((width, height))
        pixels[place] = np.atleast_3d(np.asarray(resized)).transpose(2, 0, 1)

    # Deep pictures share one range, so that a darker one stays darker. They are read again once it is known.
    extents: dict[int, tuple[str, float, float]] = {}
    for place, name in enumerate(names):
        picture = open_picture(root / name)
        if depth_of(picture) in (None, *ranges):
            store(place, picture)
        else:
            extents[place] = extent_of(picture)
    ranges = ranges | shared_ranges(extents.values())
    for place in extents:
        store(place, open_picture(root / names[place]))
    labels = np.array([name.parts[0] if len(name.parts) > 1 else "" for name in names])
    return Images(pixels, labels, [name.as_posix() for name in names], ranges)
