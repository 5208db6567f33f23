"""What a solve needs to know of its problem before the first step."""

from typing import NamedTuple

from pontryagin.control.replay import RandomState
from pontryagin.control.terms import Terms, check_finite, check_same_names, check_trainable, depends_on
from pontryagin.optim.coupled_emsa import CoupledEMSA
from pontryagin.training.collocation import FIRST_COUNT, LARGEST_DRAW, Collocation

_FEWEST_ROWS = 64  # With room for fewer rows of the Jacobian than this, FastEMSA does the whole solve.
_MOST_ROWS_PER_WEIGHT = 4
# Longer fixed terms are taken in parts. Without points, that gives up steps which never raise the loss.
_LONGEST_WHOLE, _LONGEST_WHOLE_ALONE = 256, 1024


class Outline(NamedTuple):
    fits: bool  # Whether a useful coupled step fits in memory
    most_points: int
    most_rows: int  # For a part of a fixed term
    equations: list[str]  # The terms that grow with the number of points
    balanced: bool  # Or else the loss is to be minimised as it stands
    readings: list[str]  # The terms that could hold noise which would bias a coefficient


def outline(problem: Collocation, optimizer: CoupledEMSA) -> Outline:
    """Also refuses terms that cannot be minimised, and tells `problem` which of them to take in parts."""
    unknowns, points, random = optimizer.unknowns, problem.draw(FIRST_COUNT), RandomState(problem.device)
    check_finite(terms := _detached(problem.terms(points)))
    optimizer.weighting.check_names(terms)
    doubled = _detached(problem.terms(problem.draw(2 * FIRST_COUNT))) if problem.points else terms
    check_same_names(terms, doubled)
    equations = [name for name, term in terms.items() if term.shape != doubled[name].shape]
    longest = _LONGEST_WHOLE if problem.points else _LONGEST_WHOLE_ALONE
    problem.lengths = {
        name: len(term)
        for name, term in terms.items()
        if unknowns.has_layers and name not in equations and len(term) > longest and term.shape[1] < FIRST_COUNT
    }
    problem.try_slicing(points, terms, random)
    check_trainable(batch := problem.batch(FIRST_COUNT), unknowns.parameters)
    rows, doubled_rows = (sum(term.numel() for term in found.values()) for found in (terms, doubled))
    per_point, fixed_rows = max(doubled_rows - rows, 1) / FIRST_COUNT, 2 * rows - doubled_rows
    # Large fixed terms are sampled rather than left to crowd out the points.
    room = max(optimizer.most_rows - fixed_rows, optimizer.most_rows / 2) / per_point
    useful = max(LARGEST_DRAW, _MOST_ROWS_PER_WEIGHT * unknowns.size / per_point)
    fits = optimizer.most_rows >= min(rows, _FEWEST_ROWS) or not unknowns.has_layers
    most_points = max(1, int(min(useful, room))) if fits else FIRST_COUNT
    width = sum(terms[name].shape[1] for name in problem.lengths) or 1
    free = optimizer.most_rows / (2 if problem.points else 1)
    most_rows = max(1, int(min(max(LARGEST_DRAW, _MOST_ROWS_PER_WEIGHT * unknowns.size / width), free / width)))
    balanced = optimizer.weighting.fixed is None and len(terms) > 1
    readings = _readings(batch, equations, optimizer) if balanced else []
    return Outline(fits, most_points, most_rows if fits else FIRST_COUNT, equations, balanced, readings)


def _detached(terms: Terms) -> Terms:
    """Frees their graph, which for long terms is the largest thing that a solve holds."""
    return {name: term.detach() for name, term in terms.items()}


def _readings(terms: Terms, equations: list[str], optimizer: CoupledEMSA) -> list[str]:
    """All but the equations: without points, those are the terms that hold the coefficients."""
    coefficients = list(optimizer.unknowns.coefficients.values())
    if not coefficients:
        return []
    if equations:
        return [name for name in terms if name not in equations]
    return [name for name, term in terms.items() if not depends_on(term, coefficients)] or list(terms)
