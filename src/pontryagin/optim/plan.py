"""What an optimizer does with each parameter."""

from typing import NamedTuple


class PlanEntry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    rule: str
    reason: str
    state_bytes: int


class Plan(list[PlanEntry]):
    """One entry for each parameter. Prints as a table."""

    @property
    def state_bytes(self) -> int:
        return sum(entry.state_bytes for entry in self)

    def __str__(self) -> str:
        rows = [("parameter", "shape", "rule", "why", "state bytes")]
        rows += [(e.name, "×".join(map(str, e.shape)), e.rule, e.reason, f"{e.state_bytes:,}") for e in self]
        rows.append(("total", "", "", "", f"{self.state_bytes:,}"))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join([*map(str.ljust, row[:-1], widths), row[-1].rjust(widths[-1])]) for row in rows)
