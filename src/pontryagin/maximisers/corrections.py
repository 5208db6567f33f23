"""Successive approximations: a Levenberg-Marquardt move, corrected for the way the residual curves along it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pontryagin.curvature.damped import DampedSystem

_SHORTFALL = 0.1  # Correct until the loss misses its promise by less than this share of the promised fall,
_NEGLIGIBLE = 1e-4  # and by less than the promised loss itself, or this share of the old one.
# The first trials often raise the loss a millionfold and still converge, so it is the corrections that must shrink.
_SHRINKAGE, _PATIENCE = 0.9, 5
_MIXED, _MIXING_RIDGE = 10, 1e-10


class Trial(NamedTuple):
    move: Tensor | None  # The best one tried; None if none lowered the loss
    fall: float  # As a share of the loss
    promised: float  # The fall that the linear model predicted
    sweeps: int


def _anderson(guesses: list[Tensor], gaps: list[Tensor]) -> Tensor:
    """The affine mix of the guesses whose gaps come closest to cancelling (Anderson 1965)."""
    stacked = torch.stack(gaps)
    products = stacked @ stacked.T
    products.diagonal().mul_(1 + _MIXING_RIDGE)
    shares = torch.linalg.solve_ex(products, products.new_ones(len(gaps))).result
    return guesses[-1] + (shares / shares.sum()) @ (torch.stack(guesses) - guesses[-1])


def corrected_move(
    residual: Tensor, system: DampedSystem, sweep: Callable[[Tensor], Tensor], corrections: int
) -> Trial:
    """Seeks the move v with Jᵀ r(θ + v) + ρv = 0, keeping the J and the factor that `system` holds for θ.

    Args:
        residual: r(θ), not all zero.
        system: The damped problem at θ, factorised.
        sweep: From v to r(θ + v), which may overflow.
        corrections: The most times to solve again. With 0 this is the plain move.
    """
    size, guess = system.jacobian.shape[1], system.refine(None, residual)
    loss, promised = torch.stack([residual @ residual, system.promised_fall(guess, residual)]).tolist()
    enough = loss - promised + min(_SHORTFALL * promised, loss - promised + _NEGLIGIBLE * loss)
    best, least, least_gap, stagnant = None, loss, math.inf, 0
    guesses: list[Tensor] = []
    gaps: list[Tensor] = []
    while True:
        reached = sweep(guess[:size])
        correction = system.refine(guess, reached)
        guesses.append(guess + correction)
        gaps.append(correction[:size])
        now, gap = torch.stack([reached @ reached, gaps[-1].norm()]).tolist()
        if now < least:
            best, least = guess[:size], now
        stagnant, least_gap = 0 if gap < _SHRINKAGE * least_gap else stagnant + 1, min(gap, least_gap)
        hopeless = stagnant >= _PATIENCE or not 0 < gap < math.inf or not math.isfinite(now)
        if now <= enough or hopeless or len(gaps) > corrections:
            return Trial(best, 1 - least / loss, promised / loss, len(gaps))
        guess = _anderson(guesses[-_MIXED:], gaps[-_MIXED:])


def sampled_move(residual: Tensor, gradient: Tensor, system: DampedSystem, sweep: Callable[[Tensor], Tensor]) -> Trial:
    """The move −(JᵀJ + ρI)⁻¹ g. J holds a sample of the rows, but g is over them all, so a short move descends."""
    move = -system.precondition(gradient)
    change, reached = system.jacobian @ move, sweep(move)
    figures = [residual @ residual, reached @ reached, -2 * gradient @ move - change @ change]
    loss, now, promised = torch.stack(figures).tolist()
    return Trial(move, 1 - now / loss, promised / loss, 1) if now < loss else Trial(None, 0.0, promised / loss, 1)
