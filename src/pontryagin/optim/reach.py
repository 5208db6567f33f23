"""How far each layer's output may move, in radii. No layer may move the prediction more than the last one does."""

import torch
from torch import Tensor

from pontryagin.control.layers import AffineLayer
from pontryagin.curvature.moments import Moments
from pontryagin.optim.closed_form import ClosedForm
from pontryagin.optim.pretrained import pace_as_head
from pontryagin.optim.ranks import Ranks
from pontryagin.optim.stack_factors import Head
from pontryagin.optim.step_control import Stride

_TIMES_OWN_SIZE = 4.0  # The reach of a prediction that is small
_SCALE_DECAY = 0.8
_SCALE_FROM_ZERO = 16.0  # An output that starts at zero, as an adapter's does, says nothing of the size that it needs.
_WIDE = 64  # Units for each output of the model, past which their moves add up in the prediction
_GAIN_DECAY, _GAINS_KEPT_ABOVE = 0.7, 0.5  # In one sampling, once the progress is below the second
_LAYERS_AT_FULL_REACH = 6.0
_TABLE_SHARE_OF_GAIN = 0.5  # Its gradient overstates it, since the uses of a common token add up.
_TABLE_TIMES_SIZE, _LEAST_TABLE_SIZE = 4.0, 0.04
_GROWTH_POWER = 0.65  # Below 1, or a large output would earn the steps that make it larger still
_USUAL_HEAD_INPUT = 0.3  # In mean square
Norms = dict[ClosedForm, Tensor]
Measured = dict[AffineLayer, Moments]


def _last_reach(stack: ClosedForm, slots: slice, sizes: Tensor, stride: Stride) -> Tensor:
    """A prediction has to grow to the targets' size, and a classifier's scores until its hardest rows are right."""
    size, first_size, scale = sizes[slots], stack.first_size[slots], stack.scale[slots]
    if stack.layout.tokens:  # Scores are in nats, however large a trained head's have become.
        size, first_size = size / first_size.clamp_min(1), first_size.clamp_max(1)
    elif stride.pushing:
        first_size.clamp_(min=size * stride.control.progress**0.5)
    scale.mul_(_SCALE_DECAY).clamp_(min=_TIMES_OWN_SIZE * size).masked_fill_(size == 0, _SCALE_FROM_ZERO)
    growing = (size * stride.control.hard_level**0.5 * stride.control.trust) ** _GROWTH_POWER
    return size.minimum(first_size).maximum(growing).clamp_min_(1).minimum(scale).mean()


def _head_damping(inputs: Tensor, gains: Tensor) -> Tensor:
    """A head that grows to make up for small inputs slows the layers before it, once their `gains` are large."""
    return (_USUAL_HEAD_INPUT / inputs).minimum(gains.to(inputs)).nan_to_num_(1).clamp_min_(1)


def _sum_of_squares(figures: Norms, device: torch.device, ranks: Ranks) -> Tensor:
    """Over all layers. A convolution's groups count as one."""
    terms = [own.square().sum().to(device) / stack.layout.groups for stack, own in figures.items()]
    return torch.stack(ranks.terms_of_sum(terms)).sum()


def _hold_back(
    norms: Norms, measured: Measured, sizes: Norms, last: AffineLayer | None, stride: Stride, ranks: Ranks
) -> None:
    """Set the last layer's reach, and keep each other's below that over its gain."""
    # A gradient is a costate times an input, which gives the size of costates that no hook sees.
    costates = {stack: own[1].view(-1, 1, 1) / stack.factors.input_sizes() for stack, own in norms.items()}
    owner, width = next((stack for stack in norms if last in stack.layers), None), 0
    if owner and last:
        slots, width = owner.slots_of(last), last.outputs
        reach = _last_reach(owner, slots, sizes[owner], stride) * pace_as_head(owner.pace)
        last_costate = costates[owner][slots].mean()
    reach, last_costate, widths = ranks.sum_each([reach, last_costate, width] if width else [0, 0, 0])
    if not (width := int(widths)):
        return
    # Behind a normalisation, steps that grow the states lower the gains, and would earn themselves a longer reach.
    decay = _GAIN_DECAY if stride.control.progress < _GAINS_KEPT_ABOVE else 1
    for stack, costate in costates.items():
        gain = (costate / last_costate.to(costate.device)).nan_to_num_(0, 0, 0)
        for layer in filter(measured.__contains__, stack.layers):
            gain[stack.slots_of(layer)] = measured[layer].gain
        excess = (stack.factors.output_widths / (_WIDE * width)).clamp_min_(1)
        gain *= _TABLE_SHARE_OF_GAIN if stack.layers[0].table else excess.sqrt_()
        stack.gain.mul_(decay).clamp_(min=gain)
        allowed = reach.to(gain.device) / stack.gain
        # With no rows, the last layer is a guess, and a wrong guess must not freeze the others.
        torch.fmin(stack.reach, allowed if measured else allowed.maximum(sizes[stack]), out=stack.reach)
    # Each layer's move adds to the prediction's.
    total = _sum_of_squares({stack: stack.reach * stack.gain for stack in norms}, reach.device, ranks)
    gains = _sum_of_squares({stack: stack.gain * bool(stack.group["lr"]) for stack in norms}, reach.device, ranks)
    crowding = (total / (_LAYERS_AT_FULL_REACH * reach.square())).nan_to_num_(1).clamp_min_(1)
    for stack in norms:
        if measured:
            stack.reach.mul_(crowding.rsqrt().to(stack.reach.device))
    if owner:
        owner.reach[slots] = reach / max(1, owner.pace)
        owner.factors.hold_head(Head(slots, _head_damping(owner.inputs.mean_diagonal[slots], gains)))


def set_reaches(norms: Norms, measured: Measured, last: AffineLayer | None, stride: Stride, ranks: Ranks) -> None:
    """`norms` are those of each stack's momentum and gradient. Gains count only if `last` is in one of the stacks."""
    sizes = {stack: stack.output_sizes() for stack in norms}
    for stack, size in sizes.items():
        torch.where(stack.first_size == 0, size, stack.first_size, out=stack.first_size)
        if stack.layers[0].table:
            # An embedding's rows are its outputs, so each entry moves by a share of the size that it started with.
            least = _LEAST_TABLE_SIZE * stack.layout.inputs.width**0.5
            torch.mul(stack.first_size.clamp_min(least), _TABLE_TIMES_SIZE, out=stack.reach)
        else:  # Outputs that start large, as on unscaled data, need a reach to match.
            torch.minimum(size, stack.first_size, out=stack.reach).clamp_min_(1)
        stack.reach.mul_(min(1, stack.pace))
        stack.factors.head = None
    head = last if last and (measured or not last.table) else None  # A table that is only looked up is no head.
    _hold_back(norms, measured, sizes, head, stride, ranks)
    for stack in norms:
        stack.reach.mul_(stack.factors.size_of_unit_move(stride))
