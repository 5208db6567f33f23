"""FastEMSA on the residuals: the warm start of a solve, and the whole of one that is too large for coupled steps."""

from collections.abc import Mapping

import torch

from pontryagin.control.terms import Terms
from pontryagin.control.unknowns import Unknowns
from pontryagin.optim.fast_emsa import FastEMSA
from pontryagin.training.schedule import Rates, warmup_decay


class FirstOrder:
    def __init__(self, unknowns: Unknowns, weights: Mapping[str, float] | None) -> None:
        self._parameters, self._weights = unknowns.parameters, weights or {}
        coefficients = set(unknowns.coefficients.values())
        layers = [parameter for parameter in unknowns.parameters if parameter not in coefficients]
        groups = [{"params": group} for group in (layers, *([c] for c in unknowns.coefficients.values()))]
        self.optimizer = FastEMSA(unknowns.networks, params=groups, distributed=False)
        for group in self.optimizer.param_groups[1:]:  # A coefficient moves in proportion to its size.
            group["lr"] *= float(group["params"][0].detach().abs().mean()) or 1.0
        self._rates = Rates(self.optimizer, warmup_decay)

    def step(self, terms: Terms, progress: float) -> float:
        """Returns the loss, and leaves each `.grad` as it was."""
        loss = torch.stack([self._weights.get(name, 1.0) * term.square().mean() for name, term in terms.items()]).sum()
        held = [parameter.grad for parameter in self._parameters]
        try:
            self.optimizer.zero_grad()
            # The graph is retained because the user's function may hold a part that was built beforehand.
            loss.backward(inputs=self._parameters, retain_graph=True)
            self._rates.before_step(progress)
            self.optimizer.step()
        finally:
            for parameter, gradient in zip(self._parameters, held, strict=True):
                parameter.grad = gradient
        return float(loss.detach())
