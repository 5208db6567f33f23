"""The terms of a sum of squares, as a user's function returns them and as the solver reads them.

A term is held as a matrix with a row for each point and a column for each component, and is flattened in that order.
"""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from pontryagin.errors import InputError

Residuals = Tensor | Mapping[str, Tensor] | Sequence[Tensor]
Terms = dict[str, Tensor]
ONLY_TERM = "residual"
_SMALLEST_BROADCAST = 8  # A smaller square is more likely a few points with as many components.
_BROADCAST_RANK, _ROWS_FOR_RANK = 3, 32


def as_terms(residuals: Residuals) -> Terms:
    if isinstance(residuals, Mapping):
        named = {str(name): term for name, term in residuals.items()}
    elif isinstance(residuals, list | tuple):
        named = {str(number): term for number, term in enumerate(residuals)}
    else:
        named = {ONLY_TERM: residuals}  # type: ignore[dict-item]
    if not named:
        raise InputError("The residuals hold no term. Return a tensor, or a dict of named tensors.")
    return {name: _as_matrix(name, term) for name, term in named.items()}


def _as_matrix(name: str, term: Tensor) -> Tensor:
    if not isinstance(term, Tensor):
        raise InputError(f"The term {name!r} is a {type(term).__name__}. Return a tensor, or a dict of named tensors.")
    if not term.is_floating_point() and not term.is_complex():
        raise InputError(f"The term {name!r} holds {term.dtype}, which has no gradient. Return a difference.")
    if not term.numel():
        raise InputError(f"The term {name!r} is empty: its shape is {tuple(term.shape)}.")
    if term.is_complex():
        term = torch.view_as_real(term.resolve_conj())
    matrix = term.reshape(-1, term.shape[-1] if term.ndim > 1 else 1)
    return matrix if len(matrix) >= matrix.shape[1] else matrix.T


def flatten(terms: Terms) -> Tensor:
    return torch.cat([term.detach().flatten() for term in terms.values()])


def mean_squares(terms: Terms) -> dict[str, float]:
    values = torch.stack([term.detach().square().mean() for term in terms.values()]).tolist()
    return dict(zip(terms, values, strict=True))


def depends_on(term: Tensor, parameters: Sequence[Tensor]) -> bool:
    return term.requires_grad and any(
        gradient is not None
        for gradient in torch.autograd.grad(term.sum(), parameters, retain_graph=True, allow_unused=True)
    )


def check_finite(terms: Terms) -> None:
    for name, term in terms.items():
        if bad := int((~term.detach().square().isfinite()).sum()):
            raise InputError(
                f"The term {name!r} is NaN or overflows in {bad} of its {term.numel()} entries. Check for missing "
                "readings, and for a logarithm, root or division at a point where it is not defined."
            )


def check_trainable(terms: Terms, parameters: Sequence[Tensor]) -> None:
    """Refuses the slips that would otherwise be minimised without complaint."""
    check_finite(terms)
    for name, term in terms.items():
        if _is_broadcast(term.detach()):
            raise InputError(
                f"The term {name!r} has shape {tuple(term.shape)}: a column (N, 1) was broadcast against a vector "
                "(N,). Give both the same shape, as with model(x)[:, 0]. If a square is meant, flatten it."
            )
        if not depends_on(term, parameters):
            raise InputError(
                f"The term {name!r} does not depend on the weights. Compute it from the model inside the function, "
                "with no detach() or no_grad(), and take derivatives with create_graph=True."
            )


def check_slopes(terms: Terms, slopes: Mapping[str, float]) -> None:
    """A term that is already 0 may be flat, as a bound that is met is."""
    for name, term in terms.items():
        if not slopes[name] and term.any():
            raise InputError(
                f"The term {name!r} does not change with the weights: its derivative is 0 everywhere. Check for "
                "second derivatives of ReLU, which need a smooth activation such as tanh, and for a start at 0."
            )


def _is_broadcast(term: Tensor) -> bool:
    """Whether a square is a column plus a row, or nearly as simple. A field on a square grid has a higher rank."""
    if len(term) != term.shape[1] or len(term) < _SMALLEST_BROADCAST:
        return False
    stride = max(1, len(term) // _ROWS_FOR_RANK)
    return (
        0
        < int(torch.linalg.matrix_rank(term[::stride, ::stride], rtol=torch.finfo(term.dtype).eps ** 0.75))
        <= _BROADCAST_RANK
    )


def check_same_names(before: Collection[str], after: Collection[str]) -> None:
    if list(before) != list(after):
        raise InputError(f"The terms changed from {list(before)} to {list(after)}. Return the same ones each time.")


def check_same_shapes(before: Terms, after: Terms) -> None:
    check_same_names(before, after)
    for name in before:
        if before[name].shape != after[name].shape:
            raise InputError(
                f"The term {name!r} changed its shape within one step. Its rows must not depend on the weights: "
                "multiply by a mask rather than selecting with one."
            )


def check_repeated(first: Terms, second: Terms) -> None:
    check_same_shapes(first, second)
    for name, term in first.items():
        if (term - second[name]).norm() > torch.finfo(term.dtype).eps ** 0.25 * term.norm():
            raise InputError(
                f"The term {name!r} changed between two calls with the same weights. Draw random numbers with "
                "PyTorch's global generator, which is replayed, or outside the function."
            )
