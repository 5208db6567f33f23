"""Each part's share in each target, from their outputs on rows that they have not seen."""

import copy

import torch
from torch import Tensor

from pontryagin.models.networks import Ensemble
from pontryagin.tabular.folds import Rows
from pontryagin.tabular.part import Part, minimise

_LEAST_SHARE = 0.03
_DOUBTFUL_ROWS = 0.5  # Labels taken to be wrong, or classes that no row confuses would get infinite confidence


def _serving(parts: list[Part], target: int) -> list[int]:
    return [place for place, part in enumerate(parts) if part.target in (None, target)]


def _unseen(part: Part, rows: Rows, target: int) -> Tensor:
    return part.unseen if part.target is not None else part.unseen.split(rows.widths, 1)[target]


def _shares(outputs: Tensor, y: Tensor, weights: Tensor, priors: Tensor, classes: bool) -> Tensor:
    """`outputs` is (rows, width, parts). Shares of a number add up to 1; their sum for classes sets the confidence."""

    def objective(point: Tensor) -> Tensor:
        shares, log_confidence = point[1:].softmax(0), point[0]
        if classes:
            scores = (outputs @ shares * log_confidence.exp()).log_softmax(1)
            doubt = _DOUBTFUL_ROWS / (len(y) + 1)
            surprise = -weights @ ((1 - doubt) * scores.gather(1, y.long()[:, None])[:, 0] + doubt * scores.mean(1))
        else:
            surprise = weights.sum() / 2 * (weights @ (outputs[:, 0] @ shares - y).square() + 1e-30).log()
        return surprise - priors @ point[1:].log_softmax(0) + log_confidence**2

    point = minimise(objective, outputs.new_zeros(1 + outputs.shape[-1]))
    shares = point[1:].softmax(0)
    shares = shares * (shares >= _LEAST_SHARE)
    return shares / shares.sum() * (point[0].exp() if classes else 1)


def choose_shares(parts: list[Part], rows: Rows) -> Tensor:
    """(parts, targets)."""
    shares = torch.zeros(len(parts), len(rows.targets), dtype=torch.float64)
    for column, target in enumerate(rows.targets):
        serving, y = _serving(parts, column), rows.y[:, column].double()
        outputs = torch.stack([_unseen(parts[place], rows, column) for place in serving], -1)
        known = outputs.isfinite().flatten(1).all(1) & ((y >= 0) | (not target.classes))
        priors = y.new_tensor([parts[place].prior for place in serving])
        readings = outputs[known], y[known], rows.weights[known].double(), priors
        shares[serving, column] = _shares(*readings, bool(target.classes))
    return shares


def blended_unseen(parts: list[Part], shares: Tensor, rows: Rows, target: int) -> Tensor:
    """(rows, width), with NaN where a part that counts has no output."""
    used = shares[:, target].nonzero()[:, 0].tolist()
    return torch.stack([shares[place, target] * _unseen(parts[place], rows, target) for place in used]).sum(0)


def as_ensemble(parts: list[Part], shares: Tensor, rows: Rows) -> Ensemble:
    each = torch.cat([part.portions[:, None] * own for part, own in zip(parts, shares, strict=True)])
    each = each.repeat_interleave(torch.tensor(rows.widths), 1)
    return copy.deepcopy(Ensemble([network for part in parts for network in part.networks], each)).float().eval()
