"""E-MSA against SGD, Adagrad and Adam on the sine, from a random start and from zero."""

from pontryagin.studies.outcome import Finding, Outcome, Settings
from pontryagin.studies.race import PAPER, best_baseline, race, race_panels
from pontryagin.studies.sine_problem import sine_contest


def run(settings: Settings) -> Outcome:
    steps, outcome = settings.length(200, 6), Outcome(PAPER, [], [])
    claims = {
        "normal": "E-MSA needs far fewer iterations.",
        "zeros": "E-MSA leaves the zero start, where the others stall.",
    }
    for start in ("normal", "zeros"):
        runners = race(sine_contest(start), steps, settings)
        best, emsa = best_baseline(runners), runners["emsa"]
        measured = f"Test loss after {steps} iterations: {emsa}; best baseline {best}; {runners['fast-emsa']}."
        outcome.findings.append(
            Finding(f"{claims[start]} (A tenth of the loss, or less.)", measured, emsa.test <= best.test / 10)
        )
        outcome.panels += race_panels(f"Start: {start}", runners)
        outcome.figures[start] = {name: runner.figures() for name, runner in runners.items()}
    return outcome
