"""The recipe: fit several kinds of model by cross-validation, blend them, and let the blend learn from every row."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pontryagin.control.replay import RandomState
from pontryagin.data.problem import Problem
from pontryagin.models.networks import Architecture, Ensemble
from pontryagin.tabular import deep_fit, smooth_fit
from pontryagin.tabular.blend import as_ensemble, blended_unseen, choose_shares
from pontryagin.tabular.deep_fit import DeepFit
from pontryagin.tabular.folds import Rows
from pontryagin.tabular.linear_fit import LinearFit
from pontryagin.tabular.part import Part
from pontryagin.tabular.plain_fit import fit_plain
from pontryagin.tabular.scores import outputs_of
from pontryagin.tabular.smooth_fit import SmoothFit
from pontryagin.tabular.trainer import Trainer
from pontryagin.tabular.uncertainty import Uncertainty
from pontryagin.training.run import History

_FOLDS = 5
_CLEAN = 0.01  # With less of the variance unexplained, a smooth network that lags may only have been stuck.
_PRECISE = 2e-4  # A share of the variance left unexplained that the deep networks do not reach
_EXACT = 1e-11  # The same for the rounding of float32
_ROWS_FOR_FEWER_SMOOTH, _FEWER_SMOOTH = 300, 3
_MOST_KNOWN_ROWS, _MOST_KNOWN_CELLS = 20_000, 20_000_000


@dataclass
class Trained:
    """Members are in order of their part's share, so the first network and the first history belong together."""

    model: Ensemble
    architectures: list[Architecture]
    uncertainty: Uncertainty | None
    histories: list[History]
    test_outputs: np.ndarray  # From before the model learnt from those rows, if it did
    summary: dict[str, Any]


def _fit_parts(rows: Rows, trainer: Trainer) -> list[Part]:
    """The cheap ones first, since they may show that the others are not needed."""
    trainer.recipe.architecture(rows.x.shape)  # Refuses a bad choice whatever the data.
    parts: list[Part] = [LinearFit.fitted(rows, _FOLDS)]
    first = rows.folds == 0
    best = rows[first].losses(parts[0].unseen[first])
    numeric = [place for place, target in enumerate(rows.targets) if not target.classes and best[place] > _EXACT]
    small = rows.x.shape[1] <= smooth_fit.MOST_INPUTS and len(numeric) <= smooth_fit.MOST_TARGETS
    smooth = [SmoothFit.begun(rows, place) for place in numeric if small and len(rows) >= smooth_fit.FEWEST_ROWS]
    smooth_losses, reached = [part.own(rows).losses(part.unseen)[0] for part in smooth], best.clone()
    for part, loss in zip(smooth, smooth_losses, strict=True):
        reached[part.target] = loss.minimum(best[part.target])
    if len(rows) >= deep_fit.FEWEST_ROWS and (reached.max() > _PRECISE or any(t.classes for t in rows.targets)):
        parts.append(DeepFit.fitted(rows, trainer))
        best = best.minimum(rows[first].losses(parts[-1].unseen[first]))
    judged = parts[-1].unseen[:, 0].isfinite()
    for part, loss in zip(smooth, smooth_losses, strict=True):
        within_luck = loss < best[part.target] * (1 + 2 / first.sum() ** 0.5)
        if within_luck or best[part.target] < _CLEAN:
            trial = part.unseen
            part.grow(rows, _FOLDS if len(rows) < _ROWS_FOR_FEWER_SMOOTH else _FEWER_SMOOTH)
            if part.unseen[judged].isnan().all():  # Only networks that were dropped share a fold with the deep ones.
                part.unseen[first] = trial[first]
            parts.append(part)
    return parts


def _calibrated(model: Ensemble, parts: list[Part], shares: Tensor, judged: Rows, known: Rows) -> Uncertainty | None:
    """The model has learnt from the `known` rows. The parts' unseen outputs are for the `judged` ones."""
    if not (numeric := [place for place, target in enumerate(judged.targets) if not target.classes]):
        return None
    uncertainty, most = Uncertainty(known.x[0].numel(), len(numeric)), _MOST_KNOWN_CELLS // known.x[0].numel()
    sample = known.sample(min(_MOST_KNOWN_ROWS, most))
    left_out = uncertainty.adapt(known.x[sample], known.seed)
    unseen = torch.cat([blended_unseen(parts, shares, judged, place) for place in numeric], 1)
    places = unseen.isfinite().any(1).nonzero()[:, 0]
    rows, starts = judged[places], np.cumsum([0, *judged.widths])
    novelty = uncertainty.novelty(rows.x)
    if judged is known:
        novelty[torch.isin(places, sample)] = left_out[torch.isin(sample, places)]
    disagreement = torch.from_numpy(outputs_of(model, rows.x.numpy(), model.disagreement))
    for column, place in enumerate(numeric):
        readings = unseen[places, column], rows.y[:, place], rows.weights, novelty, disagreement[:, starts[place]]
        uncertainty.calibrate(column, *(values[readings[0].isfinite()].double() for values in readings))
    return uncertainty


def _described(part: Part, rows: Rows) -> str:
    if isinstance(part, LinearFit):
        return "linear"
    networks = "network" + "s" * (len(part.networks) > 1)
    kind = {"smooth": f"smooth {networks}", "deep": f"{networks} with embeddings", "plain": networks}[part.name]
    subject = f" for {rows.targets[part.target].name}" if part.target is not None and len(rows.targets) > 1 else ""
    first = part.architectures[0]
    return f"{len(part.networks)} {kind} ({first.kind} {first.width}×{first.depth}){subject}"


def train(problem: Problem, trainer: Trainer, weights: np.ndarray | None = None) -> Trained:
    """Test rows take no part in any choice but, for plain networks that keep no fold out, the calibration."""
    with RandomState(trainer.device).replayed(), torch.inference_mode(False), torch.enable_grad():
        return _train(problem, trainer, weights)


def _train(problem: Problem, trainer: Trainer, weights: np.ndarray | None) -> Trained:
    recipe, targets, shape = trainer.recipe, problem.encoding.targets, problem.train.x.shape
    judged = rows = Rows.dealt(problem.train, weights, targets, recipe.budget(shape)[2], recipe.seed)
    if blends := recipe.blends(shape):
        parts = _fit_parts(rows, trainer)
    else:
        validated = not len(problem.test.x) or (recipe.steps is None and len(shape) == 2)
        parts = [fit_plain(rows, trainer, validated)]
        if not validated:
            judged = Rows.dealt(problem.test, None, targets, 1, recipe.seed)
            model = as_ensemble(parts, torch.ones(1, len(targets)), rows)
            parts = [replace(parts[0], unseen=torch.from_numpy(outputs_of(model, problem.test.x)).double())]
    shares = choose_shares(parts, judged)
    losses = {
        _described(part, rows): float(
            (part.own(rows) if isinstance(part, SmoothFit) else judged).losses(part.unseen).mean()
        )
        for part in parts
    }
    portions = (shares / shares.sum(0)).mean(1)
    order = [place for place in portions.argsort(descending=True, stable=True).tolist() if portions[place]]
    parts, shares = [parts[place] for place in order], shares[order]

    learns_test = blends and problem.held_out
    early = outputs_of(as_ensemble(parts, shares, rows), problem.test.x) if learns_test else None
    for part in parts if blends else ():
        part.learn(rows.whole(problem.test if learns_test else None))
    model = as_ensemble(parts, shares, rows)
    names = [f"{portions[place]:.0%} {_described(part, rows)}" for place, part in zip(order, parts, strict=True)]
    histories = [history for part in parts for history in part.histories]
    return Trained(
        model,
        [architecture for part in parts for architecture in part.architectures],
        _calibrated(model, parts, shares, judged, rows),
        histories,
        outputs_of(model, problem.test.x) if early is None else early,
        {
            "validation_losses": losses,
            "chosen": ", ".join(names) if blends else f"{len(model.members)} × {parts[0].architectures[0]}",
            "members": len(model.members),
            "steps": len(histories[0]["step"]) if histories else 0,
            "learnt_held_out": learns_test,
        },
    )
