"""Image files are read as a viewer shows them."""

import numpy as np
import pytest
from PIL import Image
from PIL.ExifTags import Base as Tag

from pontryagin.data.problem import Reading, load_problem, open_like
from pontryagin.data.sources import open_source
from pontryagin.data.table import Spelling

SHADES = np.linspace(0, 255, 48).round().astype(np.uint8).reshape(6, 8)
SHARES = SHADES / 255


def read(path):
    return open_source(path, Spelling()).train


def tiff(values, **tags):
    return lambda path: Image.fromarray(values).save(path, tiffinfo={Tag[name]: tag for name, tag in tags.items()})


TIFFS = {
    "floats to 1": tiff(SHARES.astype(np.float32)),
    "floats to 255": tiff(SHADES.astype(np.float32)),
    "floats with a gap": tiff(np.where(SHADES, SHARES, np.nan).astype(np.float32)),
    "signed floats": tiff((2 * SHARES - 1).astype(np.float32)),
    "12 bits": tiff((4095 * SHARES).astype(np.uint16)),
    "16 bits": tiff((65535 * SHARES).astype(np.uint16)),
    "16 bits, big-endian": tiff((65535 * SHARES).astype(">u2")),
    "signed 8 bits": tiff((SHADES.astype(int) - 128).astype(np.int8).view(np.uint8), SampleFormat=2),
    "signed 16 bits": tiff((4000 * SHARES - 1000).astype(np.int16).view(np.uint16), SampleFormat=2),
    "signed 32 bits": tiff((2e6 * SHARES - 1e6).astype(np.int32)),
    "rotated": tiff(np.rot90(SHADES), Orientation=6),
    "rotated, 16 bits": tiff(np.rot90(65535 * SHARES).astype(np.uint16), Orientation=6),
}


@pytest.mark.parametrize("kind", TIFFS)
def test_tiffs(kind, tmp_path):
    TIFFS[kind](tmp_path / "a.tif")
    np.testing.assert_allclose(read(tmp_path / "a.tif").pixels[0, 0].astype(int), SHADES, atol=1)


def test_a_darker_picture_stays_darker_also_alone(tmp_path):
    for label, white in (("bright", 4095), ("dark", 1000)):
        (tmp_path / label).mkdir()
        for number in range(5):
            tiff((white * SHARES).astype(np.uint16))(tmp_path / label / f"{number}.tif")
    problem = load_problem(tmp_path, Reading(), seed=0)
    assert set(problem.train.x.max((1, 2, 3))) == {255, 62}
    assert open_like(tmp_path / "dark" / "0.tif", problem.encoding, Spelling()).pixels.max() == 62


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
@pytest.mark.parametrize("ink", [0, 255])
def test_a_drawing_on_a_transparent_ground(ink, mode, tmp_path):
    Image.fromarray(np.dstack([np.full_like(SHADES, ink), SHADES])).convert(mode).save(tmp_path / "a.png")
    np.testing.assert_array_equal(read(tmp_path / "a.png").pixels[0, 0], SHADES if ink else 255 - SHADES)


def test_hidden_files_are_left_out(tmp_path):
    for folder in ("cat", ".thumbnails", "__MACOSX"):
        (tmp_path / folder).mkdir()
        Image.fromarray(SHADES).save(tmp_path / folder / "a.png")
    for name in ("cat/._a.png", "._train-images-idx3-ubyte"):
        (tmp_path / name).write_bytes(b"\0\5\x16\7")
    assert read(tmp_path).files == ["cat/a.png"]
