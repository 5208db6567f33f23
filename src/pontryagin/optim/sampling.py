"""What the rows of a sampled step come to: each layer's moments, and the energy of the head."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pontryagin.control.layers import AffineLayer
from pontryagin.control.recorder import Recorder
from pontryagin.curvature.moments import Moments


class Pool(NamedTuple):
    """What the ranks have agreed on."""

    moments: dict[AffineLayer, Moments]
    last: AffineLayer
    rows: int
    witnessed: tuple[Tensor, Tensor]  # Some of the gradient after the backward pass, and the same of it now
    derivatives: bool


class Sampling(NamedTuple):
    moments: dict[AffineLayer, Moments]
    last: AffineLayer
    energy: float
    raw_energy: float
    concentration: float
    rows: int
    derivatives: bool


def sampling_of(pool: Pool, recorder: Recorder, from_every_rank: Callable[[Tensor], Tensor]) -> Sampling:
    """Each rank counts by the share that it holds of the head's rows."""
    before, now = pool.witnessed
    # The logarithm of what a loss scaler or clipping did to squared gradients
    rescaling = (2 * (now.abs().sum() / before.abs().sum()).log()).nan_to_num(0, 0, 0)
    if sample := recorder.ledger.samples.get(pool.last):
        share = sample.count / pool.rows
        energy = recorder.heads.energy(pool.last, sample) + math.log(share)
        own = torch.stack([energy, sample.uses[0].concentration() * share])
    else:
        own = now.new_tensor([-math.inf, 0])
    energies, concentrations = from_every_rank(own).unbind(1)
    raw, change, concentration = torch.stack([energies.logsumexp(0), rescaling, concentrations.sum()]).tolist()
    return Sampling(pool.moments, pool.last, raw + change, raw, concentration, pool.rows, pool.derivatives)
