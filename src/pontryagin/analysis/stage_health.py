"""The state, costate and units of each stage."""

import math
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pontryagin.analysis.blocks import some_blocks, state_in
from pontryagin.control.losses import Loss, resolve_loss
from pontryagin.control.replay import evaluating
from pontryagin.control.stages import Stages, find_stages, names_of
from pontryagin.control.tensors import takes_arrays

_OFF_BELOW = {"relu": 0.0, "relu6": 0.0, "gelu": -3.0, "silu": -5.0}
_FLAT_BEYOND = {"tanh": 2.5, "sigmoid": 5.0}  # Where under 3% of the greatest slope is left


@dataclass
class StageHealth:
    """Sizes are root mean squares at the stage's output, with costates per sample.

    `gain` is how fast H rises along its steepest ascent in the stage's weights. `dead` is the share of rectifier units
    that no sample turns on, and `saturated` the share of tanh and sigmoid units that are flat for nine samples in ten.
    """

    name: str
    state_size: float
    costate_size: float
    gain: float
    dead: float
    saturated: float


class _Units(TorchFunctionMode):
    """Sees every activation, whether a module or a bare function, and credits it to the stage entered last."""

    def __init__(self, channels_second: bool) -> None:
        super().__init__()
        self.stage: nn.Module | None = None
        self.flags: dict[tuple[nn.Module | None, str], list[Tensor]] = {}
        self._channels_second = channels_second

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        name = getattr(function, "__name__", "").rstrip("_")
        if (name in _OFF_BELOW or name in _FLAT_BEYOND) and arguments and (z := arguments[0].detach()).ndim > 1:
            z = (z.movedim(1, -1) if z.ndim > 3 or self._channels_second else z).flatten(0, -2)
            if name in _OFF_BELOW:
                self.flags.setdefault((self.stage, "dead"), []).append((z <= _OFF_BELOW[name]).all(0))
            else:
                flat = (z.abs() > _FLAT_BEYOND[name]).float().mean(0) >= 0.9
                self.flags.setdefault((self.stage, "saturated"), []).append(flat)
        return function(*arguments, **keywords or {})

    def share(self, stage: nn.Module, kind: str) -> float:
        flags = self.flags.get((stage, kind))
        return float(torch.cat(flags).float().mean()) if flags else 0.0


@takes_arrays
def stage_health(
    model: nn.Module, x: Tensor, y: Tensor, loss: str | Loss = "mse", *, stages: Stages = None
) -> list[StageHealth]:
    """By default the stages are a Sequential's children that hold weights, or else the model's blocks."""
    if stages is None and not isinstance(model, nn.Sequential):
        stages = [block.module for block in some_blocks(model, x, None)]
    modules = [module for module in dict.fromkeys(find_stages(model, stages)) if list(module.parameters())]
    units, outputs = _Units(any(isinstance(m, nn.Conv1d) for m in model.modules())), {}

    def leave(module: nn.Module, _: Any, output: Any) -> Any:
        state = state_in(output)
        outputs[module] = state if state.requires_grad else state.detach().requires_grad_()
        handed_on = outputs[module].clone()
        return (handed_on, *output[1:]) if isinstance(output, tuple) else handed_on

    with ExitStack() as hooks, evaluating(model), torch.enable_grad():
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(lambda module, _: setattr(units, "stage", module)))
            hooks.enter_context(module.register_forward_hook(leave))
        with units:
            output = model(x.clone())
        sources = [*outputs.values(), *(p for p in model.parameters() if p.requires_grad)]
        slopes = torch.autograd.grad(resolve_loss(loss)(output, y), sources, materialize_grads=True)
    norms = {source: float(slope.to_dense().double().norm()) for source, slope in zip(sources, slopes, strict=True)}
    return [
        StageHealth(
            name,
            float(state.detach().double().square().mean().sqrt()),
            len(x) * norms[state] / math.sqrt(state.numel()),
            math.hypot(*(norms.get(parameter, 0) for parameter in module.parameters())),
            units.share(module, "dead"),
            units.share(module, "saturated"),
        )
        for name, (module, state) in zip(names_of(model, outputs), outputs.items(), strict=True)
    ]
