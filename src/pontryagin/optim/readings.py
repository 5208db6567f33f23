"""The few numbers that the step control reads from a sampled step."""

import math

import torch
from torch import Tensor

from pontryagin.control.recorder import Recorder
from pontryagin.optim.closed_form import ClosedForm
from pontryagin.optim.ranks import Ranks, Sampling
from pontryagin.optim.step_control import Control, Readings


def agreement_of(norms: dict[ClosedForm, Tensor], momentum: float, control: Control, ranks: Ranks) -> float:
    """`norms` are those of each stack's momentum and gradient."""
    parts = list(norms.values())
    sizes = torch.cat([own.to(parts[0].device) for own in parts], 1).tolist() if parts else [[], []]
    summed, latest = ranks.lengths(sizes)
    ratio = summed / latest if latest else 1.0
    return ratio * ratio * (1 - momentum ** (2 * control.forgetting))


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
