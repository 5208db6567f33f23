"""The factors of layers that are stepped together: what feeds them, when they are renewed, and their damping."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from pontryagin.control.joining import padded_to, together
from pontryagin.control.layers import AffineLayer
from pontryagin.curvature.layout import USUAL_ROWS, Layout, samplings_to_a_renewal
from pontryagin.curvature.moments import Moments, Sides, Wanted
from pontryagin.curvature.tokens import Tokens
from pontryagin.optim.closed_form_state import factors_in
from pontryagin.optim.rule import State
from pontryagin.optim.step_control import Stride

_INPUT_SHARE_OF_DAMPING = 0.3
_MEMORISING_ON_INPUTS, _MEMORISING_ON_COSTATES = 8.0, 2.0
_WELL_FED_ENTRIES, _MOST_ROUGHNESS = 100, 16.0  # Past the first, the damping grows with the root of the entries.
_FEEDING_RATE = 0.08
_MIX = 0.03  # The rate at which gradients feed moments that have rows
_INPUT_RANGE = 10.0  # How far from 1 the mean squared input may be put, where only gradients tell
_FACTORISATION_ATTEMPTS = 7
Swing = Callable[[Stride], tuple[Tensor, Tensor]]  # Gives the gradient to feed, and a spare buffer like it


def _roughness(layer: AffineLayer, state: State) -> float:
    """What multiplies the damping. Gradients give rougher moments than rows do, the more so for a large weight."""
    entries = 0 if state["samplings"] else layer.inputs * layer.outputs
    return min(_MOST_ROUGHNESS, max(1.0, (entries / _WELL_FED_ENTRIES) ** 0.5))


class Head(NamedTuple):
    """Where a stack holds the layer that gives the prediction."""

    slots: slice
    damping: Tensor  # What that of its inputs is multiplied by


class StackFactors:
    """Moments come from rows where the recorder has seen the layers run, and otherwise from their gradients.

    `stacked` holds the tensors of all the `states`, each with a slot for each group of each layer.
    """

    def __init__(
        self, layers: list[AffineLayer], layout: Layout, states: list[State], stacked: State, trained_share: float
    ) -> None:
        self.layers, self.layout, self.states, self._trained_share = layers, layout, states, trained_share
        self.slots, self._like = len(layers) * layout.groups, stacked["momentum"]
        widths = [layer.inputs + layout.biased for layer in layers], [layer.outputs for layer in layers]
        self.input_widths, self.output_widths = (self.per_slot(own)[..., None] for own in widths)
        uneven = tuple(self.per_slot(own) if len(set(own)) > 1 else None for own in widths)
        self.inputs, self.costates = factors_in(states[0] | stacked, uneven)
        self._sides = {layer: Sides(*factors_in(own), layout.biased) for layer, own in zip(layers, states, strict=True)}
        self.head: Head | None = None  # Set with the reaches, and read only on that step
        self.renewed = False  # At the latest sampling

    @property
    def _resting(self) -> bool:
        """Whether the factors sit out the next sampling."""
        return all(state["rest"] for state in self.states)

    def sides(self) -> Wanted:
        return dict.fromkeys(self._sides) if self._resting else {**self._sides}

    @property
    def unmeasured(self) -> bool:
        return not all(state["samplings"] or state["feedings"] for state in self.states)

    @property
    def from_rows(self) -> bool:
        return all(state["samplings"] for state in self.states)

    def input_sizes(self) -> Tensor:
        return self.inputs.diagonal(self.inputs.moment).sum(1, keepdim=True).sqrt_()[..., None]

    def size_of_unit_move(self, stride: Stride) -> Tensor:
        """√tr(D (A + εS) Dᵀ) for a D that moves the output by 1."""
        return ((1 + _INPUT_SHARE_OF_DAMPING * stride.damping) * self.output_widths).sqrt_()

    def _rates(self, counter: str, rates: list[float]) -> Tensor | float:
        """Counts a sample for each layer with a rate, and gives each slot's. The first samples are averaged evenly."""
        for position, state in enumerate(self.states):
            if rates[position]:
                state[counter] += 1
                rates[position] = max(rates[position], 1 / state[counter])
        return self._for_slots(rates)

    def _for_slots(self, values: list[float]) -> Tensor | float:
        return values[0] if len(set(values)) == 1 else self.per_slot(values)

    def per_slot(self, values: Sequence[float]) -> Tensor:
        """Each layer's value, as (slots, 1)."""
        rows = [[value] for value in values for _ in range(self.layout.groups)]
        return torch.tensor(rows, dtype=self._like.dtype, device="cpu").to(self._like.device, non_blocking=True)

    def feed(self, x: Tensor, spare: Tensor, mix: float = 0.0) -> None:
        """Each side's moment from a gradient x, with the other side whitened (Lin and others 2025).

        It is all that a layer without rows has, and is mixed into the moments of the others at the rate `mix`.
        """
        unseen = [not state["samplings"] for state in self.states]
        alone = self._for_slots([float(alone) for alone in unseen])
        rates = self._rates("feedings", [_FEEDING_RATE * alone for alone in unseen]) + mix * (1 - alone)
        inputs = self.inputs.unit(self.inputs.outer(x.mT, self.costates.left(x, spare).mT)).view(self.slots, -1)
        if not isinstance(self.costates, Tokens):
            self.costates.absorb(self.costates.unit(self.costates.outer(x, self.inputs.right(x, spare))), rates)
        size = self.inputs.mean_diagonal
        if any(unseen) and self.layout.biased:
            # A bias's input is 1, which gives the others a scale. Within limits, since a bias may have no effect.
            own = self.inputs.diagonal(self.inputs.moment).gather(1, self.input_widths[:, 0].long() - 1)
            change = ((size / own).clamp_(1 / _INPUT_RANGE, _INPUT_RANGE) / size).pow_(alone)
            self.inputs.moment.view(self.slots, -1).mul_(change)
            size = size * change
        self.inputs.absorb(inputs.mul_(size), rates)

    def absorb(self, measured: dict[AffineLayer, Moments], stride: Stride, swing: Swing) -> None:
        # A branch that did not run has nothing to be renewed from, and must not sit out its next turn.
        absent = any(
            state["samplings"] and layer not in measured for layer, state in zip(self.layers, self.states, strict=True)
        )
        self.renewed = not self._resting
        if self.renewed:
            self._renew(measured, stride, swing)
        rows = max(measured[layer].rows if layer in measured else USUAL_ROWS for layer in self.layers)
        ageing = min(1, self.states[0]["pace"]) / stride.damping  # Heavy damping hides what a stale moment has missed.
        interval = samplings_to_a_renewal(self.layout, rows, ageing, self._trained_share)
        # A low-rank factor takes a few renewals to find its directions, so its rests only double.
        renewals = min(interval, *(state["samplings"] or state["feedings"] for state in self.states))
        most = 2 ** (renewals - 1) if self.renewed else min(state["rest"] for state in self.states)
        self._schedule(interval, 0 if absent else min(most, interval) - 1)

    def _schedule(self, interval: int, rest: int) -> None:
        for state in self.states:
            state.update(interval=interval, rest=rest)

    def hold_head(self, head: Head) -> None:
        """Its errors go straight into the prediction, so its factors never rest."""
        self.head = head
        self._schedule(interval=1, rest=0)

    def _renew(self, measured: dict[AffineLayer, Moments], stride: Stride, swing: Swing) -> None:
        if any(fresh := [layer in measured for layer in self.layers]):
            rates = self._rates("samplings", [stride.averaging * seen for seen in fresh])
            kept = [(state["input_moment"], state["costate_moment"]) for state in self.states]
            samples = [measured.get(layer, own)[:2] for layer, own in zip(self.layers, kept, strict=True)]
            inputs, costates = (
                torch.cat([padded_to((len(sample), *factor.moment.shape[1:]), sample) for sample in own])
                for factor, own in zip((self.inputs, self.costates), zip(*samples, strict=True), strict=True)
            )
            self.inputs.absorb(inputs, rates)
            self.costates.absorb(self.costates.unit(costates), rates)
        # A wide layer is spared the mix, which costs more than a step.
        mix = _MIX if stride.control.steps and not self.layout.low_rank else 0.0
        if mix or not self.from_rows:
            self.feed(*swing(stride), mix)

    def dampings(self, stride: Stride) -> list[Tensor]:
        """For each block of A, and of G."""
        widths = (layer.inputs + self.layout.biased for layer in self.layers)
        memorising = self._for_slots([stride.control.memorising_by(width) for width in widths])
        damping = stride.damping * self._for_slots([*map(_roughness, self.layers, self.states)])
        on_inputs = _INPUT_SHARE_OF_DAMPING * damping + _MEMORISING_ON_INPUTS * memorising
        on_costates = damping + _MEMORISING_ON_COSTATES * memorising
        dampings = [
            factor.moment.new_ones(self.slots, len(factor.moment) // self.slots).mul_(amount)
            for factor, amount in ((self.inputs, on_inputs), (self.costates, on_costates))
        ]
        if self.head:
            dampings[0][self.head.slots] *= self.head.damping
        return [own.flatten() for own in dampings]


def factorise_all(stacks: list[StackFactors], stride: Stride) -> int:
    """Invert the renewed moments, with ten times the damping after each failure. Gives how many stacks still fail."""
    waiting = {stack: stack.dampings(stride) for stack in stacks if stack.renewed}
    for _ in range(_FACTORISATION_ATTEMPTS):
        if not waiting:
            break
        flags = []
        for stack, dampings in waiting.items():
            failures = [
                factor.invert(own) for factor, own in zip((stack.inputs, stack.costates), dampings, strict=True)
            ]
            for damping, failed in zip(dampings, failures, strict=True):
                damping.mul_(1 + 9 * failed)
            flags.append(torch.cat(failures).any())
        waiting = dict(compress(waiting.items(), together(flags).tolist()))
    return len(waiting)
