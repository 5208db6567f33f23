"""What the recipe blends: a few networks of one kind, with their outputs on rows that they have not seen."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from pontryagin.models.networks import Architecture
from pontryagin.tabular.folds import Rows
from pontryagin.tabular.scores import outputs_of
from pontryagin.training.run import History

# The finished mean errs less than one network did on its fold, and more than on rows that it has seen. As in Efron's
# .632 estimate, a mix of the two stands for it.
SEEN_SHARE = 0.2


@dataclass
class Part:
    """`unseen` is (rows, outputs), as `Rows.out_of_fold` gives it. A part for one `target` has only its outputs."""

    prior: ClassVar[float] = 0.5  # How hard the blend leans towards it, in units of one row's log likelihood

    name: str
    architectures: list[Architecture]
    networks: list[nn.Sequential]
    unseen: Tensor
    histories: list[History] = field(default_factory=list)
    target: int | None = None
    says: list[float] | None = None  # How much each network counts, if not all alike

    @property
    def portions(self) -> Tensor:
        says = torch.tensor(self.says or [1.0] * len(self.networks), dtype=torch.float64)
        return says / says.sum()

    def learn(self, rows: Rows) -> None:
        """Once all is chosen, carry on with `rows`: those of before with no fold kept out, and maybe more below."""

    def refresh_unseen(self, rows: Rows, share: float) -> None:
        """Move `unseen` by that share towards what the networks now give together."""
        judged = self.unseen.isfinite().all(1).nonzero()[:, 0]
        now = np.average([outputs_of(network, rows.x[judged].numpy()) for network in self.networks], 0, self.says)
        self.unseen[judged] = self.unseen[judged].lerp(torch.from_numpy(now).double(), share)


def minimise(objective: Callable[[Tensor], Tensor], start: Tensor, iterations: int = 50) -> Tensor:
    """A small smooth problem, by L-BFGS."""
    point = start.clone(memory_format=torch.contiguous_format).requires_grad_()
    optimizer = torch.optim.LBFGS(
        [point], max_iter=iterations, history_size=10, tolerance_change=1e-7, line_search_fn="strong_wolfe"
    )

    def closure() -> Tensor:
        optimizer.zero_grad()
        (value := objective(point)).backward()
        return value

    optimizer.step(closure)
    return point.detach()
