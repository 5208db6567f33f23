"""Plain text output. Users' names are printed as they are, less any control characters."""

from collections.abc import Sequence
from statistics import median


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def aligned(rows: Sequence[Sequence[str]]) -> str:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def median_and_range(values: Sequence[float], form: str = ".3g") -> str:
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"
