"""How the two sides of a weight are cut into diagonal blocks."""

from typing import NamedTuple

from pontryagin.control.layers import AffineLayer

DIAGONAL_ABOVE = 8192
_SMALLEST_LIMIT = 128
_LARGEST_LIMIT = 640
_NARROW = 32


class Side(NamedTuple):
    """`width` features, padded with zeros to `blocks` blocks of `size`. One block is dense, and size 1 diagonal."""

    width: int
    blocks: int
    size: int

    @property
    def padded(self) -> int:
        return self.blocks * self.size

    def __str__(self) -> str:
        if self.blocks == 1:
            return f"{self.width}"
        return f"{self.width} diagonal" if self.size == 1 else f"{self.width} in {self.blocks} blocks"


class Layout(NamedTuple):
    groups: int
    outputs: Side
    inputs: Side
    biased: bool


def layout_of(layer: AffineLayer, biased: bool) -> Layout:
    """Blocks no larger than the layer's other side keep time and memory in proportion to the weight."""

    def side(width: int, other: int, extra: int) -> Side:
        if width > DIAGONAL_ABOVE:
            return Side(width + extra, width + extra, 1)
        # Convolutions reuse their weights, and narrow layers are few: both can afford large blocks.
        cheap = layer.convolution or (other <= _NARROW and width <= 2 * _LARGEST_LIMIT)
        limit = _LARGEST_LIMIT if cheap else min(max(other, _SMALLEST_LIMIT), _LARGEST_LIMIT)
        blocks = -(-width // limit)
        return Side(width + extra, blocks, -(-(width + extra) // blocks))

    return Layout(layer.groups, side(layer.outputs, layer.inputs, 0), side(layer.inputs, layer.outputs, biased), biased)
