"""One round of maximisation over all stages: batched where they are alike, and shared among ranks."""

import time
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pontryagin.control.hamiltonian import Hamiltonians, SweptStage
from pontryagin.control.tensors import widest_float
from pontryagin.optim.ranks import share_out


class Proposal(NamedTuple):
    """New values for the parameters, and sums over stages in the units of the Hamiltonians that were maximised."""

    values: dict[Tensor, Tensor]
    gain: float
    state_error: float
    costate_error: float
    augmented_gain: float
    penalty_rise: float


class StageSolver:
    """Remembers between steps which structures cannot be batched, and what each stage costs."""

    def __init__(self, batched: bool) -> None:
        self._batched = batched
        self._unbatchable: set[Hashable] = set()
        self._seconds: dict[nn.Module, float] = {}

    def pose(
        self,
        stages: list[SweptStage],
        build: Callable[[list[SweptStage]], Hamiltonians],
        group: "dist.ProcessGroup | None",
    ) -> list[Hamiltonians]:
        """This rank's problems."""
        alike: dict[Hashable, list[SweptStage]] = {}
        for stage in stages:
            alike.setdefault(stage.structure() if self._batched else id(stage), []).append(stage)
        jobs = list(alike.items())
        if group is not None:
            ranks = dist.get_world_size(group)
            jobs = [(key, same[i::ranks]) for key, same in jobs for i in range(min(ranks, len(same)))]
            owners = share_out([sum(self._seconds.get(s.module, 1.0) for s in same) for _, same in jobs], ranks)
            jobs = [job for job, owner in zip(jobs, owners, strict=True) if owner == dist.get_rank(group)]
        problems = []
        for key, same in jobs:
            if len(same) > 1 and key not in self._unbatchable:
                try:
                    if (together := build(same)).reproduces_sweep:
                        problems.append(together)
                        continue
                except RuntimeError:  # vmap cannot run everything, such as control flow that depends on data.
                    pass
                self._unbatchable.add(key)
            problems += [build([stage]) for stage in same]
        return problems

    def solve(
        self,
        stages: list[SweptStage],
        problems: list[Hamiltonians],
        maximise: Callable[[Hamiltonians], Tensor],
        shares: dict[Tensor, float],
        group: "dist.ProcessGroup | None",
    ) -> Proposal:
        """Each parameter goes its share of the way to the maximiser. A stage whose H̃ did not rise stays."""
        values: dict[Tensor, Tensor] = {}
        device = stages[0].calls[0].output.device
        sums, seconds = (
            torch.zeros(5, dtype=torch.float64, device="cpu"),
            dict.fromkeys([stage.module for stage in stages], 0.0),
        )
        for problem in problems:
            began = time.perf_counter()
            best = maximise(problem)
            if best.shape != problem.start.shape:
                raise ValueError(
                    f"The maximiser returned {tuple(best.shape)} for a start of {tuple(problem.start.shape)}."
                )
            theta = problem.start
            if best is not problem.start:
                share = problem.spread([[shares[p] for p in stage.parameters.values()] for stage in problem.stages])
                theta = torch.lerp(problem.start, best.detach(), share)
                terms = problem.terms(theta)
                augmented = problem.augmented(theta, terms)
                rose = augmented > 0
                figures = torch.stack([*terms, augmented, problem.penalty_rise(theta)])
                sums += torch.where(rose, figures, 0).sum(1).cpu()
                theta = torch.where(rose[:, None], theta, problem.start)
            for name, stacked in problem.unflatten(theta).items():
                values.update(zip([stage.parameters[name] for stage in problem.stages], stacked, strict=True))
            seconds.update({s.module: (time.perf_counter() - began) / len(problem.stages) for s in problem.stages})
        if group is not None:
            # Every value has one owner, and the others add zeros, so the sum is exact.
            parameters = [p for stage in stages for p in stage.parameters.values()]
            flat = torch.cat([(values[p] if p in values else torch.zeros_like(p)).flatten() for p in parameters])
            figures = torch.cat([sums, sums.new_tensor(list(seconds.values()))]).to(device, widest_float(device))
            dist.all_reduce(flat, group=group)
            dist.all_reduce(figures, group=group)
            parts = flat.split([p.numel() for p in parameters])
            values = {p: part.view_as(p) for p, part in zip(parameters, parts, strict=True)}
            sums, self._seconds = figures[:5], dict(zip(seconds, figures[5:].tolist(), strict=True))
        return Proposal(values, *sums.tolist())
