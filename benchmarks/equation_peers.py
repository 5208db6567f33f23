"""The methods that `solve` is compared with. Each is a function from a task and its seconds to a curve of errors."""

import math
import time
from functools import partial

import torch
from torch import nn
from torch.func import functional_call, jacrev, vjp, vmap
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from pontryagin.training.methods import make_optimizer
from pontryagin.training.schedule import Rates

BATCH, ADAM_RATE, SOAP_RATE = 256, 0.03, 0.03
WARM_SHARE = 0.2


class Weighted(nn.Module):
    """From some points of each part of a task, by number, to one vector whose sum of squares is the peers' loss."""

    def __init__(self, task, count, weight):
        super().__init__()
        self.model, self.draw, self.count = task.model, task.draw, count
        self.functions = [task.interior, *(function for function, _ in task.conditions)]
        self.fixed = [points for _, points in task.conditions]
        self.scales = [count**-0.5, *(math.sqrt(weight / len(points)) for points in self.fixed)]

    def points(self):
        x = self.draw(self.count)
        return dict(enumerate([x.requires_grad_(x.is_floating_point()), *self.fixed]))

    def part(self, number, points):
        """Point by point, which is the order of a Jacobian that is mapped over the points."""
        terms = [term.reshape(len(points), -1) for term in self.functions[number](points).values()]
        return self.scales[number] * torch.cat(terms, 1).flatten()

    @torch.enable_grad()
    def forward(self, points):
        return torch.cat([self.part(number, own) for number, own in points.items()])

    def closure(self, points):
        self.zero_grad()
        (loss := self(points).square().sum()).backward(inputs=list(self.parameters()))
        return loss


class Transformable(Weighted):
    """For `torch.func`, which takes a point's gradient row by row far faster than batched autograd does."""

    def part(self, number, points):
        if points.requires_grad or (number and not self.fixed[number - 1].requires_grad):
            return super().part(number, points)
        # Inside a transform, this is how points come to require a gradient.
        return vjp(partial(super().part, number), points)[0]


def timed(task, step, seconds, spent=0.0):
    """Calls step(share of the time spent), and scores about a hundred times, off the clock."""
    curve, began, scored = [], spent, -math.inf
    while spent < seconds:
        start = time.perf_counter()
        step((spent - began) / (seconds - began))
        spent += time.perf_counter() - start
        if spent - scored > seconds / 100 or spent >= seconds:
            curve.append((scored := spent, task.error()))
    return curve


def first_order(name, rate, task, seconds, weight=100):
    """On fresh points at each step, with the schedule that `fit` uses."""
    optimizer, loss = make_optimizer(name, task.model, rate), Weighted(task, BATCH, weight)
    rates = Rates(optimizer, "warmup-decay")

    def step(share):
        rates.before_step(share)
        loss.closure(loss.points())
        optimizer.step()

    return timed(task, step, seconds)


def after(warm_start, stepper, task, seconds, points=512, weight=100, **settings):
    curve = warm_start(task, WARM_SHARE * seconds)
    step = stepper(Transformable(task, points, weight), **settings)
    return curve + timed(task, step, seconds, WARM_SHARE * seconds)


def lbfgs(loss):
    optimizer, closure = make_optimizer("lbfgs", loss.model), partial(loss.closure, loss.points())
    return lambda _: optimizer.step(closure)


def broyden(loss, method="ssbroyden"):
    from scimba_torch.optimizers.ssbroyden import SSBroyden

    torch.set_default_device(None)  # The import sets one, which slows every later call of PyTorch.
    optimizer = SSBroyden(loss.parameters(), tolerance_grad=1e-30, method=method)
    closure = partial(loss.closure, loss.points())
    return lambda _: optimizer.step(closure)


def torchzero_lm(loss):
    import torchzero as tz

    optimizer = tz.Optimizer(loss.parameters(), tz.m.LevenbergMarquardt(tz.m.GaussNewton(batched=False)))
    points = loss.points()
    return lambda _: optimizer.step(lambda backward=True: loss(points))


def torch_lm(loss, fresh=False, fall=1 / 3, rise=2.0):
    import torch_levenberg_marquardt as tlm

    class ToZero(tlm.loss.MSELoss):
        def forward(self, residuals, _):
            return residuals.square().sum()

        def residuals(self, residuals, _):
            return residuals

    class ByParts(tlm.training.LevenbergMarquardtModule):
        """The package maps one function over all points, and an equation has one for each part."""

        def forward(self, inputs):
            return loss(inputs).detach()

        def _compute_jacobian(self, inputs, _, indices):
            own = super()._compute_jacobian
            parts = [own({number: x.detach()}, x.detach(), indices) for number, x in inputs.items()]
            return tuple(map(torch.cat, zip(*parts, strict=True)))

    damping = tlm.damping.StandardDampingStrategy(1e-3, fall, rise, min_value=1e-20, auto_reset=True)
    module, fixed = ByParts(loss, ToZero(), damping, attempts_per_step=20, solve_method="solve"), loss.points()
    return lambda _: module.training_step(loss.points() if fresh else fixed, None)


def natural_gradient(loss, fresh=True, damping=1e-6, fall=0.5, rise=2.0):
    """Energy natural gradients (Müller and Zeinhofer 2023), with scimba's line search and a damping that adapts.

    scimba's own takes only its classes of equations, and solves in the weights. This is the same direction, found in
    the rows when they are fewer, which is several times faster.
    """
    from scimba_torch.optimizers import line_search

    torch.set_default_device(None)
    search, fixed = line_search.backtracking_armijo_line_search_with_loss_theta_grad_loss_theta, loss.points()

    def rows(number, points):
        weights = {name: weight.detach() for name, weight in loss.named_parameters()}
        row = jacrev(lambda weights, point: functional_call(loss, weights, {number: point[None]}))
        parts = vmap(row, (None, 0))(weights, points.detach()).values()
        return torch.cat([part.reshape(part.shape[:2].numel(), -1) for part in parts], 1)

    def step(_):
        nonlocal damping
        points, start = loss.points() if fresh else fixed, parameters_to_vector(loss.parameters()).detach()

        def loss_at(weights):
            vector_to_parameters(weights, loss.parameters())
            return loss(points).detach().square().sum().nan_to_num(math.inf)

        jacobian = torch.cat([rows(number, own) for number, own in points.items()])
        residual, wide = loss(points).detach(), len(jacobian) < len(start)
        gradient, gram = residual @ jacobian, jacobian @ jacobian.T if wide else jacobian.T @ jacobian
        gram.diagonal().add_(damping)
        move = torch.linalg.solve_ex(gram, residual if wide else gradient).result.nan_to_num()
        move = move @ jacobian if wide else move
        length, halvings = search(loss_at, start, residual @ residual, 2 * gradient, move)
        vector_to_parameters(start - length * move if halvings < 10 else start, loss.parameters())
        damping *= fall if halvings == 0 else rise if halvings > 2 else 1

    return step


ADAM, SOAP = partial(first_order, "adam", ADAM_RATE), partial(first_order, "soap", SOAP_RATE)
PEERS = {
    "adam-lbfgs": partial(after, ADAM, lbfgs),
    "soap": SOAP,
    "broyden": partial(after, SOAP, broyden),
    "torchzero-lm": partial(after, SOAP, torchzero_lm),
    "torch-lm": partial(after, SOAP, torch_lm),
    "natural-gradient": partial(after, SOAP, natural_gradient),
}
