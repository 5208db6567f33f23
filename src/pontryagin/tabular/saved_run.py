"""A trained model with its preprocessing and its calibration."""

import warnings
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from pontryagin.data.encoding import Encoding
from pontryagin.data.images import Images
from pontryagin.data.problem import Problem, open_like
from pontryagin.data.sources import Data
from pontryagin.data.table import Spelling
from pontryagin.data.table_files import distinct_names
from pontryagin.errors import InputError
from pontryagin.models.networks import Architecture, Ensemble
from pontryagin.tabular.recipe import Recipe
from pontryagin.tabular.scores import held_out_scores, outputs_of
from pontryagin.tabular.training import Trained
from pontryagin.tabular.uncertainty import Uncertainty
from pontryagin.training.run import History

_MOST_KEPT_PREDICTIONS = 50_000


@dataclass
class SavedRun:
    """`summary` holds the settings and scores, and `histories` one for each fit of a network, or of several at once.

    If the model went on to learn from the held-out rows, `held_out_predictions` keeps what it made of them before:
    for each target, a number in the network's units or the place of a class.
    """

    model: Ensemble
    architectures: list[Architecture]
    uncertainty: Uncertainty | None
    encoding: Encoding
    spelling: Spelling
    summary: dict[str, Any]
    histories: list[History]
    held_out_predictions: list[list[float]] | None = None
    calibrated: bool = True

    def data_paths(self, folder: Path) -> tuple[Path | None, Path | None]:
        """Where the fit found its data and its test data, for a run that is in `folder`. An estimator's has none."""
        source, test = (self.summary["data"][key] for key in ("path", "test"))
        return source and (folder.resolve() / source).resolve(), test and (folder.resolve() / test).resolve()

    def open(self, data: Any, **spelling: Any) -> Data:
        given = Spelling(**spelling)
        return open_like(data, self.encoding, replace(given, missing=(*self.spelling.missing, *given.missing)))

    def outputs(self, data: Data) -> list[np.ndarray]:
        """For each target, (rows, width) in the network's units."""
        outputs = outputs_of(self.model, self.encoding.inputs(data))
        self.encoding.warn_of_unseen_categories(data)
        return self.encoding.split(outputs)

    def margins(self, data: Data, outputs: list[np.ndarray], level: float | None) -> dict[int, np.ndarray]:
        """By the place of each numeric target: half its interval or, with no level, its deviation, as `outputs`."""
        if not (numeric := [place for place, target in enumerate(self.encoding.targets) if not target.classes]):
            raise InputError("`interval` is for numbers, and this run predicts classes. Use `probabilities=True`.")
        if self.uncertainty is None:
            raise InputError("The run was fitted by a version that had no intervals. Fit it again.")
        x = self.encoding.inputs(data, holding=False)  # A value held at the edge of training would look familiar.
        disagreement = self.encoding.split(outputs_of(self.model, x, self.model.disagreement))
        predicted, spread = (np.hstack([parts[place] for place in numeric]) for parts in (outputs, disagreement))
        return dict(zip(numeric, self.uncertainty.margins(x, predicted, spread, level).T[:, :, None], strict=True))

    def probabilities(self, outputs: list[np.ndarray]) -> dict[int, np.ndarray]:
        """By the place of each target that has classes: (rows, classes)."""
        if not (places := [place for place, target in enumerate(self.encoding.targets) if target.classes]):
            raise InputError("`probabilities` is for classes, and this run predicts numbers. Use `interval`.")
        if not self.calibrated:
            warnings.warn("The run was fitted by a version that did not calibrate. Fit it again.", stacklevel=3)
        return {place: torch.from_numpy(outputs[place]).double().softmax(1).numpy() for place in places}

    def predict(
        self, data: Any, *, interval: float | None = None, probabilities: bool = False, **spelling: Any
    ) -> pd.DataFrame:
        """One row for each row of a file, folder, data frame or array, and one column for each target.

        An `interval` such as 0.9 adds NAME_low and NAME_high for each number, and `probabilities` adds NAME_CLASS for
        each class. Other keywords say how a file is spelled: `missing`, `decimal`, `dates`, `header` and `encoding`.
        """
        outputs = self.outputs(opened := self.open(data, **spelling))
        margins = {} if interval is None else self.margins(opened, outputs, interval)
        chances = self.probabilities(outputs) if probabilities else {}
        columns: dict[str, Any] = {"file": opened.files} if isinstance(opened, Images) and opened.files else {}
        taken = [target.name for target in self.encoding.targets]
        for place, (target, output) in enumerate(zip(self.encoding.targets, outputs, strict=True)):
            added = dict(zip(target.classes, chances[place].T, strict=True)) if place in chances else {}
            for end, sign in (("low", -1), ("high", 1)) if place in margins else ():
                added[end] = target.written(output + sign * margins[place])
            names = distinct_names([*taken, *(f"{target.name}_{suffix}" for suffix in added)])[len(taken) :]
            columns |= {target.name: target.written(output), **dict(zip(names, added.values(), strict=True))}
            taken += names
        predictions = pd.DataFrame(columns)
        return predictions.set_axis(data.index) if isinstance(data, pd.DataFrame) else predictions


def finished_run(problem: Problem, recipe: Recipe, trained: Trained, spelling: Spelling) -> SavedRun:
    encoding, kept = problem.encoding, None
    summary = {
        "data": {"path": None, "test": None},
        "recipe": asdict(recipe),
        "fingerprint": None,
        "columns": [dict(zip(("name", "read_as", "detail"), row, strict=True)) for row in encoding.describe()],
        "rows": {
            "train": len(problem.train.x),
            "held_out": len(problem.test.x),
            "no_target": problem.rows_without_target,
        },
        **trained.summary,
        "scores": [asdict(score) for score in held_out_scores(problem, trained.test_outputs)],
    }
    if trained.summary["learnt_held_out"]:
        first = trained.test_outputs[: _MOST_KEPT_PREDICTIONS // len(encoding.targets)]
        kept = [guess.tolist() for guess in encoding.guesses(first)]
    return SavedRun(
        trained.model, trained.architectures, trained.uncertainty, encoding, spelling, summary, trained.histories, kept
    )
