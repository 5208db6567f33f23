"""The report on a run folder, from the rows that its fit held out."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pontryagin.analysis.examination import Examination, examine
from pontryagin.data.problem import Reading, Split, labelled, load_problem
from pontryagin.data.targets import Target
from pontryagin.errors import InputError
from pontryagin.models.networks import count_outputs
from pontryagin.report.errors import class_errors, regression_errors
from pontryagin.report.inspection import assemble
from pontryagin.report.page import Report, Section
from pontryagin.tabular.importance import shuffling_costs
from pontryagin.tabular.job import data_fingerprint
from pontryagin.tabular.run_folder import load_run
from pontryagin.tabular.saved_run import SavedRun
from pontryagin.tabular.scores import outputs_of, target_loss

_LEAST_ROWS = 5
_MOST_CLASSES, _MOST_INPUTS = 30, 25


def _held_out(run: SavedRun, folder: Path) -> Split:
    """A run folder holds none of the user's rows, so they are read again from where the fit found them."""
    data = run.summary["data"]
    source, test = run.data_paths(folder)
    if source is None:
        raise InputError("An estimator holds no rows out. Give rows that it was not trained on with `data`.")
    if all(path is None or path.is_file() or path.is_dir() for path in (source, test)):  # A pipe is read only once.
        reading = Reading(tuple(data["targets"]), tuple(data["drop"]), data["task"], run.spelling)
        problem = load_problem(source, reading, run.summary["recipe"]["seed"], test, run.encoding)
        if data_fingerprint(problem) == data["sha256"]:
            return problem.test
    raise InputError(
        f"The run's data at {source}{f' or {test}' if test else ''} has moved or changed. "
        "Give rows that it was not trained on with `data`."
    )


def _confusion(target: Target, actual: np.ndarray, predicted: np.ndarray) -> Section:
    counts = np.zeros((target.width, target.width), int)
    np.add.at(counts, (actual[actual >= 0], predicted[actual >= 0]), 1)
    shown = np.sort(np.argsort(-counts.sum(1), kind="stable")[:_MOST_CLASSES])
    names = [target.classes[place] for place in shown]
    rows = [
        (name, *(f"{n:,}" if n else "·" for n in counts[place, shown]))
        for name, place in zip(names, shown, strict=True)
    ]
    text = "Each row is an actual class, and each column a predicted one."
    text += f" These are the {_MOST_CLASSES} commonest." * (len(shown) < target.width)
    return Section(f"Confusion matrix: {target.name}", text, [("", *names), *rows])


def _errors(run: SavedRun, data: Split, kept: list[list[float]] | None) -> list[Section]:
    """`kept` are predictions for the first rows, which then stand in for the model's."""
    guesses: list[Any] = kept or run.encoding.guesses(outputs_of(run.model, data.x))
    sections = []
    for target, guess, actual in zip(run.encoding.targets, guesses, data.y[: len(guesses[0])].T, strict=True):
        if target.classes:
            pair = actual.astype(int), np.array(guess, int)
            sections += [class_errors(target.name, *pair, target.classes), _confusion(target, *pair)]
        else:
            sections.append(regression_errors(target.name, *(target.decode(np.c_[part]) for part in (actual, guess))))
    return sections


def _importance(run: SavedRun, data: Split) -> Section:
    costs = shuffling_costs(run, data)
    totals = np.maximum(np.sum([cost.clip(0) for cost in costs.values()], 0), 1e-30)
    shares = sorted(((name, cost.clip(0) / totals) for name, cost in costs.items()), key=lambda pair: -pair[1].mean())
    rows = [(name, *(f"{share:.1%}" for share in own)) for name, own in shares[:_MOST_INPUTS]]
    text = (
        "Each column's share of the loss that shuffling it, or another column, adds. Columns that carry the same "
        "information split their share, and none of this shows a cause."
    )
    return Section("Which inputs matter", text, [("column", *(t.name for t in run.encoding.targets)), *rows])


def _examined(run: SavedRun, data: Split) -> Examination:
    """The first member that is no linear fit, whose history is also the first."""
    place = next((place for place, own in enumerate(run.architectures) if own.depth), 0)
    network, targets, rows = (
        run.model.members[place],
        run.encoding.targets,
        np.random.default_rng(0).permutation(len(data.x)),
    )
    x, y = (torch.from_numpy(part[rows[:512]]) for part in data)
    if count_outputs(network) < run.model.shares.shape[1]:
        served = int(np.argmax([part.any() for part in run.encoding.split(run.model.shares[place, None].numpy())]))
        targets, y = [targets[served]], y[:, served, None]
    return examine(network, x.float(), y, target_loss(targets))


def inspect_run(folder: Path, data: Path | None = None) -> Report:
    """Errors and inputs are the whole ensemble's. The curves and the instruments show one of its members."""
    run = load_run(folder)
    rows = labelled(run.open(data, **asdict(run.spelling)), run.encoding) if data else _held_out(run, folder)
    if len(rows.x) < _LEAST_ROWS:
        raise InputError(
            f"{len(rows.x)} held-out rows are too few to judge a network by. Give {_LEAST_ROWS} or more with `data`."
        )
    kept = None if data else run.held_out_predictions
    sections = _errors(run, rows, kept) + ([_importance(run, rows)] if run.encoding.used else [])
    report = assemble(
        f"Report on {folder.resolve().name}", _examined(run, rows), next(iter(run.histories), {}), sections
    )
    text = f"{run.summary['chosen']}. The instruments above show the first network."
    text += " The errors are from before the model learnt from the held-out rows, and the rest from after." * bool(kept)
    report.sections.append(Section("The run", text, [("column", "read as", ""), *run.encoding.describe()]))
    return report
