"""Every row of a residual's Jacobian from the states and costates of one backward pass.

Row i's gradient in a weight is the sum of q aᵀ over the weight's uses, a being the state and q the costate at the row
of the product that feeds row i. That holds only if each row of a product feeds one row of the residual, so a second
pass checks Jᵀw against autograd for a random w. Parameters that fail get their columns from batched autograd.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from pontryagin.control.uses import Use, find_uses
from pontryagin.curvature.batched import by_columns, by_rows, gradient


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


def _fill_block(block: Tensor, parameter: Tensor, pairs: list[tuple[Use, Tensor, Tensor | None]]) -> None:
    if not pairs:
        block.zero_()
    elif parameter.ndim == 1:
        block.copy_(torch.stack([costates for _, costates, _ in pairs]).sum(0))
    else:
        sides = [(costates, states) if use.outputs_first else (states, costates) for use, costates, states in pairs]
        left, right = (torch.stack(side, 1).to(block.dtype) for side in zip(*sides, strict=True))
        block.copy_(torch.bmm(left.mT, right).flatten(1))


def _one_pass(residual: Tensor, uses: list[Use], parameters: Sequence[Tensor], out: Tensor) -> set[Tensor]:
    """Fills `out` for one component of a term, and returns the parameters whose columns are wrong."""
    probe, outputs = _probe(len(residual), residual.dtype, residual.device), [use.output for use in uses]
    sizes = [parameter.numel() for parameter in parameters]
    plain = torch.autograd.grad(residual, outputs, torch.ones_like(residual), True, allow_unused=True) if uses else ()
    probed = torch.autograd.grad(residual, [*outputs, *parameters], probe.weights, True, allow_unused=True)  # type: ignore[arg-type]
    truths = [
        out.new_zeros(size) if truth is None else truth.to_dense().flatten()
        for size, truth in zip(sizes, probed[len(uses) :], strict=True)
    ]
    blocks, wrong, used = dict(zip(parameters, out.split(sizes, 1), strict=True)), set(parameters), set()
    # Most residuals keep the rows in order, and need no tracing.
    for trace_all in (False, True):
        pairs: dict[Tensor, list[tuple[Use, Tensor, Tensor | None]]] = {parameter: [] for parameter in wrong}
        for use, first, second in zip(uses, plain, probed, strict=False):
            if use.parameter in wrong and (costates := use.costates(first)) is not None:
                rows = costates, use.states
                if trace_all or len(costates) != len(residual):
                    rows = _traced(probe, costates, use.costates(second), use.states)  # type: ignore[arg-type]
                pairs[use.parameter].append((use, *rows))
                used.add(use.parameter)
        for parameter in wrong:
            _fill_block(blocks[parameter], parameter, pairs[parameter])
        found = (probe.weights.to(out.dtype) @ out).split(sizes)
        verdicts = torch.stack([*map(_mismatch, found, truths), torch.cat(truths).isfinite().all()]).tolist()
        if not verdicts.pop():
            out.fill_(torch.nan)
            return set()
        wrong = {parameter for parameter, failed in zip(parameters, verdicts, strict=True) if failed}
        if not wrong & used:
            break
    return wrong


def _by_autograd(residual: Tensor, parameters: list[Tensor]) -> tuple[Tensor, int]:
    """The Jacobian by its columns or its rows, whichever are fewer, and the passes that this took."""
    sizes = [parameter.numel() for parameter in parameters]
    if sum(sizes) < len(residual) and (jacobian := by_columns(residual, parameters)) is not None:
        weights = _probe(len(residual), residual.dtype, residual.device).weights
        found, truths = (weights @ jacobian).split(sizes), gradient(residual, parameters, weights).split(sizes)
        if not torch.stack(list(map(_mismatch, found, truths))).any() and jacobian.isfinite().all():
            return jacobian, sum(sizes)
    return by_rows(residual, parameters), len(residual)


def fill_jacobian(term: Tensor, parameters: Sequence[Tensor], out: Tensor) -> int:
    """Writes the Jacobian of a term (points, components) into `out` (points × components, weights).

    Returns the number of passes of batched autograd that it needed: 0 if states and costates gave all of it.
    """
    if not term.requires_grad:
        out.zero_()
        return 0
    uses, components, wrong = find_uses(term, parameters), term.shape[1], set()
    for component in range(components):
        wrong |= _one_pass(term[:, component], uses, parameters, out[component::components])
    if not wrong:
        return 0
    blocks = zip(parameters, out.split([parameter.numel() for parameter in parameters], 1), strict=True)
    missing = {parameter: block for parameter, block in blocks if parameter in wrong}
    jacobian, passes = _by_autograd(term.flatten(), list(missing))
    for block, columns in zip(missing.values(), jacobian.split([p.numel() for p in missing], 1), strict=True):
        block.copy_(columns)
    return passes
