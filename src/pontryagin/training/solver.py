"""The loop behind `solve`: which kind of step comes next, which weights are best, and when to stop."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, median
from typing import Any

from torch import Tensor

from pontryagin.control.replay import RandomState
from pontryagin.control.terms import Terms, check_finite, flatten
from pontryagin.errors import InputError
from pontryagin.optim.coupled_emsa import FRESH_MOMENTUM, CoupledEMSA
from pontryagin.training.collocation import FIRST_COUNT, Collocation, Survey
from pontryagin.training.first_order import FirstOrder
from pontryagin.training.noise import Estimate, Stages, estimate
from pontryagin.training.outline import outline
from pontryagin.training.sampling import PointCount, pick, pick_rows
from pontryagin.training.schedule import Budget
from pontryagin.training.sharpening import sharpen
from pontryagin.training.snapshot import restore_snapshot, take_snapshot
from pontryagin.training.solution import TERM_COLUMN, Solution
from pontryagin.training.storage import load_checkpoint, save_checkpoint

_COUPLED, _FIRST_ORDER = "coupled-emsa", "fast-emsa"
_WARM_STEPS, _WARM_ROUND, _WARM_SHARE = 200, 25, 0.2
_FAR, _NEAR = 1.0, 0.1  # ‖r‖ / ‖J‖, at which a warm start begins and ends
_CONDITION_SHARE = 10.0  # Beside an equation's 1: a condition takes little freedom, and its error spreads.
_FIRST_ORDER_POINTS = 256
_STEPS_IN_A_ROUND = 50  # Of FastEMSA when it has taken over, between surveys
_STEPS_TO_PAY = 20  # Coupled steps that have gained nothing give way once time is left for fewer than this.
_SHORTEST_WINDOW, _WINDOW_SHARE, _LEAST_PROGRESS = 5, 0.2, 0.01
_PLATEAU_RHO = 1e-6  # Slow progress under more damping than this is a plateau to be crossed, not a minimum.
_RETREAT = 100.0  # Multiplies ρ after a step that overflowed at fresh points


@dataclass
class _Standing:
    best: Tensor  # The unknowns that did best on fresh points
    best_squares: dict[str, float] = field(default_factory=dict)
    elapsed: float = 0.0
    stage_began: int = 0  # The step from which progress is judged


@dataclass
class Solver:
    optimizer: CoupledEMSA
    problem: Collocation
    budget: Budget
    tolerance: float | None
    monitor: Callable[[], float] | None
    checkpoint: Path | None
    checkpoint_seconds: float
    show: Callable[[float, float], None]  # Told the share of the budget spent, and the loss

    def __post_init__(self) -> None:
        self._began, self._saved = time.perf_counter(), 0.0
        self.unknowns, self.run = self.optimizer.unknowns, Solution()
        self._outline = outline(self.problem, self.optimizer)
        self.optimizer.weighting.evened = self._outline.equations if self._outline.balanced else ()
        self._now, self._stages = _Standing(self.unknowns.vector()), Stages()
        self._points = PointCount(rows=dict.fromkeys(self.problem.lengths.values(), FIRST_COUNT))
        self._successor: FirstOrder | None = None
        self._handed_over = 0.0  # The share of the budget that was spent when it took over

    def solve(self) -> Solution:
        survey = self._load(self.checkpoint) if self.checkpoint and self.checkpoint.exists() else None
        try:
            self._steps(survey)
        except KeyboardInterrupt:
            self.run.stop_reason = "interrupted"
        finally:
            self.unknowns.place(self._now.best)
        self._report()
        return self.run

    def _steps(self, survey: Survey | None) -> None:
        """Carries on from a checkpoint's survey, or starts."""
        run = self.run
        if survey is None:
            self._keep(survey := self._survey())
        while not (reason := self._reason(survey)):
            if self._successor or not self._outline.fits or self._too_slow_to_pay():
                survey = self._first_order_round()
            elif not run.steps and self.unknowns.has_layers and self._distance() > _FAR:
                survey = self._warm_start(survey)
            else:
                survey = self._coupled_step(survey)
                if self._stalled() and not self._next_stage():
                    run.stop_reason = "converged"
            if self.checkpoint and self._now.elapsed - self._saved >= self.checkpoint_seconds:
                self._save(self.checkpoint, survey)
        run.stop_reason = reason
        if self.checkpoint:
            self._save(self.checkpoint, survey)

    @property
    def _count(self) -> int:
        return min(self._points.count, self._outline.most_points)

    @property
    def _row_counts(self) -> dict[int, int]:
        return {length: min(count, self._outline.most_rows) for length, count in self._points.rows.items()}

    @property
    def _fresh(self) -> bool:
        """Whether each step has other rows than the last."""
        return bool(self.problem.points or self._points.rows)

    def _spent(self, further_steps: float = 0.0) -> float:
        self._now.elapsed = time.perf_counter() - self._began
        return self.budget.spent(self.run.steps + further_steps, self._now.elapsed)

    def _loss(self, mean_squares: Mapping[str, float]) -> float:
        """Under the latest weights, so that any two losses can be compared."""
        weights = self.optimizer.term_weights or self.optimizer.weighting.fixed or {}
        return sum(weights.get(name, 1.0) * value for name, value in mean_squares.items())

    def _past_loss(self, entry: int) -> float:
        return self._loss({name: self.run.history[TERM_COLUMN + name][entry] ** 2 for name in self._now.best_squares})

    def _meets_tolerance(self, survey: Survey) -> bool:
        """A sample of fixed rows may lack the few that are not yet fitted, so all of them have the last word."""
        if self.tolerance is None or max(survey.mean_squares.values()) > self.tolerance**2:
            return False
        if not survey.rows:
            return True
        with RandomState(self.unknowns.device).replayed():  # A resumed run asks again, and must draw the same after.
            squares = self.problem.whole_squares(self._count)
        return all(squares[name] <= self.tolerance**2 for name in self.problem.lengths)

    def _reason(self, survey: Survey) -> str:
        if self._meets_tolerance(survey):
            self._keep(survey)
            return "tolerance"
        if self.run.stop_reason or self._spent() < 1:
            return self.run.stop_reason
        return "steps" if self.budget.steps and self.run.steps >= self.budget.steps else "max_seconds"

    def _look(self) -> Survey:
        return self.problem.survey(self._count, self._row_counts)

    def _survey(self) -> Survey:
        """At fresh points. Weights that overflow there give way to the best so far."""
        if not (survey := self._look()).finite:
            self.unknowns.place(self._now.best)
            self.optimizer.rho *= _RETREAT
            self.optimizer.rejected_steps += 1
            check_finite((survey := self._look()).terms)
        return survey

    def _keep(self, survey: Survey) -> None:
        now, run = self._now, self.run
        now.best, now.best_squares, run.best_step = self.unknowns.vector(), survey.mean_squares, run.steps

    def _record(self, survey: Survey, **figures: Any) -> None:
        run, now, squares, spent = self.run, self._now, survey.mean_squares, self._spent(1)
        figures |= {TERM_COLUMN + name: math.sqrt(value) for name, value in squares.items()}
        run.record(step=run.steps + 1, seconds=now.elapsed, loss=sum(squares.values()), monitor=None, **figures)
        if self._loss(squares) <= self._loss(now.best_squares):
            self._keep(survey)
        if self.monitor:
            run.history["monitor"][-1] = float(self.monitor())
            self._began = time.perf_counter() - now.elapsed
        self.show(spent, run.history["loss"][-1])

    def _first_batch(self) -> Terms:
        return self.problem.batch(min(FIRST_COUNT, self._count))

    def _distance(self) -> float:
        """No shorter move of the weights could remove the residual, by the linear model."""
        terms = self._first_batch()
        return float(self.optimizer.linearise(terms).residual.norm()) if flatten(terms).isfinite().all() else math.inf

    def _warm_start(self, before: Survey) -> Survey:
        """Coupled steps crawl until the network has features that the residual can use. These steps grow them."""
        sharpen(self.optimizer, self._first_batch)
        first_order, began = FirstOrder(self.unknowns, self.optimizer.weighting.fixed), time.perf_counter()
        budget, near = Budget(_WARM_STEPS, self.budget.seconds and _WARM_SHARE * self.budget.seconds), False
        for step in range(_WARM_STEPS):
            if (progress := budget.spent(step + 0.5, time.perf_counter() - began)) >= 1:
                break
            loss = first_order.step(self.problem.batch(FIRST_COUNT), progress)
            if not math.isfinite(loss) or (near := not (step + 1) % _WARM_ROUND and self._distance() < _NEAR):
                break
            self.show(self._spent(), loss)
        survey = self._look()
        if not (near and survey.finite) and not self._loss(survey.mean_squares) < self._loss(before.mean_squares):
            self.unknowns.place(self._now.best)
            survey = before
        self._record(survey, method=_FIRST_ORDER)
        self._now.stage_began = self.run.steps
        return survey

    def _too_slow_to_pay(self) -> bool:
        """A large network may need more points than there is time for, and then only fits those it is given."""
        history = self.run.history
        if not self.budget.seconds or not self.unknowns.has_layers or self.run.steps < 3:
            return False
        first, second, third = history["seconds"][-3:]  # The faster of two steps, in case one was held up
        few = self.budget.seconds - third < _STEPS_TO_PAY * min(second - first, third - second)
        return few and self._points.bending and self.run.best_step <= 1

    def _first_order_round(self) -> Survey:
        if self._successor is None:
            self.unknowns.place(self._now.best)
            self._successor = FirstOrder(self.unknowns, self.optimizer.weighting.fixed)
            self._handed_over = self._spent()
        for step in range(_STEPS_IN_A_ROUND):
            if (spent := self._spent((step + 0.5) / _STEPS_IN_A_ROUND)) >= 1:
                break
            progress = (spent - self._handed_over) / (1 - self._handed_over)
            if not math.isfinite(self._successor.step(self.problem.batch(_FIRST_ORDER_POINTS), progress)):
                break
        self._record(survey := self._survey(), method=_FIRST_ORDER)
        return survey

    def _coupled_step(self, survey: Survey) -> Survey:
        optimizer, count, equations = self.optimizer, self._count, self._outline.equations
        if equations and optimizer.rho < _PLATEAU_RHO:  # Any sooner, conditions would hold the fit on a plateau.
            optimizer.weighting.shares = {name: _CONDITION_SHARE for name in survey.terms if name not in equations}
        picked = pick(survey, optimizer.term_weights, count, equations)
        # Favouring large residuals would bias a fit to skewed noise, so only conditions are picked by theirs.
        conditions = set(survey.terms) - set(self._outline.readings) if self._outline.balanced else ()
        swaying = {name: weight for name, weight in optimizer.term_weights.items() if name in conditions}
        picked = pick_rows(picked, swaying, self._row_counts, self.problem.lengths)
        optimizer.param_groups[0]["momentum"] = FRESH_MOMENTUM if self._fresh else 0
        optimizer.measures_leverages = self._fresh
        optimizer.step(lambda: self.problem.terms(picked.points, picked.rows))
        before, survey = survey, self._survey()
        self._points.observe(self._loss(picked.mean_squares), optimizer.promised_fall)
        if self._fresh:
            self._adapt(did_harm=self._loss(survey.mean_squares) > self._loss(before.mean_squares))
        if before.rows.keys() != survey.rows.keys():
            self._measure_best_again()
        self._record(survey, method=_COUPLED, points=self.problem.points and count, **optimizer.diagnostics)
        return survey

    def _adapt(self, did_harm: bool) -> None:
        outline, lengths, leverages = self._outline, self.problem.lengths, self.optimizer.leverages
        if outline.equations:
            self._points.adapt(fmean(leverages[name] for name in outline.equations), did_harm, outline.most_points)
        means = {n: fmean(leverages[name] for name in lengths if lengths[name] == n) for n in self._points.rows}
        self._points.adapt_rows(means, did_harm, outline.most_rows)

    def _measure_best_again(self) -> None:
        """Once a survey holds all of a term's rows. On noisy ones, a lucky sample would beat even the least squares."""
        present = self.unknowns.vector()
        self.unknowns.place(self._now.best)
        self._now.best_squares = self._look().mean_squares
        self.unknowns.place(present)

    def _stalled(self) -> bool:
        if not self._fresh:
            if not self.optimizer.fall:
                return True
            if not (self._outline.readings and self.unknowns.has_layers):
                return False
        steps = self.run.steps - self._now.stage_began
        window = max(_SHORTEST_WINDOW, int(_WINDOW_SHARE * steps))
        if steps < 2 * window or self._points.bending:
            return False
        if min(filter(None, self.run.history["rho"][-steps:])) > _PLATEAU_RHO:
            return False
        recent = [self._past_loss(entry) for entry in range(-2 * window, 0)]
        return median(recent[window:]) >= (1 - _LEAST_PROGRESS) * median(recent[:window])

    def _next_stage(self) -> bool:
        """After a stall: whether less weight on noisy readings, or more points, could still change the answer."""
        optimizer, readings, self._now.stage_began = self.optimizer, self._outline.readings, self.run.steps
        if self._points.rows:
            self._points.widen_rows(self._outline.most_rows)
            return True
        if readings and (found := self._estimate()):
            if self._stages.settled(found):
                return False
            optimizer.weighting.ceilings = self._stages.advance(found, optimizer.term_weights, readings)
            return True
        if not self.problem.points or self._count == self._outline.most_points:
            return False
        self._points.count = 2 * self._count
        return True

    def _estimate(self) -> Estimate | None:
        return estimate(self.optimizer, self.problem.terms(self.problem.draw(self._count)))

    def _report(self) -> None:
        run = self.run
        squares = self.problem.whole_squares(self._count)
        run.residuals = {name: math.sqrt(value) for name, value in squares.items()}
        run.coefficients = {name: tensor.detach().clone() for name, tensor in self.unknowns.coefficients.items()}
        if run.stop_reason == "converged" and (found := self._estimate()):
            parts = found.errors.split([tensor.numel() for tensor in run.coefficients.values()])
            for (name, tensor), part in zip(run.coefficients.items(), parts, strict=True):
                run.standard_errors[name] = part.view_as(tensor)
            run.noise = found.noise

    def _save(self, path: Path, survey: Survey) -> None:
        parts = {"run": self.run, "now": self._now, "points": self._points, "stages": self._stages, "survey": survey}
        state = {name: vars(part) for name, part in parts.items()}
        state |= {"snapshot": take_snapshot(self.unknowns, self.problem), "optimizer": self.optimizer.state_dict()}
        save_checkpoint({"solve": state}, path)
        self._saved = self._now.elapsed

    def _load(self, path: Path) -> Survey:
        state = load_checkpoint(path).get("solve")
        if state is None or not restore_snapshot(state["snapshot"], self.unknowns, self.problem):
            raise InputError(f"{path} is from another model or other residuals. Delete it, or give another path.")
        # The settings are those of this call, which may be on a machine with less memory.
        settings = {"param_groups": self.optimizer.state_dict()["param_groups"]}
        self.optimizer.load_state_dict(state["optimizer"] | settings)
        self.run, self._now = Solution(**state["run"] | {"stop_reason": ""}), _Standing(**state["now"])
        self._points, self._stages = PointCount(**state["points"]), Stages(**state["stages"])
        self._began, self._saved = time.perf_counter() - self._now.elapsed, self._now.elapsed
        survey = Survey(**state["survey"]).to(self.unknowns.device)
        lengths = list(self.problem.lengths.values())
        if not {*self._points.rows, *survey.rows} <= set(lengths):  # A table has gained or lost a few rows.
            self._points.rows = dict.fromkeys(lengths, max(self._points.rows.values(), default=FIRST_COUNT))
            return self._survey()
        # If more points now fit, the saved pool may be too small to pick them from.
        return survey if survey.points is None or len(survey.points) >= self._count else self._survey()
