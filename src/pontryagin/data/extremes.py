"""Tells a wild number, such as a slip or a code for "unknown", from the long tail of a skewed column."""

import numpy as np

_MOST_CODES = 3


def reach(low: float, high: float, mean: float, deviation: float) -> float:
    """How far beyond `low` and `high` a new value is still plausible: their distance, or more for a long tail."""
    return (high - low) * max(1, max(high - mean, mean - low) / (3 * deviation))


def ordinary_range(values: np.ndarray, gap: float, share: float) -> tuple[float, float]:
    """The least and greatest values, leaving out at most `share` at each end that lie `gap` reaches beyond the rest."""
    ordered = np.sort(values)
    outer = max(1, int(share * len(ordered)))
    if len(ordered) < 8:
        return float(ordered[0]), float(ordered[-1])
    return -_greatest(-ordered[::-1], outer, gap), _greatest(ordered, outer, gap)


def _greatest(ordered: np.ndarray, outer: int, gap: float) -> float:
    start, tail = len(ordered) - outer - 1, ordered[-outer - 1 :]
    spans, steps = tail[:-1] - ordered[outer], np.diff(tail)
    for place in start + np.flatnonzero((spans > 0) & (steps > gap * spans)):
        rest, beyond = ordered[outer : place + 1], ordered[place + 1 :]
        # Many different values out there are a second cluster, which the network should see as it is.
        if len(np.unique(beyond)) > max(_MOST_CODES, len(ordered) // 100):
            continue
        if beyond[0] - rest[-1] > gap * reach(rest[0], rest[-1], rest.mean(), rest.std()):
            return float(rest[-1])
    return float(ordered[-1])
