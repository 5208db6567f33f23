"""What a study is given, and what it reports."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pontryagin.files import write_json
from pontryagin.report.panels import Panel, draw


@dataclass(frozen=True)
class Settings:
    """`quick` shrinks a study until it shows only that it runs. `steps` and `seeds` replace the study's own.

    The rest are for `mnist` and `fashion`. They run on `device`, and keep their runs in `checkpoints`, if it is given,
    to carry on from there. Seconds come from the first `timed` seeds, by default all; the others can share the machine.
    """

    quick: bool = False
    data: Path | None = None
    steps: int | None = None
    seeds: int | None = None
    checkpoints: Path | None = None
    device: str = "cpu"
    timed: int | None = None

    def length(self, full: int, quick: int) -> int:
        return self.steps or (quick if self.quick else full)

    @property
    def seed_range(self) -> range:
        return range(self.seeds or (1 if self.quick else 3))


@dataclass
class Finding:
    claim: str
    measured: str
    holds: bool

    def __str__(self) -> str:
        return (
            f"Claim:    {self.claim}\nMeasured: {self.measured}\nVerdict:  {'holds' if self.holds else 'does not hold'}"
        )


@dataclass
class Outcome:
    source: str
    findings: list[Finding]
    panels: list[Panel]
    figures: dict[str, Any] = field(default_factory=dict)

    def save(self, folder: Path, name: str, settings: Settings) -> None:
        chosen: dict[str, Any] = {"quick": settings.quick, "steps": settings.steps, "seeds": len(settings.seed_range)}
        chosen |= {"device": settings.device}
        write_json({"study": name, "settings": chosen, **asdict(self)}, folder / f"{name}.json", indent=None)
        draw(self.panels).savefig(folder / f"{name}.png", dpi=90)

    def __str__(self) -> str:
        return "\n\n".join([self.source, *map(str, self.findings)])
