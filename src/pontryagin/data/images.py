"""Reads images from idx files, or from one folder for each class."""

import gzip
import math
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from pontryagin.errors import InputError

MAX_SIDE = 48
_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm"}
_IDX_TYPES = {8: ">u1", 9: ">i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
Shape = tuple[int, int, int]


@dataclass
class Images:
    pixels: np.ndarray  # (count, channels, height, width)
    labels: np.ndarray | None = None
    files: list[str] | None = None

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
        and ("idx" in path.name.lower() or "ubyte" in path.name.lower())
        and "images" in path.name.lower()
    )


def read_idx(path: Path) -> np.ndarray:
    try:
        raw = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
        shape = np.frombuffer(raw, ">u4", raw[3], 4).tolist()
        values = np.frombuffer(raw, _IDX_TYPES[raw[2]], math.prod(shape), 4 + 4 * len(shape))
    except (gzip.BadGzipFile, EOFError, zlib.error, ValueError, LookupError, OverflowError):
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


def _open(path: Path) -> Image.Image:
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        raise InputError(f"{path} cannot be read as an image. Remove or replace it.") from None
    if image.mode.startswith("I"):  # Converting 16 bits would clip them.
        return Image.fromarray((np.asarray(image) // 257).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def _common_shape(paths: list[Path]) -> Shape:
    sizes, coloured = [], False
    for path in paths[:: max(1, len(paths) // 100)]:
        image = _open(path)
        sizes.append(image.size)
        coloured = coloured or bool(np.ptp(np.asarray(image.convert("RGB").resize((16, 16))), axis=2).any())
    size = np.median(sizes, 0)
    width, height = np.maximum(1, np.round(size * min(1, MAX_SIDE / size.max()))).astype(int).tolist()
    return 3 if coloured else 1, height, width


def read_image_files(path: Path, shape: Shape | None) -> Images:
    """One image, or all below a folder, in order of name. An image's label is the name of its first subfolder."""
    root = path if path.is_dir() else path.parent
    found = sorted(path.rglob("*")) if path.is_dir() else [path]
    names = [file.relative_to(root) for file in found if is_image(file)]
    names = [name for name in names if not any(part.startswith((".", "__MACOSX")) for part in name.parts)]
    if not names:
        raise InputError(
            f"{path} holds no images or idx files. Give a table file, or one folder of images for each class."
        )
    channels, height, width = shape or _common_shape([root / name for name in names])
    pixels = np.empty((len(names), channels, height, width), np.uint8)
    for slot, name in zip(pixels, names, strict=True):
        image = _open(root / name).convert({1: "L", 2: "LA", 3: "RGB"}.get(channels, "RGBA")).resize((width, height))
        slot[:] = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
    labels = np.array([name.parts[0] if len(name.parts) > 1 else "" for name in names])
    return Images(pixels, labels, [name.as_posix() for name in names])
