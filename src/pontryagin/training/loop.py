"""The training loop behind `fit`, with all that must be saved to carry it on."""

import copy
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pontryagin.control.replay import RandomState, device_of
from pontryagin.control.tensors import Batch
from pontryagin.errors import InputError
from pontryagin.training.batches import Batches, LoaderBatches, is_finite
from pontryagin.training.guesses import Guesses
from pontryagin.training.run import Run
from pontryagin.training.schedule import Budget, Rates
from pontryagin.training.steps import Step
from pontryagin.training.stopping import Stopping
from pontryagin.training.storage import load_checkpoint, save_checkpoint
from pontryagin.training.team import Team
from pontryagin.training.verdict import BLOWN_UP, Evidence, judge

CHECKS = 40
_LONGEST_CHECK_INTERVAL = 1000
_WATCHED_WEIGHTS = 256  # Of each parameter, to tell how far a run has moved it


def _match_layouts(optimizer: Optimizer) -> None:
    """Saved tensors are contiguous, and a fused step pairs a weight with its moments by their places in memory."""
    for parameter in (p for group in optimizer.param_groups if group.get("fused") for p in group["params"]):
        for name, value in (state := optimizer.state.get(parameter, {})).items():
            if parameter.ndim and isinstance(value, Tensor) and value.shape == parameter.shape:
                state[name] = torch.empty_like(parameter).copy_(value)


@dataclass
class _Standing:
    """The best weights so far, by validation score or else by recent training loss."""

    weights: dict[str, Any] = field(default_factory=dict)
    score: float = math.inf
    step: int = 0
    checks_since: int = 0
    last_check: int = 0
    last_check_seconds: float = 0.0
    elapsed: float = 0.0


@dataclass
class Loop:
    model: nn.Module
    optimizer: Optimizer
    batches: Batches
    step: Step
    validate: Callable[[], float] | None
    check_every: int | None
    budget: Budget
    rates: Rates
    stopping: Stopping
    team: Team
    checkpoint: Path | None
    checkpoint_seconds: float
    outside: list[Tensor]  # Trained, but not part of the model
    guesses: Callable[[], Guesses | None]
    run: Run = field(default_factory=Run)
    _best: _Standing = field(default_factory=_Standing)
    _best_outside: list[Tensor] = field(default_factory=list)
    _bad_batch: int | None = None
    _gaps_are_usual: bool | None = None

    def train(self, show: Callable[[float, float], None]) -> Run:
        """`show` is told the share of the budget spent and the loss, after each step."""
        start = self._some_weights()
        if self.checkpoint and self.team.agree(self.checkpoint.exists()):
            self._load(self.checkpoint)
        else:
            self._keep(self._validation_score() if self.validate else math.inf)
        try:
            if not self.run.stop_reason:
                self._steps(show)
        except KeyboardInterrupt:
            self.run.stop_reason = "interrupted"
            if self.validate and self.team.size == 1 and self.run.steps > self._best.last_check:
                self._check()
        finally:
            self.rates.finish()
        try:
            self._judge(start)
        except KeyboardInterrupt:
            self.run.stop_reason = "interrupted"
        self._settle()
        return self.run

    def _steps(self, show: Callable[[float, float], None]) -> None:
        run, clock, best = self.run, time.perf_counter, self._best
        began, saved, training_seconds = clock() - best.elapsed, best.elapsed, run.seconds
        batches = self.batches.from_step(run.steps)
        while not run.stop_reason:
            step_began = clock()
            # Rates are read at the middle of a step, so that neither the first nor the last is wasted.
            self.rates.before_step(self.budget.spent(run.steps + 0.5, best.elapsed * (1 + 0.5 / max(1, run.steps))))
            loss, rate = self._step(next(batches)), float(self.optimizer.param_groups[0]["lr"])
            self.rates.after_step()
            training_seconds += clock() - step_began
            diagnostics = getattr(self.optimizer, "diagnostics", {})
            run.record(step=run.steps + 1, seconds=training_seconds, loss=loss, lr=rate, val=None, **diagnostics)
            best.elapsed = clock() - began
            if self.budget.seconds or self.checkpoint:
                best.elapsed = self.team.agree(best.elapsed)
            run.stop_reason = self._reason_from_training()
            if (run.stop_reason and run.stop_reason != "diverged") or self._check_is_due():
                run.stop_reason = self._check() or run.stop_reason
            if self.checkpoint and (run.stop_reason or best.elapsed - saved >= self.checkpoint_seconds):
                self._save(self.checkpoint)
                saved = best.elapsed
            show(self.budget.spent(run.steps, best.elapsed), loss)

    def _step(self, batch: Batch) -> float:
        loss = float(self.step(batch))
        self._note_bad_batch(batch, loss)
        return loss

    def _note_bad_batch(self, batch: Batch, loss: float) -> None:
        if self._gaps_are_usual is None:  # Some models take NaN for a missing value, or infinity for a mask.
            self._gaps_are_usual = math.isfinite(loss) and not is_finite(batch)
        if math.isfinite(loss) or self._gaps_are_usual:
            self._bad_batch = None
        elif math.isfinite(self.run.history.get("loss", [0])[-1]) and not is_finite(batch):
            self._bad_batch = self.run.steps + 1

    def _reason_from_training(self) -> str:
        losses = self.run.history["loss"]
        if self.stopping.diverged(losses, self.model):
            return "diverged"
        if self.budget.steps and self.run.steps >= self.budget.steps:
            return "steps"
        if self.budget.seconds and self._best.elapsed >= self.budget.seconds:
            return "max_seconds"
        return "converged" if self.stopping.converged(losses, min(max(10, self.batches.per_epoch or 0), 100)) else ""

    def _check_is_due(self) -> bool:
        steps, seconds = self.run.steps - self._best.last_check, self._best.elapsed - self._best.last_check_seconds
        if self.check_every:
            return steps >= self.check_every
        return steps >= _LONGEST_CHECK_INTERVAL or CHECKS * self.budget.spent(steps, seconds) >= 1

    def _validation_score(self) -> float:
        assert self.validate is not None
        self.team.copy_leader(self.model)
        score = self.team.agree(self.validate())
        return math.inf if math.isnan(score) else score

    def _check(self) -> str:
        run, best = self.run, self._best
        score = self._validation_score() if self.validate else fmean(run.history["loss"][best.last_check :])
        best.last_check, best.last_check_seconds, best.checks_since = run.steps, best.elapsed, best.checks_since + 1
        # Without validation the starting weights have no score, and must still be preferred to ones that blew up.
        sound = self.validate or (self._weights_are_finite() and not score > BLOWN_UP * run.history["loss"][0] > 0)
        if score < best.score and sound:
            self._keep(score)
        if not self.validate:
            return ""
        run.history["val"][-1] = score
        self.rates.after_validation(score)
        return self.stopping.after_validation(score, best.checks_since)

    def _weights_are_finite(self) -> bool:
        return all(parameter.isfinite().all() for parameter in (*self.model.parameters(), *self.outside))

    def _some_weights(self) -> Tensor:
        trained = (p.detach().flatten() for group in self.optimizer.param_groups for p in group["params"])
        return torch.cat([p[:: 1 + len(p) // _WATCHED_WEIGHTS].cpu().to(torch.cdouble) for p in trained])

    def _judge(self, start: Tensor) -> None:
        if not self._weights_are_finite():
            self.run.stop_reason = "diverged"
        movement = float((self._some_weights() - start).norm() / start.norm())
        evidence = Evidence(self.optimizer, self.guesses, movement, self._bad_batch)
        self.run.stop_reason, self.run.explanation = judge(self.run, evidence)

    @torch.no_grad()
    def _set_outside(self, values: list[Tensor]) -> None:
        for tensor, value in zip(self.outside, values, strict=False):  # A checkpoint may hold none.
            tensor.copy_(value)

    def _keep(self, score: float) -> None:
        best = self._best
        best.weights, best.score, best.step = copy.deepcopy(self.model.state_dict()), score, self.run.steps
        best.checks_since, self._best_outside = 0, [tensor.detach().clone() for tensor in self.outside]

    def _settle(self) -> None:
        """Leave the best weights in the model. Without validation those are the latest, unless they blew up."""
        run, best = self.run, self._best
        if self.validate or run.stop_reason == "diverged" or not self._weights_are_finite():
            self.model.load_state_dict(best.weights)
            self._set_outside(self._best_outside)
            run.best_step, run.best_val = best.step, best.score if self.validate else None
        else:
            run.best_step = run.steps
        if run.stop_reason == "diverged":
            run.explanation += f" The model has its weights of step {run.best_step}."
        if run.stop_reason != "interrupted":
            self.team.copy_leader(self.model, self.outside)

    @cached_property
    def _fingerprint(self) -> list[Any]:
        assert not isinstance(self.batches, LoaderBatches)
        return [
            type(self.optimizer).__name__,
            self.budget.steps,
            self.budget.seconds,
            self.batches.fingerprint(),
            self.team.size,
        ]

    def _save(self, path: Path) -> None:
        random = [self.team.gather(state) for state in RandomState(device_of(self.model)).states]
        if self.team.leads:
            parts = {"model": self.model, "optimizer": self.optimizer, "rates": self.rates}
            state = {name: part.state_dict() for name, part in parts.items()}  # type: ignore[attr-defined]
            run = {name: value for name, value in vars(self.run).items() if name != "explanation"}  # Judged afresh
            progress = {"run": run, "best": vars(self._best), "random": random, "fit": self._fingerprint}
            save_checkpoint(state | progress | {"outside": [self.outside, self._best_outside]}, path)

    def _load(self, path: Path) -> None:
        state = load_checkpoint(path)
        if state["fit"] != self._fingerprint:
            raise InputError(f"{path} is from a fit with another method, budget, data, seed or number of processes.")
        self.model.load_state_dict(state["model"])
        outside, self._best_outside = state.get("outside", ([], []))
        self._set_outside(outside)
        self.optimizer.load_state_dict(state["optimizer"])
        _match_layouts(self.optimizer)
        self.rates.load_state_dict(state["rates"])
        self.run, self._best = Run(**state["run"]), _Standing(**state["best"])
        random = RandomState(device_of(self.model))
        random.adopt([states[self.team.rank] for states in state["random"]])
        random.restore()
