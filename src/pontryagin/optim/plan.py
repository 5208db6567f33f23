"""What FastEMSA does with each parameter."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pontryagin.control.layers import AffineLayer, working_dtype
from pontryagin.models.constraints import set_of
from pontryagin.optim.arrangement import Arrangement, States
from pontryagin.optim.closed_form_state import new_closed_form_state
from pontryagin.optim.confined import new_confined_state
from pontryagin.optim.diagonal import Role, new_diagonal_state
from pontryagin.optim.pool import Pool
from pontryagin.optim.rule import Group, State

_NOWHERE = torch.device("meta")


class PlanEntry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    rule: str
    reason: str
    state_bytes: int
    operations: int = 0  # In each step's products with the factors


class Plan(list[PlanEntry]):
    """One entry for each parameter. Prints as a table."""

    @property
    def state_bytes(self) -> int:
        return sum(entry.state_bytes for entry in self)

    def __str__(self) -> str:
        rows = [("parameter", "shape", "rule", "why", "operations a step", "state bytes")]
        for name, shape, rule, reason, size, operations in self:
            rows.append((name, "×".join(map(str, shape)), rule, reason, f"{operations:,}", f"{size:,}"))
        rows.append(("total", "", "", "", f"{sum(entry.operations for entry in self):,}", f"{self.state_bytes:,}"))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ([*map(str.ljust, row[:4], widths), *map(str.rjust, row[4:], widths[4:])] for row in rows)
        return "\n".join(map("  ".join, lines))


def _bytes(state: State, weight: Tensor) -> int:
    entries = sum(value.numel() for value in state.values() if torch.is_tensor(value))
    return entries * working_dtype(weight).to_real().itemsize


def _describe(weight: Tensor, kind: AffineLayer | Role, arrangement: Arrangement, states: States) -> tuple[Any, ...]:
    if isinstance(kind, Role):
        return "diagonal", kind.value, _bytes(new_diagonal_state(torch.empty_like(weight, device=_NOWHERE)), weight)
    layout = arrangement.layout(kind, states)
    tuned = ", fine-tuned" if states.get(weight, {}).get("pace", 1) < 1 else ""
    if weight_set := set_of(kind):
        reason = f"{weight_set}, inputs {layout.inputs}{tuned}"
        return "within a set", reason, _bytes(new_confined_state(kind.matrices_shape, _NOWHERE), weight)
    source = "rows" if states.get(weight, {}).get("samplings", bool(kind.modules)) else "gradients"
    state = new_closed_form_state(layout, working_dtype(weight).to_real(), _NOWHERE)
    outputs = f"{layout.outputs.width} tokens" if layout.tokens else f"outputs {layout.outputs}"
    interval = states.get(weight, {}).get("interval", 1)
    source += f" at 1 sampling in {interval}" * (interval > 1) + tuned
    return "closed form", f"inputs {layout.inputs}, {outputs}, from {source}", _bytes(state, weight), layout.operations


def plan_of(arrangement: Arrangement, groups: list[Group], states: States, pool: Pool) -> Plan:
    listed = [parameter for group in groups for parameter in group["params"]]
    trained = dict.fromkeys(parameter for parameter in arrangement.survey(groups, states) if parameter.requires_grad)
    kinds = arrangement.assign(list(trained), states)
    names: dict[Tensor, str] = {parameter: name for name, parameter in arrangement.model.named_parameters()}
    plan = Plan()
    for parameter in dict.fromkeys([*names, *listed]):
        name = names.get(parameter, "(outside the model)" if names else f"parameter {len(plan)}")
        if torch.nn.parameter.is_lazy(parameter):
            plan.append(PlanEntry(name, (), "not chosen yet", "its shape waits for the first batch", 0))
            continue
        if parameter in kinds:
            rule = _describe(parameter, kinds[parameter], arrangement, states)
        elif parameter in trained:
            rule = "closed form", "a last column of its weight", 0
        else:
            reason = "not in params" if parameter.requires_grad else "needs no gradient"
            rule = "frozen", reason if parameter.numel() else "empty", 0
        entry = PlanEntry(name, tuple(parameter.shape), *rule)
        plan.append(entry._replace(state_bytes=entry.state_bytes + pool.bytes_for(parameter)))
    return plan
