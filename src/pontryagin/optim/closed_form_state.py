"""The closed form's state for one weight. It names its own layout, which it keeps for good."""

import torch
from torch import Tensor

from pontryagin.curvature.blocks import Blocks
from pontryagin.curvature.factor import Factor
from pontryagin.curvature.layout import Layout, Side
from pontryagin.curvature.low_rank import LowRank, first_basis
from pontryagin.curvature.tokens import Tokens
from pontryagin.optim.rule import State

_UNMEASURED_REACH = 1e-3  # For a layer that joins between samplings, whose inputs may have any size


def identity_factor(name: str, side: Side, groups: int, like: Tensor) -> State:
    if not side.rank:
        blocks = torch.eye(side.size, dtype=like.dtype, device=like.device).repeat(groups * side.blocks, 1, 1)
        return {f"{name}_moment": blocks, f"{name}_factor": blocks.clone()}
    basis, ones = first_basis(side.rank, side.size, like).repeat(groups, 1, 1), like.new_ones(groups, 1, side.size)
    moment, inverse = (torch.cat([rows, ones], 1) for rows in (basis, torch.zeros_like(basis)))
    return {f"{name}_moment": moment, f"{name}_factor": inverse, f"{name}_basis": basis}


def new_closed_form_state(layout: Layout, dtype: torch.dtype, device: torch.device, pace: float = 1.0) -> State:
    figure = torch.zeros(layout.groups, 1, 1, dtype=dtype, device=device)
    return {
        "samplings": 0,
        "feedings": 0,
        "interval": 1,  # Samplings from one renewal of its factors to the next
        "rest": 0,  # Those that they have yet to sit out
        "biased": layout.biased,
        "pace": pace,
        **({"token_steps": 0} if layout.tokens else {}),
        "momentum": figure.new_zeros(layout.groups, layout.outputs.padded, layout.inputs.padded),
        "output_size": figure,
        "gain": figure.clone(),
        "slope_size": figure.clone(),
        "first_norm": figure.clone(),
        "scale": figure + 1,
        "reach": figure + _UNMEASURED_REACH,
        **identity_factor("input", layout.inputs, layout.groups, figure),
        **identity_factor("costate", layout.outputs, layout.groups, figure),
    }


def fitted_layout(state: State, outputs: int, inputs: int) -> Layout | None:
    """The state's layout, if it was made for groups with these many outputs and inputs."""
    groups = len(state["momentum"])

    def side(name: str, width: int) -> Side:
        blocks, rows, size = state[f"{name}_moment"].shape
        return Side(width, blocks // groups, size, rows - 1 if f"{name}_basis" in state else 0)

    sides = side("costate", outputs), side("input", inputs + state["biased"])
    return Layout(groups, *sides, state["biased"], "token_steps" in state) if all(own.snug for own in sides) else None


def factor_in(state: State, name: str, slots: int, widths: Tensor | None = None) -> Factor:
    """It shares the state's tensors."""
    parts = state[f"{name}_moment"], state[f"{name}_factor"], slots, name == "input"
    if f"{name}_basis" in state:
        return LowRank(*parts, state[f"{name}_basis"])
    return Tokens(*parts) if name == "costate" and "token_steps" in state else Blocks(*parts, widths=widths)


def factors_in(state: State, widths: tuple[Tensor | None, ...] = (None, None)) -> tuple[Factor, Factor]:
    """Those of the inputs and of the costates. The state may be a whole stack's."""
    slots = len(state["momentum"])
    return factor_in(state, "input", slots, widths[0]), factor_in(state, "costate", slots, widths[1])
