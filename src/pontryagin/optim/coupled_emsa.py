"""CoupledEMSA: all layers maximise their Hamiltonians together, for a loss that is a sum of squares."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from pontryagin.control.replay import RandomState
from pontryagin.control.terms import (
    Residuals,
    Terms,
    as_terms,
    check_repeated,
    check_same_shapes,
    check_slopes,
    check_trainable,
    flatten,
)
from pontryagin.control.unknowns import Model, Unknowns
from pontryagin.curvature.damped import DampedSystem, rows_that_fit
from pontryagin.curvature.linearised import Linearised, Weighting, linearise
from pontryagin.errors import InputError
from pontryagin.maximisers.corrections import Pull, Trial, corrected_move, sampled_move
from pontryagin.optim.checks import check_not_constrained, check_not_negative, check_not_sharded
from pontryagin.optim.damping import FIRST_RHO, search
from pontryagin.optim.saved import progress_of, with_progress

DEFAULT_CORRECTIONS = 40
DEFAULT_MEMORY = 2e9
FRESH_MOMENTUM = 0.6  # For steps that each have fresh rows
_LONGEST_COEFFICIENT_MOVE = 1.0  # In its own units
_SAVED = ("rho", "steps", "rejected_steps", "term_weights")


class CoupledEMSA(torch.optim.Optimizer):
    """Minimises a sum of squares ‖r‖² to many digits: call `step(residuals)`, with no `backward` or `zero_grad`.

    A step is Levenberg and Marquardt's, v = argmin ‖r + J v‖² + ρ‖v‖², corrected by further sweeps at the moved
    weights. It is taken only if it lowers the loss, and ρ adapts. `solve` adds a warm start, fresh points and a stop.

    Args:
        model: A module, a parameter, or a list or dict of them. float32 limits the accuracy: use `model.double()`.
        lr: ρ is raised to keep a move this short, momentum apart. Noisy mini-batches need one that decays, as from 2.
        momentum: The damping draws a move towards this share of the last one. It helps when each step has fresh rows.
        weight_decay: λ in a further term λ/2 ‖W‖² of the loss, over all weights but vectors and scalars.
        weights: A weight for each named term, in the loss Σ weight · mean(term²). By default terms are balanced at
            each step, so that each has the same share of the trace of JᵀJ.
        corrections: The most corrections to a move. With 0, and one term or `weights`, it is Levenberg-Marquardt.
        max_memory: Bytes for the Jacobian and the solve. Past it, a step works from a sample of the rows.

    Attributes:
        rho: The damping, as a share of that trace.
        term_weights: The weights that the latest step used.
        fall: The share by which it lowered their loss. 0 means that no move did, and the weights are as they were.
        promised_fall: The share that the linear model predicted.
        leverages: For each term, about the share of its rows that the step was free to fit exactly. They cost a solve,
            so they are 0 unless `measures_leverages` is set.
        rejected_steps: Trials that did not lower the loss, or overflowed, and were tried again with a larger ρ.
    """

    def __init__(
        self,
        model: Model,
        lr: float = math.inf,
        *,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        weights: Mapping[str, float] | None = None,
        corrections: int = DEFAULT_CORRECTIONS,
        max_memory: float = DEFAULT_MEMORY,
    ) -> None:
        self.unknowns = Unknowns(model)
        options = {"weight_decay": weight_decay, "corrections": corrections, "max_memory": max_memory}
        check_not_negative(**options)
        if not lr >= 0 or not 0 <= momentum < 1:
            raise ValueError(f"lr must be 0 or more, and momentum from 0 to below 1, not {lr} and {momentum}.")
        for name, weight in (weights or {}).items():
            if not 0 < weight < math.inf:
                raise ValueError(f"The weight of the term {name!r} must be a finite number above 0, not {weight}.")
        super().__init__(self.unknowns.parameters, {"lr": lr, "momentum": momentum, **options})
        check_not_sharded(self.unknowns.networks, "CoupledEMSA")
        check_not_constrained(self.unknowns.networks, self.param_groups, "CoupledEMSA")
        self.weighting = Weighting(None if weights is None else {str(k): float(w) for k, w in weights.items()})
        self.rho, self.steps, self.rejected_steps = FIRST_RHO, 0, 0
        self.fall = self.promised_fall = 0.0
        self.term_weights: dict[str, float] = {}
        self.leverages: dict[str, float] = {}
        self.measures_leverages = False
        self._latest: dict[str, float] = {}
        for coefficient in self.unknowns.coefficients.values():
            size = coefficient.detach().abs()
            self.state[coefficient]["unit"] = torch.where(size > 0, size, 1)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:
            raise ValueError("CoupledEMSA moves all unknowns together. Build a new one from a list of them all.")
        super().add_param_group(param_group)

    def __getstate__(self) -> dict[str, Any]:
        own = ("unknowns", "weighting", "fall", "promised_fall", "leverages", "measures_leverages", "_latest", *_SAVED)
        return {**super().__getstate__(), **{name: getattr(self, name) for name in own}}

    @property
    def diagnostics(self) -> dict[str, float]:
        """Figures about the latest step."""
        return {"rho": self.rho, "rejected_steps": self.rejected_steps, **self._latest}

    @property
    def most_rows(self) -> int:
        """How many rows of the Jacobian `max_memory` allows."""
        entries = self.param_groups[0]["max_memory"] / self.unknowns.parameters[0].element_size()
        return rows_that_fit(self.unknowns.size, entries)

    def units(self) -> Tensor | None:
        """What a move of each unknown is measured in: 1 for a weight, and its own size for a coefficient."""
        if not self.unknowns.coefficients:
            return None
        units = torch.ones_like(self.unknowns.vector())
        parts = self.unknowns.split(units)
        for name, coefficient in self.unknowns.coefficients.items():
            parts[name].copy_(torch.maximum(coefficient.detach().abs(), self.state[coefficient]["unit"]))
        return units

    def linearise(self, terms: Terms, weighting: Weighting | None = None) -> Linearised:
        """The weighted problem at the present weights, within `max_memory`."""
        parameters = self.unknowns.parameters
        if {parameter.dtype for parameter in parameters} not in ({torch.float32}, {torch.float64}):
            raise InputError("CoupledEMSA needs all unknowns in float64, or all in float32. Call model.double().")
        if not all(parameter.requires_grad for parameter in parameters):
            raise InputError("A parameter was frozen after CoupledEMSA was built. Build a new one.")
        if self.most_rows < len(terms):
            raise InputError(f"max_memory is too small for {self.unknowns.size:,} weights. Raise it, or use FastEMSA.")
        return linearise(terms, parameters, self.units(), weighting or self.weighting, self.most_rows)

    @torch.enable_grad()
    def step(self, residuals: Callable[[], Residuals]) -> Tensor:  # type: ignore[override]
        """Returns the sum of the terms' mean squares before the step.

        `residuals()` gives a tensor, or a dict of named ones, by any autograd code. It is called several times, and
        sees the same draws from PyTorch's global generator each time.
        """
        if not callable(residuals):
            raise TypeError("step needs a function that computes the residuals: step(lambda: model(x) - y).")
        random = RandomState(self.unknowns.device)

        def again() -> Terms:
            with random.replayed():
                return as_terms(residuals())

        terms = as_terms(residuals())
        if not self.steps:
            check_trainable(terms, self.unknowns.parameters)
            check_repeated(terms, again())
        problem = self.linearise(terms)
        if not self.steps:
            check_slopes(terms, problem.slopes)
        terms = {name: term.detach() for name, term in terms.items()}
        start, units = self.unknowns.vector(), self.units()
        coefficients = None if units is None else self.unknowns.is_coefficient()
        refused = torch.full_like(problem.residual, torch.nan)

        def moved(move: Tensor | None) -> Tensor:
            return start if move is None else start + (move if units is None else move * units)

        def sweep(move: Tensor) -> Tensor:
            # A longer move tends to saturate a formula, and strand the fit on a plateau.
            if coefficients is not None and move[coefficients].abs().max() > _LONGEST_COEFFICIENT_MOVE:
                return refused
            self.unknowns.place(moved(move))
            try:
                reached = again()
            except torch.linalg.LinAlgError:  # As much an overflow as NaN is
                return refused
            check_same_shapes(terms, reached)
            return flatten(reached).to(start.dtype) * problem.row_scales

        move = None
        try:
            move = self._search(problem, sweep)
        finally:
            self.unknowns.place(moved(move))
        self.steps, self.term_weights = self.steps + 1, problem.weights
        if self.param_groups[0]["momentum"]:
            for name, part in self.unknowns.split(torch.zeros_like(start) if move is None else move).items():
                self.state[self.unknowns.named[name]]["move"] = part.clone()
        return torch.stack([term.square().mean() for term in terms.values()]).sum()

    def _search(self, problem: Linearised, sweep: Callable[[Tensor], Tensor]) -> Tensor | None:
        group, residual, sample = self.param_groups[0], problem.residual, problem.sample
        # A move from the whole gradient is not refined, and divides by ρ, which magnifies a rough factor's errors.
        system = DampedSystem(problem.jacobian, rough=sample is None)
        decay, last = group["weight_decay"] / 2 / problem.scale, [self.state[p].get("move") for p in group["params"]]
        decayed = self.unknowns.in_matrices() if decay else 0.0
        weights, carried = self.unknowns.vector() * decayed if decay else 0.0, None
        if group["momentum"] and last[0] is not None:
            carried = group["momentum"] * torch.cat([part.flatten() for part in last])

        def penalty(move: Tensor) -> Tensor | float:
            return decay * (weights + move * decayed).square().sum() if decay else 0.0

        def attempt(rho: float) -> Trial:
            nonlocal carried
            system.factorise(rho + decay)
            pull = None
            if decay or carried is not None:
                pull = Pull((rho * (0 if carried is None else carried) - decay * weights) / system.rho, penalty)
            carried = None  # It may be why a trial fails.
            if sample is None:
                return corrected_move(residual, system, sweep, group["corrections"], pull)
            return sampled_move(residual, sample, system, sweep, group["corrections"], pull)

        trials, self.leverages = [Trial(None, 0.0, 0.0, 0)], dict.fromkeys(problem.weights, 0.0)
        if (loss := float(residual @ residual)) and group["lr"] > 0:
            floor = loss / (2 * float(group["lr"])) ** 2  # No move is longer than ‖r‖ / 2√ρ.
            self.rho, trials = search(self.rho, attempt, torch.finfo(residual.dtype).eps, floor)
            if self.measures_leverages:
                means = torch.stack([part.mean() for part in system.rough_leverages().split(problem.sizes)])
                self.leverages = dict(zip(problem.weights, means.tolist(), strict=True))
        move, self.fall, self.promised_fall, _ = trials[-1]
        self.rejected_steps += len(trials) - 1
        sweeps = sum(trial.sweeps for trial in trials)
        self._latest = {"rows": sum(problem.sizes), "sweeps": sweeps, "autograd_passes": problem.autograd_passes}
        return move

    def state_dict(self) -> dict[str, Any]:
        progress = {name: getattr(self, name) for name in _SAVED}
        progress |= {"ceilings": dict(self.weighting.ceilings), "shares": dict(self.weighting.shares)}
        return with_progress(super().state_dict(), "CoupledEMSA", progress)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        progress = progress_of(state_dict, "CoupledEMSA")
        super().load_state_dict(state_dict)
        self.param_groups[0] = self.defaults | self.param_groups[0]
        for name in _SAVED:
            setattr(self, name, progress[name])
        self.weighting.ceilings = dict(progress["ceilings"])
        self.weighting.shares = dict(progress.get("shares", {}))
