"""Moves a trained model's layers into their sets, one after another, by their state errors on data.

Each batch goes through the model twice, with the original weights and with the new. All these passes wait at a layer
until it is solved, so the time grows in proportion to the depth, whatever the model's `forward` looks like.
"""

import itertools
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pontryagin.compression.paused import PausedPass
from pontryagin.compression.samples import copied, inputs_in
from pontryagin.compression.state_error import Solved, StateError
from pontryagin.control.layers import AffineLayer
from pontryagin.control.replay import device_of, evaluating
from pontryagin.maximisers.sets import WeightSet
from pontryagin.models.attention import is_attention, projected_by
from pontryagin.optim.precision import full_precision
from pontryagin.training.inputs import caller

MOST_BATCHES = 128
MOST_BYTES = 2**31  # Of one layer's inputs, over all the passes that wait there


class _Call(NamedTuple):
    layer: AffineLayer
    module: nn.Module
    inputs: list[Tensor]
    earlier: tuple[AffineLayer, ...] = ()  # Layers of the same module, which have yet to run


def _shapes(call: _Call | None) -> list[torch.Size]:
    return [x.shape for x in call.inputs] if call else []


def _attended(attention: nn.MultiheadAttention, arguments: Any, keywords: Any) -> Tensor:
    """The input of `out_proj`, which never runs as a module: the attention's output were that layer the identity."""
    weight = attention.out_proj.weight
    plain = {weight: torch.eye(len(weight)).to(weight)}
    if (bias := attention.out_proj.bias) is not None:
        plain[bias] = torch.zeros_like(bias)
    with _holding(plain):
        return attention.forward(*arguments, **keywords)[0]


@contextmanager
def _holding(values: Mapping[Any, Tensor]) -> Iterator[None]:
    before = {parameter: parameter.data for parameter in values}
    try:
        for parameter, value in values.items():
            parameter.data = value
        yield
    finally:
        for parameter, value in before.items():
            parameter.data = value


@contextmanager
def _watching(model: nn.Module, layers: list[AffineLayer], on_call: Callable[[_Call], None]) -> Iterator[None]:
    """Inside, `on_call` hears of each call of a layer just before it runs."""
    owners = {module: layer for layer in layers for module in layer.modules}
    projections: dict[nn.Module, dict[str, AffineLayer]] = {}
    for layer in layers:
        if layer.holder:
            projections.setdefault(layer.holder[0], {})[layer.holder[1]] = layer

    def before(module: nn.Module, arguments: Any, keywords: Any) -> None:
        on_call(_Call(owners[module], module, [(*arguments, *keywords.values())[0]]))

    def before_attention(module: Any, arguments: Any, keywords: Any) -> None:
        earlier: tuple[AffineLayer, ...] = ()
        for name, layer in projections.get(module, {}).items():
            on_call(_Call(layer, module, projected_by(name, arguments, keywords), earlier))
            earlier += (layer,)
        if module.out_proj in owners:
            on_call(_Call(owners[module.out_proj], module.out_proj, [_attended(module, arguments, keywords)], earlier))

    with ExitStack() as stack:
        # The fast path of PyTorch's transformer gives its layers nested tensors.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for module in model.modules():
            if module in owners or is_attention(module):
                hook = before if module in owners else before_attention
                stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        yield


def _real_rows(x: Any) -> Tensor | None:
    """Hugging Face's mark of the tokens that are not padding."""
    return x.get("attention_mask") if isinstance(x, Mapping) else None


def _holders(model: nn.Module) -> dict[nn.Module, list[nn.Module]]:
    """For each module, those that it is a part of."""
    holders: dict[nn.Module, list[nn.Module]] = {model: []}
    for module in model.modules():
        holders |= {child: [*holders[module], module] for child in module.children()}
    return holders


class _Calibration:
    def __init__(self, model: nn.Module, sets: dict[AffineLayer, WeightSet], data: Any) -> None:
        self.solved: dict[AffineLayer, Solved] = {}
        self._model, self._sets, self._forward = model, sets, caller(model)
        self._calls: Counter[AffineLayer] = Counter()  # On the first batch, in the order of the first calls
        inputs, sizes = inputs_in(data, model), [1]
        if (first := next(inputs, None)) is None:
            raise ValueError("The data gave no batches.")

        def count(call: _Call) -> None:
            self._calls[call.layer] += 1
            sizes.append(2 * sum(x.nbytes for x in set(call.inputs)))

        with _watching(model, list(sets), count):
            self._forward(copied(first))
        self._batches = [first, *itertools.islice(inputs, max(0, min(MOST_BATCHES, MOST_BYTES // max(sizes)) - 1))]

    def _settle(self, error: StateError) -> None:
        if error.reached:
            self.solved[error.layer] = error.solve(self._sets[error.layer])

    def solve_repeated(self) -> None:
        """A layer that runs several times feeds itself, so it is solved on all its inputs in the original model."""
        errors = {layer: StateError(layer, n * len(self._batches)) for layer, n in self._calls.items() if n > 1}
        for x in self._batches if errors else ():

            def add(call: _Call, x: Any = x) -> None:
                errors[call.layer].add(call.module, call.inputs, None, _real_rows(x))

            with _watching(self._model, list(errors), add):
                self._forward(copied(x))
        for error in errors.values():
            self._settle(error)

    def solve_in_turn(self) -> None:
        layers, holders = list(self._sets), _holders(self._model)
        originals = {p: p.data for layer in layers for p in (layer.weight, layer.bias) if p is not None}
        place = {layer: number for number, layer in enumerate(self._calls)}
        before, after = ([PausedPass(partial(self._forward, copied(x))) for x in self._batches] for _ in range(2))
        with_new_weights = set(after)

        def on_call(call: _Call) -> None:
            own = threading.current_thread()
            assert isinstance(own, PausedPass), "A model that starts threads of its own cannot be calibrated."
            if call.layer not in self.solved:
                own.pause(call, holders[call.module])
            for layer in filter(self.solved.__contains__, (*call.earlier, call.layer)):
                for parameter, value in self.solved[layer].values.items():
                    parameter.data = value if own in with_new_weights else originals[parameter]

        with _holding(originals), _watching(self._model, layers, on_call), ExitStack() as stack:
            due = [*before, *after]
            for each in due:
                stack.callback(each.abandon)
            while len(self.solved) < len(layers):
                for each in due:
                    each.advance()
                calls: dict[PausedPass, _Call] = {p: p.waiting_with for p in (*before, *after) if p.waiting_with}
                if not calls:
                    return
                # A layer that the first batch missed is on a side road, and cannot wait for those that follow.
                layer = min((call.layer for call in calls.values()), key=lambda layer: place.get(layer, -1))
                due = [each for each, call in calls.items() if call.layer is layer]
                here = {each: calls[each] for each in due}
                self._solve_one(layer, [*map(here.get, before)], [*map(here.get, after)])

    def _solve_one(self, layer: AffineLayer, before: list[_Call | None], after: list[_Call | None]) -> None:
        """Takes each batch's call with the original weights and with the new, where it made one."""
        error, pairs = StateError(layer, len(self._batches)), list(zip(before, after, strict=True))
        # Where the data chooses a row's route, as among experts, the two passes may bring different rows.
        same_rows = all(_shapes(old) == _shapes(new) for old, new in pairs)
        for (old, new), x in zip(pairs, self._batches, strict=True):
            if call := new or old:
                originals = old.inputs if old and same_rows and self.solved else None
                error.add(call.module, call.inputs, originals, _real_rows(x))
        self._settle(error)


def calibrate(model: nn.Module, sets: dict[AffineLayer, WeightSet], data: Any) -> dict[AffineLayer, Solved]:
    """New weights for those of the layers that the data reaches. The model is left as it was."""
    with torch.inference_mode(False), torch.no_grad(), evaluating(model), full_precision(device_of(model)):
        calibration = _Calibration(model, sets, data)
        calibration.solve_repeated()
        calibration.solve_in_turn()
    return calibration.solved
