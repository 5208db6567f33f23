"""A sum of squares at the present weights: its weighted residual, and the Jacobian of that."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pontryagin.control.terms import Terms, check_finite, flatten
from pontryagin.curvature.batched import gradient
from pontryagin.curvature.jacobian import fill_jacobian
from pontryagin.errors import InputError

_ROUNDING_MARGIN = 100


@dataclass
class Weighting:
    """The loss is Σ weight · mean(term²). Weights are `fixed`, or else balanced and then held under any `ceilings`."""

    fixed: Mapping[str, float] | None = None
    ceilings: Mapping[str, float] = field(default_factory=dict)

    def check_names(self, names: Collection[str]) -> None:
        if self.fixed is not None and set(self.fixed) != set(names):
            raise InputError(f"weights= names {sorted(self.fixed)}, but the terms are {sorted(names)}.")

    def weights(self, slopes: dict[str, float], epsilon: float) -> dict[str, float]:
        """`slopes` holds the mean squared length of each term's rows of J. Balancing gives each the same trace."""
        self.check_names(slopes)
        if self.fixed is not None:
            return dict(self.fixed)
        steepest = max(slopes.values()) or 1.0
        # A condition that the model meets by construction has only rounding for a slope, which must not be magnified.
        flat = steepest * (_ROUNDING_MARGIN * epsilon) ** 2
        balanced = {name: 1 / (slope if slope > flat else steepest) for name, slope in slopes.items()}
        return {name: min(weight, self.ceilings.get(name, weight)) for name, weight in balanced.items()}


@dataclass
class Linearised:
    """Rows are scaled so that J has a Frobenius norm of 1, and columns so that a move is measured in `units`."""

    residual: Tensor
    jacobian: Tensor  # Of a random sample of the rows, if they do not all fit
    gradient: Tensor | None  # Jᵀr over all rows, if J holds only a sample
    row_scales: Tensor
    weights: dict[str, float]
    slopes: dict[str, float]
    autograd_passes: int


def _sample(terms: Terms, most_rows: int) -> Terms:
    """At most so many rows at random. Small terms stay whole, and the others share the rest equally."""
    sampled = dict(terms)
    for place, name in enumerate(sorted(terms, key=lambda name: terms[name].numel())):
        term, share = terms[name], most_rows // (len(terms) - place)
        if term.numel() > share:
            term = term if term.shape[1] <= share else term.reshape(-1, 1)
            sampled[name] = term[torch.randperm(len(term), device=term.device)[: share // term.shape[1]]]
        most_rows -= sampled[name].numel()
    return sampled


def linearise(
    terms: Terms, parameters: list[Tensor], units: Tensor | None, weighting: Weighting, most_rows: int
) -> Linearised:
    sampled = _sample(terms, most_rows)
    sizes = [term.numel() for term in sampled.values()]
    jacobian = parameters[0].new_empty(sum(sizes), sum(parameter.numel() for parameter in parameters))
    blocks = dict(zip(terms, jacobian.split(sizes), strict=True))
    passes = sum(fill_jacobian(sampled[name], parameters, block) for name, block in blocks.items())
    if units is not None:
        jacobian *= units
    residual = flatten(terms).to(jacobian.dtype)
    traces = [block.flatten() @ block.flatten() / len(block) for block in blocks.values()]
    readings = torch.stack([*traces, residual @ residual])
    if not readings.isfinite().all():
        _refuse(terms, traces)
    slopes = dict(zip(terms, readings.tolist(), strict=False))
    weights = weighting.weights(slopes, torch.finfo(jacobian.dtype).eps)
    trace = sum(weights[name] * slopes[name] for name in terms) or 1.0
    for name, block in blocks.items():
        block *= (weights[name] / trace / len(block)) ** 0.5
    row_scales = torch.cat(
        [residual.new_full([t.numel()], (weights[name] / trace / t.numel()) ** 0.5) for name, t in terms.items()]
    )
    residual, whole = residual * row_scales, None
    if len(jacobian) < len(residual):
        whole = gradient(torch.cat([term.flatten() for term in terms.values()]), parameters, residual * row_scales)
        whole = whole if units is None else whole * units
    return Linearised(residual, jacobian, whole, row_scales, weights, slopes, passes)


def _refuse(terms: Terms, traces: list[Tensor]) -> None:
    check_finite(terms)
    name = list(terms)[int(torch.stack(traces).nan_to_num(torch.inf).argmax())]
    raise InputError(
        f"The term {name!r} has a derivative that is NaN or overflows. Check for a root, a norm or a power at 0, "
        "also in the branch of a torch.where that is not taken."
    )
