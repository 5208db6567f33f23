"""Whether a run that has ended stalled or diverged, and the likely cause in plain words."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean, median

from torch.optim import Optimizer

from pontryagin.optim.msa import EMSA
from pontryagin.training.guesses import CLEARLY_BETTER, Guesses
from pontryagin.training.run import Run

_FEWEST_STEPS = 100  # A shorter budget may end before learning shows.
_FLAT = 0.02  # A fall in the loss by a smaller share is no progress.
BLOWN_UP = 10  # As a multiple of another loss
_LIKE_THE_CONSTANT = 0.95
_RAW_INPUTS = 30
_HARDLY_MOVED = 0.01


@dataclass
class Evidence:
    """What a run's history does not show."""

    optimizer: Optimizer
    guesses: Callable[[], Guesses | None]  # Costs a few forward passes
    movement: float  # The change in the weights over the run, as a share of their size
    bad_batch: int | None  # The step at which a batch with NaN or infinite values spoilt the loss


def judge(run: Run, evidence: Evidence) -> tuple[str, str]:
    """The `stop_reason` and the `explanation` of a run, from its last weights.

    A flat loss alone is as true of a run that has converged. So a run has stalled only if, besides, the model does no
    better than a constant on data where a simple guess does clearly better.
    """
    if run.stop_reason == "diverged":
        return "diverged", _why_diverged(run, evidence)
    losses = [loss for loss in run.history.get("loss", ()) if math.isfinite(loss)]
    too_short = len(losses) < (4 if run.stop_reason == "converged" else _FEWEST_STEPS)
    if run.stop_reason in ("interrupted", "target") or too_short:
        return run.stop_reason, ""
    recent = median(losses[-(len(losses) // 4) :])
    blown_up = recent > BLOWN_UP * losses[0] > 0
    suspect = blown_up or run.stop_reason == "converged" or _is_flat(losses) or _was_thrown_back(losses)
    if suspect and (guesses := evidence.guesses()):
        # Training and evaluation modes can disagree, and a sample can mislead, so the history must bear it out.
        level = min(guesses.model, recent / CLEARLY_BETTER)
        if blown_up and level > BLOWN_UP * guesses.constant > 0:
            return "diverged", _why_diverged(run, evidence)
        if level > _LIKE_THE_CONSTANT * guesses.constant > 0 and guesses.simple < CLEARLY_BETTER * guesses.constant:
            return "stalled", (
                f"Training stalled: its loss of {recent:.3g} is no better than a constant guess's, though the inputs "
                f"do predict the targets. {_why_stalled(run, losses, guesses, evidence)}"
            )
    return run.stop_reason, ""


def _is_flat(losses: list[float]) -> bool:
    """Whether the last quarter is no lower than the second or the third, to within the noise of the batches."""
    quarter = len(losses) // 4
    before, now = min(fmean(losses[n * quarter : (n + 1) * quarter]) for n in (1, 2)), losses[-quarter:]
    noise = math.dist(now[1:], now[:-1]) / quarter  # The standard error of a difference between two such means
    return before - fmean(now) <= _FLAT * abs(before) + 2 * noise


def _was_thrown_back(losses: list[float]) -> bool:
    """Such a loss falls again as the rate decays, which looks like progress."""
    return median(losses) > 2 * losses[0] > 0


def _shorter_steps(optimizer: Optimizer) -> str:
    return "Raise rho or the regulariser" if isinstance(optimizer, EMSA) and not optimizer.adaptive else "Lower lr"


def _why_diverged(run: Run, evidence: Evidence) -> str:
    losses, suspects = run.history.get("loss", ()), "a log, root, exponential or division in the model or the loss"
    finite = [loss for loss in losses if math.isfinite(loss)]
    if evidence.bad_batch is not None:
        cause = (
            f"The batch of step {evidence.bad_batch} holds NaN or infinite values. Fill them in, or drop those rows."
        )
    elif not finite:
        cause = f"The loss was not finite even before the first step. Check the starting weights, and {suspects}."
    elif max(finite[-10:]) > finite[0] + abs(finite[0]):
        cause = f"The steps were too long, and the loss grew. {_shorter_steps(evidence.optimizer)}."
    else:
        cause = (
            f"A step gave numbers that are not finite. {_shorter_steps(evidence.optimizer)}, or look for {suspects}."
        )
    return f"Training diverged at step {run.steps}. {cause}"


def _why_stalled(run: Run, losses: list[float], guesses: Guesses, evidence: Evidence) -> str:
    skipped, window = (run.history.get("skipped_steps") or [0])[-1] or 0, max(1, len(losses) // 20)
    best = min(fmean(losses[start : start + window]) for start in range(0, len(losses) - window + 1, window))
    shorter = _shorter_steps(evidence.optimizer)
    if not any(run.history["lr"]):
        return "The learning rate was 0 throughout."
    if 2 * skipped > run.steps:
        return f"{skipped} steps were skipped, because the gradient was not finite or the batch was empty."
    if best < CLEARLY_BETTER * guesses.constant or _was_thrown_back(losses):
        return f"It did better earlier, so the steps were probably too long. {shorter}."
    if guesses.input_size > _RAW_INPUTS:
        return f"The inputs are as large as {guesses.input_size:.3g}. Standardise them."
    if guesses.ignores_input:
        return (
            "The output is the same for every input: units are dead or saturated, or the weights are zero. "
            f"{shorter}, use less weight decay, and start from small random weights."
        )
    if evidence.movement < _HARDLY_MOVED:
        return "The weights hardly moved. Raise lr, and check that the layers are not frozen or detached."
    return f"The steps may be too long, or the model too simple. {shorter}, or see what `inspect` finds."
