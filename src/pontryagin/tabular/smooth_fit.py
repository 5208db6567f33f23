"""Small networks for one smooth target, fitted by `CoupledEMSA` under a prior that the evidence sets.

The loss is ‖r‖² + σ² Σ α‖w‖², with one α for each input's weights and for each other tensor, so an input that does not
matter is switched off. MacKay's (1992) updates set each α and σ² from γ, the number of weights that the data fix.
"""

from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Self

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from pontryagin.curvature.jacobian import jacobian_of
from pontryagin.models.networks import Architecture
from pontryagin.optim.coupled_emsa import CoupledEMSA
from pontryagin.tabular.folds import Rows
from pontryagin.tabular.part import SEEN_SHARE, Part
from pontryagin.training.run import Run

MOST_INPUTS, MOST_TARGETS, FEWEST_ROWS = 40, 12, 8
_MOST_ROWS = 3000
_ACTIVATIONS = ("silu", "tanh", "gelu")  # Networks that differ err differently, and their mean errs less.
_ROUNDS, _LAST_ROUNDS, _STEPS_IN_A_ROUND, _CORRECTIONS = 14, 3, 3, 8
_FIRST_NOISE, _LEAST_NOISE = 1e-3, 1e-14
_LARGEST_CHANGE = 6.0  # Of an α in one round. Early in a fit, the evidence would prune what is not yet learnt.
_SETTLED, _SETTLED_ROUNDS = 0.06, 2  # The change in the noise's variance
_UNEXPLAINED = 0.6  # Of the target's variance
_FEWEST_SPARE_ROWS = 5
_STUCK = 8  # A network whose squared error is this many times the best one's is in a poor minimum.


class _Posterior:
    """One network, with the noise and the prior that go with it."""

    left_out: Tensor  # Each row's output as it would be had that row been left out, to first order
    error: float  # The mean squared error of those
    spare: float  # The rows less the weights that they fix

    def __init__(self, architecture: Architecture, inputs: int) -> None:
        self.architecture, self.network = architecture, architecture.build((inputs,), 1).double()
        first, *others = self.network.parameters()
        groups = [torch.full([tensor.numel()], inputs + place) for place, tensor in enumerate(others)]
        self._groups = torch.cat([torch.arange(inputs).repeat(len(first)), *groups])
        self._alphas, self._noise = torch.ones(inputs + len(others), dtype=torch.float64), _FIRST_NOISE
        self.run = Run()

    def fit(self, rows: Rows, rounds: int) -> None:
        x, y, roots = rows.x.double(), rows.y[:, 0].double(), (rows.weights / rows.weights.mean()).double().sqrt()
        sizes = {"rows": len(x), "prior": len(self._groups)}  # As weights, they turn each term's mean into a sum.
        optimizer, calm = CoupledEMSA(self.network, weights=sizes, corrections=_CORRECTIONS), 0
        optimizer.rho = self.run.history["rho"][-1] if self.run.steps else optimizer.rho

        def residuals() -> dict[str, Tensor]:
            weights = parameters_to_vector(self.network.parameters())
            return {"rows": (self.network(x)[:, 0] - y) * roots, "prior": weights * pull}

        for _ in range(rounds):
            pull, before = self._penalties().sqrt(), self._noise
            for _ in range(_STEPS_IN_A_ROUND):
                optimizer.step(residuals)
                with torch.no_grad():
                    errors = residuals()["rows"]
                self.run.record(step=self.run.steps + 1, loss=float(errors.square().mean()), rho=optimizer.rho)
            outputs = self.network(x) * roots[:, None]
            jacobian = jacobian_of([outputs], list(self.network.parameters()))[0].written_out()
            covariance = self._weigh_evidence(jacobian, errors)
            calm = calm + 1 if abs(self._noise / before - 1) < _SETTLED else 0
            if calm >= _SETTLED_ROUNDS:
                break
        leverages = ((jacobian @ covariance) * jacobian).sum(1)
        self.spare = len(x) - float(leverages.sum())
        errors = errors / (1 - leverages).clamp_min(1e-6)
        self.left_out, self.error = y + errors / roots, float(errors.square().mean())

    @property
    def judges_itself(self) -> bool:
        """A network that passes through nearly all its rows has errors of 0, whatever the leverages make of them."""
        return self.spare >= _FEWEST_SPARE_ROWS

    def _penalties(self) -> Tensor:
        return self._noise * self._alphas[self._groups]

    @torch.no_grad()
    def _weigh_evidence(self, jacobian: Tensor, errors: Tensor) -> Tensor:
        """Updates the prior and the noise, and returns (JᵀJ + σ²α)⁻¹."""
        hessian, penalties = jacobian.T @ jacobian, self._penalties()
        penalties = penalties + 1e-15 * hessian.trace()  # Outweighs rounding
        covariance = torch.cholesky_inverse(torch.linalg.cholesky(hessian + penalties.diag()))
        fixed = self._groups.bincount((1 - penalties * covariance.diagonal()).clamp(0, 1))
        sizes = self._groups.bincount(parameters_to_vector(self.network.parameters()).square())
        alphas = (fixed + 1e-2) / (sizes + 1e-6)
        self._alphas = alphas.clamp(self._alphas / _LARGEST_CHANGE, self._alphas * _LARGEST_CHANGE)
        noise = max(_LEAST_NOISE, float(errors @ errors / (len(errors) - fixed.sum()).clamp_min(1)))
        # A fit that is slow to start looks like pure noise, and the prior for that would keep it from ever starting.
        self._noise = noise if noise < _UNEXPLAINED else min(noise, self._noise * _LARGEST_CHANGE)
        return covariance


@dataclass(kw_only=True)
class SmoothFit(Part):
    posteriors: list[_Posterior] = field(default_factory=list)
    fold_errors: list[float] = field(default_factory=list)  # Each network's mean squared error on its own fold

    @classmethod
    def begun(cls, rows: Rows, target: int) -> Self:
        """With one network, whose fold shows whether more are worth their time."""
        (part := cls("smooth", [], [], torch.empty(0), target=target)).grow(rows, 1)
        return part

    def own(self, rows: Rows) -> Rows:
        assert self.target is not None
        return replace(rows, y=rows.y[:, self.target, None], targets=[rows.targets[self.target]])

    def grow(self, rows: Rows, networks: int) -> None:
        rows, inputs = self.own(rows), rows.x.shape[1]
        width = min(10 if len(rows) < 200 else 14 if len(rows) < 700 else 16, max(8, 240 // inputs))
        for fold in range(len(self.posteriors), networks):
            torch.default_generator.manual_seed(1000 * rows.seed + fold)
            architecture = Architecture("mlp", width, 2, _ACTIVATIONS[fold % len(_ACTIVATIONS)])
            self.posteriors.append(posterior := _Posterior(architecture, inputs))
            fitting = rows[rows.folds != fold]
            posterior.fit(fitting[fitting.sample(_MOST_ROWS)], _ROUNDS)
        self.unseen = rows.out_of_fold([posterior.network for posterior in self.posteriors])
        folds = [rows.folds == fold for fold in range(networks)]
        self.fold_errors = [float(rows[own].losses(self.unseen[own])) for own in folds]
        self.unseen[~torch.isin(rows.folds, torch.tensor(self._keep_the_sound()))] = torch.nan

    def _keep_the_sound(self) -> list[int]:
        """Networks that cannot judge themselves stand or fall together, since one fold's few rows say little."""
        others = [error for own, error in zip(self.posteriors, self.fold_errors, strict=True) if not own.judges_itself]
        errors = [own.error if own.judges_itself else fmean(others) for own in self.posteriors]
        sound = [fold for fold, error in enumerate(errors) if error <= _STUCK * min(errors)]
        says = dict.fromkeys(sound, 1.0)
        # One network cannot disagree with itself, and disagreement is what widens the intervals where rows are few.
        if len(sound) == 1 < len(errors):
            second = sorted(range(len(errors)), key=errors.__getitem__)[1]
            says[second] = min(errors) / errors[second]
        kept, self.says = [self.posteriors[fold] for fold in says], list(says.values())
        self.architectures, self.networks = [own.architecture for own in kept], [own.network for own in kept]
        self.histories = [own.run.history for own in kept]
        return sound

    def learn(self, rows: Rows) -> None:
        """On clean data, the mean of the refitted networks errs several times less than one did on its fold."""
        rows = self.own(rows)
        sample = rows.sample(_MOST_ROWS)
        for posterior in self.posteriors:
            posterior.fit(rows[sample], _LAST_ROUNDS)
        sound = [self.posteriors[fold] for fold in self._keep_the_sound()]
        if 2 * len(judges := [own for own in sound if own.judges_itself]) < len(sound):
            self.refresh_unseen(rows, SEEN_SHARE)
            return
        left_out, earlier = torch.stack([own.left_out for own in judges]).mean(0), sample < len(self.unseen)
        self.refresh_unseen(rows, 1.0)  # Right for the rows outside the sample
        self.unseen[sample[earlier], 0] = left_out[earlier]
