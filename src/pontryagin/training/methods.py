"""Optimizers by name: ours, and the peers that they are compared with."""

import importlib.util
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from pontryagin.control.layers import find_affine_layers
from pontryagin.optim.checks import spared_from_decay
from pontryagin.optim.coupled_emsa import FRESH_MOMENTUM, CoupledEMSA
from pontryagin.optim.fast_emsa import DEFAULT_LR, FastEMSA
from pontryagin.optim.gradient_msa import GradientMSA
from pontryagin.optim.msa import EMSA, MSA
from pontryagin.training.devices import cpu_has_bfloat16


def _groups(model: nn.Module, parameters: list[nn.Parameter], weight_decay: float) -> list[dict[str, Any]]:
    spared = spared_from_decay(model) if weight_decay else set()
    decayed = {"params": [p for p in parameters if p not in spared], "weight_decay": weight_decay}
    return [
        g for g in (decayed, {"params": [p for p in parameters if p in spared], "weight_decay": 0.0}) if g["params"]
    ]


class _KeepFloat32(TorchFunctionMode):
    """Muon orthogonalises in bfloat16, which many CPUs emulate at a tenth of the speed. That would flatter us."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function is torch.Tensor.bfloat16 and arguments[0].is_cpu:
            return arguments[0].clone()
        return function(*arguments, **keywords or {})


def _as_matrix(tensor: Tensor, weight: Tensor) -> Tensor:
    """A convolution's filters as rows, in the order that `weight` is stored in, so that it is viewed, not copied."""
    return (tensor if weight.is_contiguous() or weight.ndim == 2 else tensor.movedim(1, -1)).flatten(1)


class MuonWithAdamW(Optimizer):
    """`torch.optim.Muon` on the hidden matrices and AdamW on the rest, at one rate, as Muon's authors advise."""

    def __init__(self, model: nn.Module, lr: float, weight_decay: float) -> None:
        hidden = [layer.weight for layer in find_affine_layers(model)][:-1]
        packing = (module for module in model.modules() if isinstance(module, nn.MultiheadAttention | nn.RNNBase))
        hidden += [weight for module in packing for weight in module.parameters(recurse=False) if weight.ndim == 2]
        if not hidden:
            raise ValueError("Muon trains hidden layers only, and this model has none.")
        rest = [p for p in model.parameters() if p not in set(hidden)]
        self._native_bfloat16 = cpu_has_bfloat16()
        self._matrices = {weight: _as_matrix(weight.detach(), weight) for weight in hidden}
        self._parts = (
            torch.optim.Muon(list(self._matrices.values()), lr, weight_decay, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(_groups(model, rest, weight_decay), lr, fused=True),
        )
        super().__init__([group for part in self._parts for group in part.param_groups], {})
        self._share()

    def _share(self) -> None:
        for part, groups in zip(self._parts, (self.param_groups[:1], self.param_groups[1:]), strict=True):
            part.param_groups, part.state = groups, self.state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._share()

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        for weight in self._matrices:
            weight.grad = None

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = self._parts[1].step(closure)
        for weight, matrix in self._matrices.items():
            matrix.grad = None if weight.grad is None else _as_matrix(weight.grad, weight)
        with nullcontext() if self._native_bfloat16 else _KeepFloat32():
            self._parts[0].step()
        return loss


def _peer(kind: Callable[..., Optimizer], **options: Any) -> Callable[[nn.Module, float, float], Optimizer]:
    return lambda model, lr, decay: kind(_groups(model, list(model.parameters()), decay), lr, **options)


def _soap(*arguments: Any) -> Optimizer:
    if not importlib.util.find_spec("pytorch_optimizer"):
        raise ValueError("SOAP comes from another package: pip install pytorch-optimizer.")
    return importlib.import_module("pytorch_optimizer").SOAP(*arguments)


def _lbfgs(model: nn.Module, lr: float, weight_decay: float) -> Optimizer:
    limits: dict[str, Any] = {"max_iter": 10, "history_size": 50, "tolerance_grad": 0, "tolerance_change": 0}
    optimizer = torch.optim.LBFGS(model.parameters(), lr, line_search_fn="strong_wolfe", **limits)
    spared = spared_from_decay(model) if weight_decay else set(model.parameters())
    decayed = [p for p in model.parameters() if p.requires_grad and p not in spared]

    def add_penalty(_: Optimizer, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """PyTorch's L-BFGS has no weight decay, and its line search must see the penalty's value too."""

        def penalised() -> Tensor:
            loss = (keywords.get("closure") or arguments[1])()
            (penalty := weight_decay / 2 * torch.stack([p.norm().square() for p in decayed]).sum()).backward()
            return loss + penalty.detach()

        return (arguments[0], penalised), {}

    if decayed:
        optimizer.register_step_pre_hook(add_penalty)
    return optimizer


class Method(NamedTuple):
    build: Callable[[nn.Module, float, float], Optimizer]  # From the model, the rate and the weight decay
    lr: float
    decoupled: bool = False  # Whether weight decay shrinks weights directly, rather than being a term of the loss


METHODS = {
    "fast-emsa": Method(lambda model, lr, decay: FastEMSA(model, lr, weight_decay=decay), DEFAULT_LR, decoupled=True),
    "coupled-emsa": Method(
        lambda model, lr, decay: CoupledEMSA(model, lr, momentum=FRESH_MOMENTUM, weight_decay=decay), 2.0
    ),
    "emsa": Method(lambda model, lr, decay: EMSA(model, lr=lr, weight_decay=decay), 1.0),
    "msa": Method(lambda model, lr, decay: MSA(model, lr=lr, weight_decay=decay), 1.0),
    "gradient-msa": Method(
        lambda m, lr, decay: GradientMSA(m, lr, momentum=0.9, nesterov=True, weight_decay=decay), 0.01
    ),
    "sgd": Method(_peer(torch.optim.SGD), 0.03),
    "nesterov": Method(_peer(torch.optim.SGD, momentum=0.9, nesterov=True), 0.01),
    "adagrad": Method(_peer(torch.optim.Adagrad), 0.03),
    "adam": Method(_peer(torch.optim.Adam, fused=True), 0.01),
    "adamw": Method(_peer(torch.optim.AdamW, fused=True), 0.01, decoupled=True),
    "muon": Method(MuonWithAdamW, 0.01, decoupled=True),
    "soap": Method(_peer(_soap), 0.01, decoupled=True),
    "lbfgs": Method(_lbfgs, 1.0),
}


def method_name(name: str) -> str:
    for known in METHODS:
        if known.replace("-", "") == name.lower().replace("-", "").replace("_", ""):
            return known
    raise ValueError(f"Unknown method {name!r}. Use one of {', '.join(METHODS)}.")


def make_optimizer(name: str, model: nn.Module, lr: float | None = None, weight_decay: float = 0.0) -> Optimizer:
    method = METHODS[method_name(name)]
    return method.build(model, method.lr if lr is None else lr, weight_decay)
