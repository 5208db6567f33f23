"""Where a model errs on held-out rows."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from pontryagin.report.page import Section
from pontryagin.report.panels import Panel

_MOST_POINTS = 2000


def _unlearnt(name: str) -> str:
    return f"Predictions of {name} are hardly better than a constant guess. Train longer, or check the inputs."


def regression_errors(name: str, actual: np.ndarray, predicted: np.ndarray) -> Section:
    errors, every = predicted - actual, max(1, len(actual) // _MOST_POINTS)
    text = f"RMSE {np.sqrt(np.mean(errors**2)):.4g}, where the values' standard deviation is {actual.std():.4g}."
    panels = [
        Panel(
            title,
            f"actual {name}",
            label,
            {"": (actual[::every].tolist(), ys[::every].tolist())},
            "points",
            log_y=False,
        )
        for title, label, ys in (("Predictions", "predicted", predicted), ("Errors", "predicted − actual", errors))
    ]
    return Section(
        f"Held-out errors: {name}",
        text,
        panels=panels,
        finding=_unlearnt(name) * bool(errors.var() + errors.mean() ** 2 > 0.9 * actual.var() > 0),
    )


def class_errors(name: str, actual: np.ndarray, predicted: np.ndarray, classes: Sequence[str]) -> Section:
    """`actual` and `predicted` are class numbers; a negative one is a class that training never saw."""
    wrong, sizes = actual != predicted, Counter(actual.tolist())
    guessing = 1 - max(sizes.values()) / len(actual)
    mistakes = Counter(zip(actual[wrong].tolist(), predicted[wrong].tolist(), strict=True)).most_common(10)
    rows = [(classes[a] if a >= 0 else "(unseen)", classes[p], f"{count} of {sizes[a]}") for (a, p), count in mistakes]
    text = f"Accuracy {1 - wrong.mean():.2%} on {len(actual):,} rows." + " The commonest mistakes:" * bool(rows)
    return Section(
        f"Held-out errors: {name}",
        text,
        [("actual", "predicted", "rows"), *rows] if rows else (),
        finding=_unlearnt(name) * bool(wrong.mean() > 0.9 * guessing > 0),
    )
