"""Which kind of factor each side of a weight gets, and how often it is renewed, by counting operations and entries."""

from collections.abc import Iterable
from typing import NamedTuple

from pontryagin.control.layers import AffineLayer
from pontryagin.control.rows import most_rows

USUAL_ROWS = 256  # Assumed for a layer that no hook has seen
_DIAGONAL_ABOVE = 8192
_SHARE_OF_PASS = 0.2  # That one dense side may cost, of the six operations that a pass spends on each weight and row
_FREE_OPERATIONS = 2e7  # They take less time than launching a step's kernels.
_STEPS_TO_AN_INVERSION = 8  # Early in a run
_FREE_ENTRIES = 2 * 320**2  # Of state, for one side. Past them it holds no more than the weight does.
_ROWS_TO_A_DIRECTION = 8
_LEAST_RANK, _MOST_RANK = 16, 128
_WIDE_INPUTS = 160
_OPERATIONS_OF_A_STACK = 3e6  # They take as long as the calls that step one more stack.
_OPERATIONS_OF_CALLS = 3e7  # They take as long as the calls in a small network's step, or in its passes.
_OPERATIONS_OF_TRAFFIC = 500  # They take as long as a step's reads and writes for one entry.
_DENSE_INVERSION, _LOW_RANK_INVERSION = 10, 36  # They take as long as so many times n³ and n·k² operations of products.
_SAMPLINGS_TO_A_RENEWAL = 1.7  # Where a renewal costs as much as a step, and the ageing is 1
_ALIGNMENT = 16  # A low-rank update of rows that start on cache lines takes a quarter of the time.


class Side(NamedTuple):
    """`width` features, padded with zeros to `blocks` blocks of `size`. With a `rank`, the one block is low-rank."""

    width: int
    blocks: int
    size: int
    rank: int = 0

    @property
    def padded(self) -> int:
        return self.blocks * self.size

    @property
    def dense(self) -> bool:
        return self.blocks == 1 and not self.rank

    @property
    def snug(self) -> bool:
        """Whether the padding is no more than was needed."""
        return 0 <= self.padded - self.width < (_ALIGNMENT if self.rank else self.blocks)

    @property
    def operations(self) -> int:
        """For each entry of the weight, to apply the inverse."""
        return 4 * self.rank + 1 if self.rank else 2 * self.size

    def renewal(self, rows: int) -> int:
        """The operations to measure the moment on so many rows, and to invert it."""
        inversion = _LOW_RANK_INVERSION * self.rank**2 if self.rank else _DENSE_INVERSION * self.size**2
        return self.padded * (rows * self.operations + inversion)

    def __str__(self) -> str:
        if self.blocks == 1:
            return f"{self.width} at rank {self.rank}" if self.rank else f"{self.width}"
        return f"{self.width} diagonal" if self.size == 1 else f"{self.width} in {self.blocks} blocks"


class Layout(NamedTuple):
    groups: int
    outputs: Side
    inputs: Side
    biased: bool
    tokens: bool = False  # Whether the outputs are a vocabulary

    @property
    def entries(self) -> int:
        return self.groups * self.outputs.width * self.inputs.width

    @property
    def operations(self) -> int:
        """To apply both inverses."""
        return self.entries * (self.inputs.operations + self.outputs.operations)

    @property
    def move(self) -> int:
        """The operations that take as long as a move."""
        return self.operations + _OPERATIONS_OF_TRAFFIC * self.entries

    @property
    def low_rank(self) -> bool:
        return bool(self.inputs.rank or self.outputs.rank)

    @property
    def wide(self) -> bool:
        """Whether A has room for many directions that its rows have not shown."""
        return self.inputs.width > _WIDE_INPUTS

    @property
    def paddable(self) -> bool:
        return self.groups == 1 and not (self.tokens or self.wide) and self.inputs.dense and self.outputs.dense


def _side(width: int, other: int, rows: int, alignment: int = 1) -> Side:
    if width > _DIAGONAL_ABOVE:
        return Side(width, width, 1)
    entries = max(_FREE_ENTRIES, width * other)
    dense = 2 * width**2 * (other + width / _STEPS_TO_AN_INVERSION)
    if 2 * width**2 <= entries and dense <= _FREE_OPERATIONS + _SHARE_OF_PASS * 6 * rows * width * other:
        return Side(width, 1, width)
    rank = max(_LEAST_RANK, min(rows // _ROWS_TO_A_DIRECTION, entries // (3 * width), _MOST_RANK))
    return Side(width, 1, width + -width % alignment, rank) if 2 * rank < width else Side(width, 1, width)


def layout_of(layer: AffineLayer, biased: bool, rows: int = USUAL_ROWS) -> Layout:
    """Dense factors where they are cheap beside a pass over `rows`, and otherwise low-rank ones."""
    outputs, inputs = layer.outputs, layer.inputs + biased
    tokens = layer.table or outputs > _DIAGONAL_ABOVE
    costates = Side(outputs, outputs, 1) if tokens else _side(outputs, inputs, rows)
    return Layout(layer.groups, costates, _side(inputs, outputs, rows, _ALIGNMENT), biased, tokens)


def dearness(layouts: Iterable[Layout], uses: int) -> float:
    """The cost of a step over that of a batch's passes, in which an entry of a weight meets a row `uses` times."""
    return (_OPERATIONS_OF_CALLS + sum(own.move for own in layouts)) / (_OPERATIONS_OF_CALLS + 6 * uses)


def samplings_to_a_renewal(layout: Layout, rows: int, ageing: float, trained_share: float) -> int:
    """Renewing on every n-th costs in proportion to 1/n, and staleness to n times `ageing`, so the best n is a root.

    Only `trained_share` of the model's entries move, and passes through the rest make a renewal cheaper beside a step.
    """
    if not layout.low_rank:  # Exact factors give a precise step, which loses more to staleness than a rest saves.
        return 1
    sides = layout.inputs, layout.outputs
    kept = min(rows, most_rows(layout.groups * sum(side.width for side in sides)))
    renewal = layout.groups * sum(side.renewal(kept) for side in sides)
    step = _OPERATIONS_OF_CALLS + layout.move + 6 * rows * layout.entries / trained_share
    return max(1, int(_SAMPLINGS_TO_A_RENEWAL * (renewal / (step * ageing)) ** 0.5))


def frame_of(layouts: Iterable[Layout]) -> Layout:
    """The least that holds each. They are paddable, or all the same."""
    groups, outputs, inputs, biased, tokens = zip(*layouts, strict=True)
    return Layout(groups[0], max(outputs), max(inputs), biased[0], tokens[0])


def share_frames(layouts: list[Layout]) -> list[list[int]]:
    """The positions of the layouts, in sets that are quicker to step together, though padded, than apart."""

    def cost(positions: list[int]) -> float:
        return _OPERATIONS_OF_A_STACK + len(positions) * frame_of(layouts[own] for own in positions).operations

    sets: list[list[int]] = []
    for layout in sorted(dict.fromkeys(layouts), key=lambda own: -own.operations):
        same = [position for position, own in enumerate(layouts) if own == layout]
        hosts = (host for host in sets if layout.paddable and layouts[host[0]].paddable)
        if host := next((host for host in hosts if cost(host + same) < cost(host) + cost(same)), None):
            host += same
        else:
            sets.append(same)
    return sets
