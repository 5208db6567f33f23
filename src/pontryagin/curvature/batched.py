"""A Jacobian by batched autograd: slow, and right for any graph."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

_ENTRIES_AT_ONCE = 2**13  # Passes in a batch times rows of the term, which bounds the memory of the batched graph
_MOST_PASSES_AT_ONCE = 64


def gradient(output: Tensor, inputs: Sequence[Tensor], seed: Tensor, create_graph: bool = False) -> Tensor:
    """The gradient of seed · output in all the inputs, end to end."""
    parts = torch.autograd.grad(output, inputs, seed, True, create_graph, materialize_grads=True)
    return torch.cat([part.flatten() for part in parts])


def _row_batches(output: Tensor, inputs: Sequence[Tensor], rows: int) -> Iterator[tuple[slice, Tensor]]:
    """The Jacobian of a vector, a few rows at a time."""
    passes = max(1, min(_MOST_PASSES_AT_ONCE, _ENTRIES_AT_ONCE // rows))
    positions = torch.arange(len(output), device=output.device)
    for start in range(0, len(output), passes):
        seeds = (positions[start : start + passes, None] == positions).to(output.dtype)
        try:
            parts = torch.autograd.grad(output, inputs, seeds, True, allow_unused=True, is_grads_batched=True)
            blocks = [
                seeds.new_zeros(len(seeds), tensor.numel()) if part is None else part.reshape(len(seeds), -1)
                for tensor, part in zip(inputs, parts, strict=True)
            ]
            batch = torch.cat(blocks, 1)
        except RuntimeError:  # Some operations have no batched backward pass.
            batch = torch.stack([gradient(output, inputs, seed) for seed in seeds])
        yield slice(start, start + passes), batch


def by_rows(residual: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    """One backward pass for each entry of the residual."""
    jacobian = residual.new_empty(len(residual), sum(parameter.numel() for parameter in parameters))
    for rows, batch in _row_batches(residual, parameters, len(residual)):
        jacobian[rows] = batch
    return jacobian


def by_columns(residual: Tensor, parameters: Sequence[Tensor]) -> Tensor | None:
    """One pass for each entry of the parameters: Jᵀw is linear in w, so its Jacobian in w is Jᵀ.

    None if the backward pass cannot be differentiated. One that can only in part gives wrong columns, so check them.
    """
    seed = torch.ones_like(residual, requires_grad=True)
    try:
        pulled = gradient(residual, parameters, seed, create_graph=True)
        jacobian = residual.new_empty(len(residual), len(pulled))
        for columns, batch in _row_batches(pulled, [seed], len(residual)):
            jacobian[:, columns] = batch.T
    except RuntimeError:
        return None
    return jacobian
