"""The few numbers that the step control reads from a sampled step."""

import math

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from pontryagin.control.joining import together
from pontryagin.control.recorder import Recorder
from pontryagin.curvature.layout import USUAL_ROWS, dearness
from pontryagin.optim.arrangement import Arrangement
from pontryagin.optim.closed_form import ClosedForm
from pontryagin.optim.ranks import Ranks, Sampling
from pontryagin.optim.step_control import Control, Readings

_PASSES_WITH_DERIVATIVES = 4


def agreement_of(
    norms: dict[ClosedForm, Tensor], momentum: float, control: Control, gradient_size: float, ranks: Ranks
) -> float:
    """`norms` are those of each stack's momentum and gradient."""
    sizes = together([own.T for own in norms.values()]).view(-1, 2).T.tolist() if norms else [[], []]
    summed, latest = ranks.lengths(sizes)
    ratio = summed / (latest * control.clipping(gradient_size)) if latest else 1.0
    return ratio * ratio * (1 - momentum ** (2 * control.forgetting))


def dearness_of(arrangement: Arrangement, recorder: Recorder, ranks: Ranks) -> float:
    """A weight with no rows of its own, as a frozen one, is taken to meet as many as any other."""
    stacks, layers = arrangement.closed_forms, [layer for layer in arrangement.watched if layer.weight.requires_grad]
    seen = zip(layers, ranks.rows_seen(recorder, layers), strict=True)
    rows: dict[Tensor, int] = {layer.weight: count for layer, count in seen if count or layer.table}
    most, weights = max([USUAL_ROWS, *rows.values()]), {*arrangement.model.parameters(), *arrangement.moving}
    uses = sum(rows.get(weight, most) * weight.numel() for weight in weights if not is_lazy(weight) and weight.ndim > 1)
    uses *= _PASSES_WITH_DERIVATIVES if recorder.follows_derivatives else 1
    return dearness((stack.layout for stack in stacks for _ in stack.layers), uses) if stacks else 0.0


def take_readings(
    sampling: Sampling | None, recorder: Recorder, agreement: float, gradient_size: float, ranks: Ranks
) -> Readings:
    """Each rank counts by the share that it holds of the head's rows. Without rows, the gradient gives the energy."""
    if sampling is None:
        energy = 2 * math.log(gradient_size) if gradient_size else -math.inf
        return Readings(energy, energy, agreement, derivatives=True, from_rows=False)
    before, now = sampling.witnessed
    # The logarithm of what a loss scaler or clipping did to squared gradients
    rescaling = (2 * (now.abs().sum() / before.abs().sum()).log()).nan_to_num(0, 0, 0)
    if sample := recorder.ledger.samples.get(sampling.last):
        share = sample.count / sampling.rows
        own = recorder.heads.energy(sampling.last, sample) + math.log(share), sample.uses[0].concentration() * share
    else:
        own = now.new_full((), -math.inf), now.new_zeros(())
    energies, concentrations = ranks.from_every_rank(torch.stack(own)).unbind(1)
    raw, change, concentration = torch.stack([energies.logsumexp(0), rescaling, concentrations.sum()]).tolist()
    return Readings(raw + change, raw, agreement, concentration, sampling.rows, sampling.derivatives)
