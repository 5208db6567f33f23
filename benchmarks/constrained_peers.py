"""The usual ways to train constrained weights. Each is fused AdamW, with its own treatment of the layers' weights.

They work on a plain model, outside autograd, which is the cheapest form of each.
"""

import torch

from pontryagin.control.layers import find_affine_layers


def weights_of(model):
    return [layer.weight for layer in find_affine_layers(model)]


def rest_of(model):
    weights = set(weights_of(model))
    return [parameter for parameter in model.parameters() if parameter not in weights]


def row_scales(weight):
    """The scales that `constrain` gives a binary weight, so that all methods share a start."""
    return weight.detach().abs().mean(tuple(range(1, weight.ndim)), keepdim=True)


class Peer(torch.optim.AdamW):
    def __init__(self, parameters, lr):
        super().__init__(parameters, lr, weight_decay=0, fused=True)
        self.finish()

    def prepare(self):
        """Runs between the backward pass and Adam's step."""

    def finish(self):
        """Puts the weights in their set."""

    def step(self, closure):
        loss = closure()
        with torch.no_grad():
            self.prepare()
            super().step()
            self.finish()
        return loss


class StraightThrough(Peer):
    """Courbariaux, Bengio and David 2015: Adam on a hidden float copy, whose signs are the weights.

    `free_lr` is the rate of the other parameters.
    """

    def __init__(self, model, lr, free_lr):
        self.parts = [(weight, weight.detach().clone(), row_scales(weight)) for weight in weights_of(model)]
        hidden = [copy for _, copy, _ in self.parts]
        super().__init__([{"params": hidden}, {"params": rest_of(model), "lr": free_lr}], lr)

    def prepare(self):
        for weight, copy, _ in self.parts:
            copy.grad, weight.grad = weight.grad, None

    def finish(self):
        for weight, copy, scale in self.parts:
            torch.copysign(scale, copy.clamp_(-1, 1), out=weight.data)


class TernaryStraightThrough(StraightThrough):
    """Li, Zhang and Liu 2016: a weight is zero while its hidden copy is under 0.7 of its row's mean size."""

    def finish(self):
        for weight, copy, scale in self.parts:
            sizes = torch.abs(copy, out=weight.data)
            sizes.gt_(0.7 * sizes.mean(tuple(range(1, weight.ndim)), keepdim=True)).mul_(1.35 * scale).copysign_(copy)


class Bop(Peer):
    """Helwegen et al. 2019: flip a weight once its average gradient opposes it by more than a threshold.

    The averaging rate follows the schedule.
    """

    def __init__(self, model, rate, threshold, free_lr):
        self.parts = [(weight, torch.zeros_like(weight), row_scales(weight)) for weight in weights_of(model)]
        self.rate, self.threshold = rate / free_lr, threshold
        super().__init__(rest_of(model), free_lr)
        for weight, _, scale in self.parts:
            torch.copysign(scale, weight.data, out=weight.data)

    def prepare(self):
        for weight, average, scale in self.parts:
            average.lerp_(weight.grad, min(1, self.rate * self.param_groups[0]["lr"]))
            torch.copysign(scale, (weight * (self.threshold / scale.square())).sub_(average), out=weight.data)
            weight.grad = None


class GradualPruning(Peer):
    """Zhu and Gupta 2017: start dense, and prune each layer's smallest weights on a cubic schedule.

    Pruning starts after a tenth of the steps, happens every 10, and ends at the share `end` of them.
    """

    def __init__(self, model, lr, end, sparsity, steps):
        self.masks = {weight: torch.ones_like(weight) for weight in weights_of(model)}
        self.sparsity, self.first, self.taken = sparsity, steps // 10, 0
        self.last = max(self.first + 1, int(min(end, 1) * steps))
        super().__init__(model.parameters(), lr)

    def prepare(self):
        self.taken += 1
        if self.first < self.taken <= self.last and (self.last - self.taken) % 10 == 0:
            share = self.sparsity * (1 - ((self.last - self.taken) / (self.last - self.first)) ** 3)
            for weight, mask in self.masks.items():
                sizes = (weight * mask).abs()
                mask.copy_(sizes > sizes.flatten().kthvalue(max(1, round(share * weight.numel()))).values)

    def finish(self):
        for weight, mask in self.masks.items():
            weight.data.mul_(mask)


class Clipped(Peer):
    """Adam, with negative weights set to zero after each step."""

    def __init__(self, model, lr, free_lr):
        self.weights = weights_of(model)
        super().__init__([{"params": self.weights}, {"params": rest_of(model), "lr": free_lr}], lr)

    def finish(self):
        for weight in self.weights:
            weight.data.clamp_min_(0)
