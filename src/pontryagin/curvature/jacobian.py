"""Every row of a residual's Jacobian from the states and costates of one backward pass.

Row i's gradient in a weight is the sum of q aᵀ over the weight's uses, a being the state and q the costate at the row
of the product that feeds row i. That holds only if each row of a product feeds one row of the residual, so a second
pass checks Jᵀw against autograd for a random w. Parameters that fail get their columns from batched autograd.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from pontryagin.control.uses import Use, find_uses
from pontryagin.curvature.batched import by_columns, by_rows, gradient
from pontryagin.curvature.columns import Jacobian, Outer, Stack

# A parameter's columns, for some rows. None stands for zeros.
Columns = Outer | Tensor | None
_MOST_WRITTEN = 2**20  # Entries in a weight's columns. More are slower to write out and read than to make again,
_LEAST_SAVING = 8  # if the weight is so many times larger than a pair of factors.


class _Probe(NamedTuple):
    """Random weights for the rows, far enough apart that a weight tells which row it belongs to."""

    weights: Tensor
    boundaries: Tensor  # Midway between the sorted weights
    order: Tensor  # The row of each sorted weight


@lru_cache(maxsize=16)
def _probe(rows: int, dtype: torch.dtype, device: torch.device) -> _Probe:
    generator = torch.Generator().manual_seed(rows)  # Its own, so that the user's draws are not disturbed
    ranks = torch.randperm(rows, generator=generator, device="cpu")
    jitter = torch.rand(rows, generator=generator, dtype=torch.float64, device="cpu")
    weights = ((2 * ranks + jitter) / rows - 1).to(device, dtype)
    ordered, order = weights.sort()
    return _Probe(weights, (ordered[1:] + ordered[:-1]) / 2, order)


def _mismatch(found: Tensor, truth: Tensor) -> Tensor:
    """False also where either is NaN: no slower route would mend that."""
    return (found - truth).norm() > torch.finfo(truth.dtype).eps ** 0.5 * truth.norm()


def _traced(probe: _Probe, costates: Tensor, probed: Tensor, states: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """A use's rows, moved to the rows of the residual that they feed. The probe scaled each by that row's weight."""
    energy = costates.square().sum(1)
    owners = probe.order[torch.bucketize(((costates * probed).sum(1) / energy).nan_to_num(), probe.boundaries)]

    def moved(rows: Tensor) -> Tensor:
        return rows.new_zeros(len(probe.order), rows.shape[1]).index_add_(0, owners, rows)

    return moved(costates), None if states is None else moved(states * (energy > 0)[:, None])


def _columns(parameter: Tensor, pairs: list[tuple[Use, Tensor, Tensor | None]]) -> Columns:
    if not pairs:
        return None
    if parameter.ndim == 1:
        return torch.stack([costates for _, costates, _ in pairs]).sum(0).to(parameter.dtype)
    sides = [(costates, states) if use.outputs_first else (states, costates) for use, costates, states in pairs]
    return Outer(*(torch.stack(side, 1).to(parameter.dtype) for side in zip(*sides, strict=True)))


def _is_wrong(columns: Columns, weights: Tensor, truth: Tensor) -> Tensor:
    if columns is None:
        return truth.any()
    weights = weights.to(truth.dtype)
    return _mismatch(columns.transposed_times(weights) if isinstance(columns, Outer) else weights @ columns, truth)


def _one_pass(residual: Tensor, uses: list[Use], parameters: Sequence[Tensor]) -> dict[Tensor, Columns]:
    """For one component of a term, the columns of those parameters that pass the check."""
    probe, outputs = _probe(len(residual), residual.dtype, residual.device), [use.output for use in uses]
    plain = torch.autograd.grad(residual, outputs, torch.ones_like(residual), True, allow_unused=True) if uses else ()
    probed = torch.autograd.grad(residual, [*outputs, *parameters], probe.weights, True, allow_unused=True)  # type: ignore[arg-type]
    truths = {
        parameter: (torch.zeros_like(parameter) if truth is None else truth.to_dense()).flatten()
        for parameter, truth in zip(parameters, probed[len(uses) :], strict=True)
    }
    finite, waiting = torch.cat(list(truths.values())).isfinite().all(), list(parameters)
    found: dict[Tensor, Columns] = {}
    # Most residuals keep the rows in order, and need no tracing.
    for trace_all in (False, True):
        pairs: dict[Tensor, list[tuple[Use, Tensor, Tensor | None]]] = {parameter: [] for parameter in waiting}
        for use, first, second in zip(uses, plain, probed, strict=False):
            if use.parameter in pairs and (costates := use.costates(first)) is not None:
                rows = costates, use.states
                if trace_all or len(costates) != len(residual):
                    rows = _traced(probe, costates, use.costates(second), use.states)  # type: ignore[arg-type]
                pairs[use.parameter].append((use, *rows))
        tried = {parameter: _columns(parameter, pairs[parameter]) for parameter in waiting}
        verdicts = torch.stack([*(_is_wrong(tried[p], probe.weights, truths[p]) for p in waiting), finite]).tolist()
        if not verdicts.pop():
            return {p: p.new_full([1, 1], torch.nan).expand(len(residual), p.numel()) for p in parameters}
        found |= {parameter: tried[parameter] for parameter, wrong in zip(waiting, verdicts, strict=True) if not wrong}
        if not (waiting := [parameter for parameter in waiting if parameter not in found and pairs[parameter]]):
            break
    return found


def _by_autograd(residual: Tensor, parameters: list[Tensor]) -> tuple[Tensor, int]:
    """The Jacobian by its columns or its rows, whichever are fewer, and the passes that this took."""
    sizes = [parameter.numel() for parameter in parameters]
    if sum(sizes) < len(residual) and (jacobian := by_columns(residual, parameters)) is not None:
        weights = _probe(len(residual), residual.dtype, residual.device).weights
        found, truths = (weights @ jacobian).split(sizes), gradient(residual, parameters, weights).split(sizes)
        if not torch.stack(list(map(_mismatch, found, truths))).any() and jacobian.isfinite().all():
            return jacobian, sum(sizes)
    return by_rows(residual, parameters), len(residual)


def _term_columns(term: Tensor, parameters: Sequence[Tensor]) -> tuple[list[dict[Tensor, Columns]], int]:
    """For each component of a term (points, components); and the passes of batched autograd that were needed."""
    if not term.requires_grad:
        return [dict.fromkeys(parameters)] * term.shape[1], 0
    uses = find_uses(term, parameters)
    found = [_one_pass(term[:, component], uses, parameters) for component in range(term.shape[1])]
    if not (missing := [p for p in parameters if any(p not in columns for columns in found)]):
        return found, 0
    jacobian, passes = _by_autograd(term.flatten(), missing)
    for component, columns in enumerate(found):
        columns.update(
            zip(missing, jacobian[component :: len(found)].split([p.numel() for p in missing], 1), strict=True)
        )
    return found, passes


def _strip(parameter: Tensor, components: list[Columns], points: int) -> Outer:
    """One `Outer` for a term's rows, from those of its components. Uses that a component lacks are zeros."""
    outers = {number: part for number, part in enumerate(components) if isinstance(part, Outer)}
    if len(components) == len(outers) == 1:
        return outers[0]
    uses = max((part.uses for part in outers.values()), default=1)
    sides = [parameter.new_zeros(points, len(components), uses, size) for size in parameter.shape]
    for number, part in outers.items():
        for target, side in zip(sides, part, strict=True):
            target[:, number, : part.uses] = side
    return Outer(*(side.flatten(0, 1) for side in sides))


def _stack(parameter: Tensor, terms: list[tuple[int, list[Columns]]], rows: int) -> Stack | None:
    """A weight's columns for terms (points, components), if they all have factors which are worth keeping."""
    parts = [part for _, components in terms for part in components if part is not None]
    outers = [part for part in parts if isinstance(part, Outer)]
    if not outers or len(outers) < len(parts):
        return None
    large = rows * parameter.numel() > _MOST_WRITTEN and parameter.numel() > _LEAST_SAVING * sum(parameter.shape)
    if not (large or all(part.pairs_well(part) for part in outers)) or any(part.cancels() for part in outers):
        return None
    return Stack([_strip(parameter, components, points) for points, components in terms])


def jacobian_of(terms: Iterable[Tensor], parameters: Sequence[Tensor]) -> tuple[Jacobian, int]:
    """The Jacobian of terms (points, components), flattened end to end, and the passes of batched autograd."""
    strips, by_term, rows, passes = [], [], 0, 0
    for term in terms:
        found, more = _term_columns(term, parameters)
        strips += [(slice(rows + n, rows + term.numel(), len(found)), columns) for n, columns in enumerate(found)]
        by_term.append((len(term), found))
        rows, passes = rows + term.numel(), passes + more
    sizes, outers = [parameter.numel() for parameter in parameters], {}
    # With more rows than weights it is the columns that get multiplied, which the factors do not help with.
    for parameter in parameters if rows <= sum(sizes) else ():
        own = [(points, [columns[parameter] for columns in found]) for points, found in by_term]
        if stack := _stack(parameter, own, rows):
            outers[parameter] = stack
    rest = [parameter for parameter in parameters if parameter not in outers]
    dense = parameters[0].new_empty(rows, sum(parameter.numel() for parameter in rest))
    for parameter, block in zip(rest, dense.split([parameter.numel() for parameter in rest], 1), strict=False):
        for place, columns in strips:
            part = columns[parameter]
            block[place] = part.written_out() if isinstance(part, Outer) else 0 if part is None else part
    if not outers:
        return Jacobian(dense), passes
    positions = dict(zip(parameters, torch.arange(sum(sizes), device=dense.device).split(sizes), strict=True))
    return Jacobian(dense, list(outers.values()), torch.cat([positions[p] for p in (*rest, *outers)])), passes
