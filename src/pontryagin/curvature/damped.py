"""The damped least-squares problem of a Jacobian, solved on its smaller side."""

import math

import torch
from torch import Tensor

from pontryagin.curvature.columns import Jacobian

_FEWEST_ROUGH_ROWS = 128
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


class DampedSystem:
    """Solves argmin ‖r + J v‖² + ρ‖v‖² from one factor of J Jᵀ + ρI or JᵀJ + ρI. J has a Frobenius norm of 1."""

    def __init__(self, jacobian: Jacobian, *, rough: bool = False) -> None:
        """`rough` lets a large ρ take the Gram matrix in float32, whose errors `refine` makes up for."""
        self.jacobian, self.wide = jacobian, jacobian.shape[0] <= jacobian.shape[1]
        self._side = jacobian if self.wide else Jacobian(jacobian.written_out().T)
        # Not on an accelerator, where a float32 product may have been set to round more coarsely still.
        self._rough = rough and jacobian.dense.is_cpu and min(jacobian.shape) > _FEWEST_ROUGH_ROWS
        self._gram: Tensor | None = None
        self.rho, self._factor = math.nan, jacobian.dense.new_empty(0)

    def factorise(self, rho: float) -> None:
        """By Cholesky's method, or by QR where ρ is too small to outweigh the rounding of the Gram matrix."""
        self.rho, self._factor = rho, self._factor.new_empty(0)  # Frees the old one first
        if self._rough and rho > _LEAST_FLOAT32_RHO and self._cholesky(torch.float32):
            return
        if rho > _LEAST_GRAM_RHO * torch.finfo(self._factor.dtype).eps and self._cholesky(self._factor.dtype):
            return
        self._gram, (size, length) = None, self._side.shape
        stacked = self._factor.new_zeros(size, length + size)
        self._side.write_into(stacked[:, :length])
        stacked[:, length:].diagonal().fill_(rho**0.5)
        torch.geqrf(stacked.T, out=(stacked.T, stacked.new_empty(size)))
        self._factor = stacked[:, :size].tril()

    def _cholesky(self, dtype: torch.dtype) -> bool:
        if self._gram is None or self._gram.dtype != dtype:
            self._gram = self._side.lower_gram(dtype)
        damped = self._gram.to(self._factor.dtype, copy=True)
        damped.diagonal().add_(self.rho)
        # The transpose is laid out as LAPACK wants it, which halves the time.
        factor, failed = torch.linalg.cholesky_ex(
            damped.T, upper=True, out=(damped.T, damped.new_empty((), dtype=torch.int32))
        )
        if failed:
            return False
        self._factor = factor.T
        return True

    def _inverse_times(self, vector: Tensor) -> Tensor:
        half = torch.linalg.solve_triangular(self._factor, vector[:, None], upper=False)
        return torch.linalg.solve_triangular(self._factor.T, half, upper=True)[:, 0]

    def refine(self, guess: Tensor | None, residual: Tensor) -> Tensor:
        """What to add to a guess, given the residual after its move v, to bring Jᵀ r + ρv to 0.

        A guess is v, followed for a wide J by the multipliers y with v = −Jᵀy. None stands for no move yet.
        """
        if not self.wide:
            slope = self.jacobian.transposed_times(residual)
            return -self._inverse_times(slope if guess is None else slope + self.rho * guess)
        multipliers = self._inverse_times(residual if guess is None else residual - self.rho * guess[-len(residual) :])
        return torch.cat([self.jacobian.transposed_times(-multipliers), multipliers])

    def promised_fall(self, guess: Tensor, residual: Tensor) -> Tensor:
        """‖r‖² − ‖r + J v‖² for the first guess, in a form that rounding in v does not swamp."""
        move = guess[: self.jacobian.shape[1]]
        if self.wide and self._gram is None:
            return residual @ residual - (self.rho * guess[len(move) :]).square().sum()
        return self.jacobian.times(move).square().sum() + 2 * self.rho * move @ move

    def precondition(self, gradient: Tensor) -> Tensor:
        """(JᵀJ + ρI)⁻¹ g, for a g that need not lie in the span of J's rows."""
        if not self.wide:
            return self._inverse_times(gradient)
        return (
            gradient - self.jacobian.transposed_times(self._inverse_times(self.jacobian.times(gradient)))
        ) / self.rho

    def surprise(self, residual: Tensor) -> Tensor:
        """−log of the density of r for each row, less a constant, if r is normal with the likeliest s² (J Jᵀ + ρI)."""
        move = self.refine(None, residual)[: self.jacobian.shape[1]]
        least = (residual + self.jacobian.times(move)).square().sum() + self.rho * move @ move
        return least.log() / 2 + (self._factor.diagonal().abs() / self.rho**0.5).log().sum() / len(residual)

    def sensitivity(self, column: int) -> tuple[Tensor, Tensor]:
        """An unknown's row of (JᵀJ + ρI)⁻¹ Jᵀ, and the share of a change in it that the solve would recover."""
        unit = self._factor.new_zeros(self.jacobian.shape[1])
        unit[column] = 1
        if self.wide:
            effect = self.jacobian.times(unit)
            half = torch.linalg.solve_triangular(self._factor, effect[:, None], upper=False)
            return self._inverse_times(effect), half.square().sum()
        inverse = self._inverse_times(unit)
        return self.jacobian.times(inverse), 1 - self.rho * inverse[column]

    def leverages(self) -> Tensor:
        """The share of a change in each residual that the solve removes: the diagonal of J (JᵀJ + ρI)⁻¹ Jᵀ."""
        if self.wide:
            return 1 - self.rho * torch.cholesky_inverse(self._factor).diagonal()
        return torch.linalg.solve_triangular(self._factor, self._side.dense, upper=False).square_().sum(0)

    def rough_leverages(self) -> Tensor:
        """Hutchinson's estimate of them from one solve, which is good only as a mean over many rows."""
        generator = torch.Generator().manual_seed(rows := self.jacobian.shape[0])
        signs = (2 * torch.randint(2, [rows], generator=generator, device="cpu") - 1).to(self._factor)
        if self.wide:
            return 1 - self.rho * signs * self._inverse_times(signs)
        return signs * self.jacobian.times(self._inverse_times(self.jacobian.transposed_times(signs)))
