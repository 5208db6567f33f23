"""`pontryagin reproduce`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from pontryagin.files import errors_naming
from pontryagin.report.text import aligned
from pontryagin.studies.catalogue import STUDIES, run_study
from pontryagin.studies.outcome import Settings


def reproduce(
    name: Annotated[str | None, Argument(help="A study. With none, they are listed.")] = None,
    output: Annotated[Path, Option("--output", "-o", help="The folder for NAME.png and NAME.json.")] = Path(
        "runs/studies"
    ),
    data: Annotated[Path | None, Option(help="A folder of idx files; downloaded by default.")] = None,
    quick: Annotated[bool, Option("--quick", help="Run in seconds, too briefly to judge the claim.")] = False,
    steps: Annotated[int | None, Option(min=1, help="Iterations, in place of the study's own.")] = None,
    seeds: Annotated[int | None, Option(min=1, help="3 by default.")] = None,
    device: Annotated[str, Option(help="For mnist and fashion: a PyTorch device, such as cuda.")] = "cpu",
    checkpoints: Annotated[
        Path | None, Option(help="For mnist and fashion: a folder to keep runs in, and to carry on from.")
    ] = None,
) -> None:
    """Run a published experiment, and judge its claim by what is measured."""
    if name is None:
        echo(aligned(list(STUDIES.items())))
        return
    name, settings = name.lower(), Settings(quick, data, steps, seeds, checkpoints, device)
    outcome = run_study(name, settings)
    echo(outcome)
    if quick:
        echo("\nThis was a quick run, too short for its verdicts to count.")
    with errors_naming(output):
        outcome.save(output, name, settings)
    echo(f"\nWrote {output / name}.png and .json.")
