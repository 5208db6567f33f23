"""Hooks that watch an ordinary forward and backward pass, and hand a sample of each layer's rows to a ledger."""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import ref

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.utils._pytree import tree_leaves
from torch.utils.module_tracker import ModuleTracker

from pontryagin.control.compiled import CompiledTap, is_exporting
from pontryagin.control.final_norm import final_norms
from pontryagin.control.heads import Heads
from pontryagin.control.hooks import Hooks
from pontryagin.control.layers import AffineLayer
from pontryagin.control.ledger import Ledger
from pontryagin.control.rows import Draw, draw_rows
from pontryagin.control.uses import products_at

_PASSES = ModuleTracker()


class Recorder:
    """Fills `ledger` and `heads` while `sampling` is set.

    Cross-attention gives each part of one weight its own input. Their rows are pooled for the layers that `need_rows`.
    """

    def __init__(
        self,
        model: nn.Module,
        layers: list[AffineLayer],
        ledger: Ledger | None = None,
        need_rows: Callable[[AffineLayer], Any] = lambda _: False,
    ) -> None:
        self._model, self.ledger, self.heads = ref(model), ledger or Ledger(), Heads()
        self.sampling, self._salt, self._need_rows = True, 0, need_rows
        self.follows_derivatives = self.saw_empty_batch = self._heard = False
        self.head: AffineLayer | None = None  # The one with most energy. Its rows are counted between samplings too.
        self._rows_run: dict[AffineLayer, int] = {}
        self._layers: dict[Tensor, AffineLayer] = {}
        self._arrived: dict[Draw, Tensor] = {}
        # Hooks that only sampling needs are removed after it, since even an idle one costs time.
        self._hooks, self._sampling_hooks, self._aliasing = Hooks(), Hooks(), False
        for norm in final_norms(model, layers):
            self._hooks.before(norm, self._on_norm_input)
        self.watch(layers)

    def watch(self, layers: list[AffineLayer]) -> None:
        for layer in layers:
            self._layers[layer.weight] = layer
            for module in layer.modules:
                tap = CompiledTap(partial(self._record_compiled, layer, module))
                self._hooks.after(module, partial(self._on_output, layer, tap), prepend=True, with_kwargs=True)

    def choose_head(self) -> AffineLayer | None:
        last = self.ledger.last_layer
        return last and self.heads.choose(self.ledger.samples, last, self.head)

    @property
    def most_rows(self) -> int | None:
        """A bound on the rows of the head in this step: it counts passes with no backward too."""
        return self._rows_run.get(self.head) if self.head else None

    def wake_compiled_code(self) -> None:
        """Call when layers have a gradient. Code compiled before the hooks existed ignores them until it recompiles."""
        if not (self._heard or self._rows_run):
            torch.compiler.reset()
        self._heard = True

    def begin_step(self, sampling: bool, salt: int) -> None:
        if self.sampling or sampling:
            self.ledger.reset()
            self._sampling_hooks.remove_all()
            self.heads, self._arrived, self._aliasing = Heads(), {}, sampling and self.follows_derivatives
        self.sampling, self._salt, self._rows_run, self.saw_empty_batch = sampling, salt, {}, False
        if sampling:
            self._hook_for_sampling(salt)

    def _hook_for_sampling(self, step: int) -> None:
        # A head that is no module, as in `x @ embedding.weight.T`, shows only from the model's output. TorchScript
        # refuses a hook there unless the model takes one tensor, so it is tried once, and kept only if it is needed.
        unhooked, model = [layer for layer in self._layers.values() if not layer.modules], self._model()
        if (self.head in unhooked or (step == 1 and unhooked)) and not isinstance(model, ScriptModule | None):
            self._sampling_hooks.after(model, self._on_model_output)
        for module in (module for layer in self._layers.values() if self._aliasing for module in layer.modules):
            self._sampling_hooks.before(module, self._alias_input)

    def remove(self) -> None:
        self.begin_step(sampling=False, salt=0)
        self._hooks.remove_all()

    def _alias_input(self, module: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """A view of the input receives the costate that this layer alone hands back."""
        if torch.compiler.is_compiling() or not arguments:
            return None
        x = arguments[0]
        return (x.view_as(x), *arguments[1:]) if x.requires_grad and x.layout == torch.strided else None

    def _on_output(
        self, layer: AffineLayer, tap: CompiledTap, module: Any, arguments: Any, keywords: dict[str, Any], z: Tensor
    ) -> Tensor | None:
        idle = not (torch.compiler.is_compiling() or self.sampling or layer is self.head)
        if idle or not z.requires_grad:
            return None
        x = arguments[0] if arguments else next(iter(keywords.values()))
        if torch.compiler.is_compiling():
            return None if is_exporting() or not module.weight.requires_grad else tap(x, z)
        if z.is_nested or torch.jit.is_tracing() or not ((count := self._count(layer, z)) and self.sampling):
            return None
        if not (replayed := _PASSES.is_bw):  # What is staged was left by a pass that computed no weight gradient.
            self.ledger.pending.staged, self._arrived = {}, {}
        # Sparse inputs, other devices' replicas and torch.func's wrapped tensors go unsampled.
        plain = layer.weight.requires_grad and x.layout == torch.strided and z.device == layer.weight.device
        if not plain or torch.func.debug_unwrap(z) is not z:
            return None
        if not layer.convolution and z.ndim != 2:
            z = z.clone()  # This output is a view, whose hooks are lost if an in-place operation follows.
        self._await(self._draw(layer, module, x, count), x, z)
        self.heads.note_call(layer, x, z, replayed, self._read_product)
        return z

    def _on_model_output(self, model: nn.Module, arguments: Any, output: Any) -> None:
        if not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
            self.heads.note_outputs([x for x in tree_leaves(output) if torch.is_tensor(x)], self._read_product)

    def _on_norm_input(self, norm: nn.Module, arguments: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling() or not (self.sampling and arguments and torch.is_tensor(x := arguments[0])):
            return
        if x.requires_grad and torch.func.debug_unwrap(x) is x:
            self.heads.note_final_norm(norm, x)

    def _read_product(self, node: Any) -> AffineLayer | None:
        """A weight that `F.linear` applies with no call of a module, as attention's projections are."""
        for use in products_at(node, self._layers, unpack=False):
            layer, states = self._layers[use.parameter], use.states
            as_linear = use.outputs_first and use.rows_first and not layer.transposed
            wanted = as_linear and (use.part_from is None or self._need_rows(layer))
            if wanted and states is not None and states.layout == torch.strided and len(states):
                draw = self._draw(layer, None, states, len(states))
                node.register_prehook(partial(self._on_product_gradient, draw, use.part_from))
                return layer
        return None

    def _record_compiled(self, layer: AffineLayer, module: nn.Module, x: Tensor, costate: Tensor) -> None:
        if (count := self._count(layer, costate)) and self.sampling:
            self.ledger.stage(self._draw(layer, module, x, count), costate.clone(), hold=True)
            self.heads.note_compiled_call(layer, x)

    def _count(self, layer: AffineLayer, z: Tensor) -> int:
        count = layer.count_rows(z)
        self._rows_run[layer] = self._rows_run.get(layer, 0) + count
        self.saw_empty_batch |= not count
        return count

    def _draw(self, layer: AffineLayer, module: nn.Module | None, x: Tensor, count: int) -> Draw:
        return draw_rows(layer, module, x, self.ledger.rows_so_far(layer), count, self._salt)

    def _await(self, draw: Draw, operand: Tensor, result: Tensor) -> None:
        result.register_hook(partial(self._on_result_gradient, draw))
        if self._aliasing and operand.requires_grad and not operand.is_leaf:
            operand.register_hook(partial(self._on_operand_gradient, draw))

    def _on_product_gradient(self, draw: Draw, part_from: int | None, gradients: tuple[Tensor | None]) -> None:
        # Its uses inside `create_graph` passes go unseen, so under a loss with derivatives the gradient tells more.
        if (gradient := gradients[0]) is None or torch.is_grad_enabled() or self.follows_derivatives:
            return
        if part_from is not None:
            gradient = F.pad(gradient, (part_from, draw.layer.outputs - part_from - gradient.shape[1]))
        self._on_result_gradient(draw, gradient)

    def _on_result_gradient(self, draw: Draw, gradient: Tensor | None) -> Tensor | None:
        if gradient is None or torch.func.debug_unwrap(gradient) is not gradient:
            return None
        if not torch.is_grad_enabled():
            self.ledger.stage(draw, gradient)
            self.heads.latest = None
            return None
        self.ledger.note_arrival(draw)
        if not self.follows_derivatives:
            self.follows_derivatives = True
            return None
        self._arrived[draw] = gradient.view_as(gradient)
        return self._arrived[draw]

    def _on_operand_gradient(self, draw: Draw, gradient: Tensor | None) -> None:
        arrived = self._arrived.pop(draw, None)
        if arrived is not None and gradient is not None and gradient.requires_grad:
            self._await(draw.reversed(arrived), arrived, gradient)
