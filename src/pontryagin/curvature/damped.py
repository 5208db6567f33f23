"""The damped least-squares problem of a Jacobian, solved on its smaller side."""

import math

import torch
from torch import Tensor

_BLOCK_ROWS = 128
_LEAST_FLOAT32_RHO = 3e-8
_LEAST_GRAM_RHO = 0.3  # In units of the machine's epsilon
# At its peak a step holds the Jacobian and a working copy of it, and the Gram matrix, its factor and a working copy.
_JACOBIAN_COPIES, _GRAM_COPIES = 2, 3


def rows_that_fit(weights: int, entries: float) -> int:
    """The most rows of a Jacobian whose solve holds no more than so many numbers at once."""
    if entries >= (_JACOBIAN_COPIES + _GRAM_COPIES) * weights**2:
        return int((entries - _GRAM_COPIES * weights**2) / (_JACOBIAN_COPIES * weights))
    linear = _JACOBIAN_COPIES * weights
    return int((math.sqrt(linear**2 + 4 * _GRAM_COPIES * entries) - linear) / (2 * _GRAM_COPIES))


def _lower_gram(x: Tensor) -> Tensor:
    """x xᵀ on and below the diagonal, which is all that Cholesky's method reads, for about half the work."""
    gram = x.new_zeros(len(x), len(x))
    block = _BLOCK_ROWS if x.is_cpu else len(x)  # An accelerator does better with one large product.
    for start in range(0, len(x), block):
        end = start + block
        gram[start:end, :end] = x[start:end] @ x[:end].T
    return gram


class DampedSystem:
    """Solves argmin ‖r + J v‖² + ρ‖v‖² from one factor of J Jᵀ + ρI or JᵀJ + ρI. J has a Frobenius norm of 1."""

    def __init__(self, jacobian: Tensor, *, rough: bool = False) -> None:
        """`rough` lets a large ρ take the Gram matrix in float32, whose errors `refine` makes up for."""
        self.jacobian, self._wide = jacobian, len(jacobian) <= jacobian.shape[1]
        self._side = jacobian if self._wide else jacobian.T
        # Not on an accelerator, where a float32 product may have been set to round more coarsely still.
        self._rough = rough and jacobian.is_cpu and len(self._side) > _BLOCK_ROWS
        self._gram: Tensor | None = None
        self.rho, self._factor = math.nan, jacobian.new_empty(0)

    def factorise(self, rho: float) -> None:
        """By Cholesky's method, or by QR where ρ is too small to outweigh the rounding of the Gram matrix."""
        self.rho, self._factor = rho, self._factor.new_empty(0)  # Frees the old one first
        if self._rough and rho > _LEAST_FLOAT32_RHO and self._cholesky(torch.float32):
            return
        if rho > _LEAST_GRAM_RHO * torch.finfo(self._side.dtype).eps and self._cholesky(self._side.dtype):
            return
        self._gram, (size, length) = None, self._side.shape
        stacked = self._side.new_zeros(size, length + size)
        stacked[:, :length] = self._side
        stacked[:, length:].diagonal().fill_(rho**0.5)
        torch.geqrf(stacked.T, out=(stacked.T, stacked.new_empty(size)))
        self._factor = stacked[:, :size].tril()

    def _cholesky(self, dtype: torch.dtype) -> bool:
        if self._gram is None or self._gram.dtype != dtype:
            self._gram = _lower_gram(self._side.to(dtype))
        damped = self._gram.to(self._side.dtype, copy=True)
        damped.diagonal().add_(self.rho)
        factor, failed = torch.linalg.cholesky_ex(damped)
        if failed:
            return False
        self._factor = factor
        return True

    def _inverse_times(self, vector: Tensor) -> Tensor:
        half = torch.linalg.solve_triangular(self._factor, vector[:, None], upper=False)
        return torch.linalg.solve_triangular(self._factor.T, half, upper=True)[:, 0]

    def refine(self, guess: Tensor | None, residual: Tensor) -> Tensor:
        """What to add to a guess, given the residual after its move v, to bring Jᵀ r + ρv to 0.

        A guess is v, followed for a wide J by the multipliers y with v = −Jᵀy. None stands for no move yet.
        """
        if not self._wide:
            slope = residual @ self.jacobian
            return -self._inverse_times(slope if guess is None else slope + self.rho * guess)
        multipliers = self._inverse_times(residual if guess is None else residual - self.rho * guess[-len(residual) :])
        return torch.cat([-multipliers @ self.jacobian, multipliers])

    def promised_fall(self, guess: Tensor, residual: Tensor) -> Tensor:
        """‖r‖² − ‖r + J v‖² for the first guess, in a form that rounding in v does not swamp."""
        move = guess[: self.jacobian.shape[1]]
        if self._wide and self._gram is None:
            return residual @ residual - (self.rho * guess[len(move) :]).square().sum()
        return (self.jacobian @ move).square().sum() + 2 * self.rho * move @ move

    def precondition(self, gradient: Tensor) -> Tensor:
        """(JᵀJ + ρI)⁻¹ g, for a g that need not lie in the span of J's rows."""
        if self._wide:
            return (gradient - self._inverse_times(self.jacobian @ gradient) @ self.jacobian) / self.rho
        return self._inverse_times(gradient)

    def sensitivity(self, column: int) -> tuple[Tensor, Tensor]:
        """An unknown's row of (JᵀJ + ρI)⁻¹ Jᵀ, and the share of a change in it that the solve would recover."""
        if self._wide:
            half = torch.linalg.solve_triangular(self._factor, self.jacobian[:, column, None], upper=False)
            return self._inverse_times(self.jacobian[:, column]), half.square().sum()
        unit = torch.zeros_like(self.jacobian[0])
        unit[column] = 1
        inverse = self._inverse_times(unit)
        return self.jacobian @ inverse, 1 - self.rho * inverse[column]

    def leverages(self) -> Tensor:
        """The share of a change in each residual that the solve removes: the diagonal of J (JᵀJ + ρI)⁻¹ Jᵀ."""
        if self._wide:
            return 1 - self.rho * torch.cholesky_inverse(self._factor).diagonal()
        return torch.linalg.solve_triangular(self._factor, self.jacobian.T, upper=False).square_().sum(0)
