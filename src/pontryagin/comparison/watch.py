"""Scores on further data, such as the training and test rows, taken at each of a fit's validations."""

import json
from pathlib import Path
from typing import Any

from torch import nn

from pontryagin.control.losses import Loss
from pontryagin.files import write_json
from pontryagin.training.run import History, Run
from pontryagin.training.storage import load_checkpoint
from pontryagin.training.validation import scorer

Curves = dict[str, list[Any]]  # "step", "seconds" and each watched score, at each validation after the start
_BATCH = 1000


def _validated(history: History) -> list[int]:
    return [place for place, score in enumerate(history["val"]) if score is not None]


class Watch:
    """Stands in for `fit`'s `val`. Its scores are kept beside the fit's checkpoint, so that they resume with it."""

    def __init__(
        self, model: nn.Module, val: Any, watched: dict[str, Any], measure: Loss, checkpoint: Path | None
    ) -> None:
        self._validate, self._path = scorer(model, val, measure, _BATCH), checkpoint and checkpoint.with_suffix(".json")
        self._scorers = {
            name: score for name, rows in watched.items() if (score := scorer(model, rows, measure, _BATCH))
        }
        self._scores: list[dict[str, float]] = []
        if checkpoint and self._path and checkpoint.exists():
            # The first is of the starting weights. Any taken since the last save will be taken again.
            saved = 1 + len(_validated(load_checkpoint(checkpoint)["run"]["history"]))
            self._scores = json.loads(self._path.read_text())[:saved]

    def __call__(self, _: nn.Module) -> float:
        assert self._validate is not None
        validation = self._validate()
        self._scores.append({name: score() for name, score in self._scorers.items()})
        if self._path:
            write_json(self._scores, self._path)
        return validation

    def curves(self, run: Run) -> Curves:
        axes = {axis: [run.history[axis][place] for place in _validated(run.history)] for axis in ("step", "seconds")}
        return axes | {name: [scores[name] for scores in self._scores[1:]] for name in self._scorers}
