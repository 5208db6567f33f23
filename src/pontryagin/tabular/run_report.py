"""The report on a run folder, from the rows that its fit held out."""

from pathlib import Path

import numpy as np
import torch

from pontryagin.analysis.examination import examine
from pontryagin.data.problem import Reading, Split, labelled, load_problem, open_like
from pontryagin.errors import InputError
from pontryagin.report.errors import class_errors, regression_errors
from pontryagin.report.inspection import assemble
from pontryagin.report.page import Report, Section
from pontryagin.tabular.job import data_fingerprint
from pontryagin.tabular.run_folder import SavedRun, load_run
from pontryagin.tabular.scores import outputs_of, target_loss

_LEAST_ROWS = 5


def _held_out(run: SavedRun, folder: Path) -> Split:
    """A run folder holds none of the user's rows, so they are read again from where the fit found them."""
    data = run.summary["data"]
    source, test = run.data_paths(folder)
    if all(path is None or path.is_file() or path.is_dir() for path in (source, test)):  # A pipe is read only once.
        reading = Reading(tuple(data["targets"]), tuple(data["drop"]), data["task"], run.spelling)
        problem = load_problem(source, reading, run.summary["recipe"]["seed"], test, run.encoding)
        if data_fingerprint(problem) == data["sha256"]:
            return problem.test
    raise InputError(
        f"The run's data at {source}{f' or {test}' if test else ''} has moved or changed. "
        "Give rows that it was not trained on with --data."
    )


def inspect_run(folder: Path, data: Path | None = None) -> Report:
    """Errors are the whole ensemble's. The curves and the instruments show its first member."""
    run = load_run(folder)
    targets = run.encoding.targets
    x, y = labelled(open_like(data, run.encoding, run.spelling), run.encoding) if data else _held_out(run, folder)
    if len(x) < _LEAST_ROWS:
        raise InputError(
            f"{len(x)} held-out rows are too few to judge a network by. Give {_LEAST_ROWS} or more with --data."
        )
    errors = []
    for target, output, actual in zip(targets, run.encoding.split(outputs_of(run.model, x)), y.T, strict=True):
        if target.classes:
            errors.append(class_errors(target.name, actual.astype(int), output.argmax(1), target.classes))
        else:
            errors.append(regression_errors(target.name, target.decode(actual[:, None]), target.decode(output)))
    rows = np.random.default_rng(0).permutation(len(x))[:512]
    seen = examine(
        run.model.members[0], torch.from_numpy(x[rows]).float(), torch.from_numpy(y[rows]), target_loss(targets)
    )
    report = assemble(f"Report on {folder.resolve().name}", seen, run.histories[0], errors)
    text = (
        f"{run.summary['members']} × {run.summary['chosen']}. The curves and instruments above show the first network."
    )
    report.sections.append(Section("The run", text, [("column", "read as", ""), *run.encoding.describe()]))
    return report
