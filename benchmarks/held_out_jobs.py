"""Six jobs that `FastEMSA` is not tuned on, written as users write them.

Each builds its model from the current seed. Its data is the same for every seed.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn


@dataclass
class Job:
    model: nn.Module
    loss: Callable[[], Tensor]  # Draws its batch from the global generator
    error: Callable[[str], Tensor]  # On the "val" or the "test" data
    steps: int


def mlp(*sizes, activation=nn.Tanh):
    layers = [part for pair in itertools.pairwise(sizes) for part in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def fixed_generator():
    return torch.Generator().manual_seed(1)


def split(rows, held_out):
    """Row numbers for each use, with `held_out` each for validation and for the test."""
    parts = torch.randperm(rows, generator=fixed_generator()).split([rows - 2 * held_out, held_out, held_out])
    return dict(zip(("train", "val", "test"), parts, strict=True))


def relative_error(ours, truth):
    return (ours - truth).norm() / truth.norm()


def runge_kutta(field, state, dt, steps):
    """The path from `state`, as (rows, steps + 1, size)."""
    path = [state]
    for _ in range(steps):
        k1 = field(state)
        k2 = field(state + dt / 2 * k1)
        k3 = field(state + dt / 2 * k2)
        k4 = field(state + dt * k3)
        path.append(state := state + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4))
    return torch.stack(path, 1)


def neural_ode():
    """Learn Van der Pol's field through the solver, from short paths. Judged on paths five times as long."""

    def van_der_pol(state):
        x, v = state.unbind(1)
        return torch.stack([v, (1 - x**2) * v - x], 1)

    starts = 4 * torch.rand(400, 2, generator=fixed_generator()) - 2
    paths, rows, model = runge_kutta(van_der_pol, starts, 0.01, 200)[:, ::10], split(400, 100), mlp(2, 48, 48, 2)
    windows = paths[rows["train"]].unfold(1, 5, 1).flatten(0, 1).mT

    def loss():
        window = windows[torch.randint(len(windows), (64,))]
        return F.mse_loss(runge_kutta(model, window[:, 0], 0.1, 4), window)

    def error(use):
        return relative_error(runge_kutta(model, starts[rows[use]], 0.1, 20), paths[rows[use]])

    return Job(model, loss, error, 400)


class FourierLayer(nn.Module):
    def __init__(self, width, modes):
        super().__init__()
        self.spectral = nn.Parameter(torch.rand(width, width, modes, dtype=torch.cfloat) / width**2)
        self.local = nn.Conv1d(width, width, 1)

    def forward(self, x):
        low = torch.fft.rfft(x)[..., : self.spectral.shape[-1]]
        return F.gelu(torch.fft.irfft(torch.einsum("bim,iom->bom", low, self.spectral), x.shape[-1]) + self.local(x))


def fourier_operator():
    """Map the start of Burgers' equation on a circle to its state half a time unit later."""
    waves = torch.arange(17.0)

    def burgers(u):
        return torch.fft.irfft(-0.5j * waves * torch.fft.rfft(u**2) - 0.15 * waves**2 * torch.fft.rfft(u))

    spectra = torch.randn(700, 17, dtype=torch.cfloat, generator=fixed_generator()) * 20 / (1 + (waves / 2) ** 2) ** 1.5
    x, rows = torch.fft.irfft(spectra * (waves > 0))[:, None], split(700, 100)
    y = runge_kutta(burgers, x, 0.01, 50)[:, -1]
    layers = [FourierLayer(16, 8) for _ in range(3)]
    model = nn.Sequential(nn.Conv1d(1, 16, 1), *layers, nn.Conv1d(16, 32, 1), nn.GELU(), nn.Conv1d(32, 1, 1))

    def loss():
        batch = rows["train"][torch.randint(len(rows["train"]), (16,))]
        return F.mse_loss(model(x[batch]), y[batch])

    return Job(model, loss, lambda use: relative_error(model(x[rows[use]]), y[rows[use]]), 300)


def lorenz_field(state, coefficients):
    (x, y, z), (sigma, rho, beta) = state.unbind(1), coefficients
    return torch.stack([sigma * (y - x), x * (rho - z) - y, x * y - beta * z], 1)


class LorenzPath(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.coefficients = mlp(1, 40, 40, 40, 3), nn.Parameter(torch.ones(3))

    def forward(self, t):
        return 10 * self.net(4 * t - 2)


def lorenz_coefficients():
    """Find σ, ρ and β from 26 readings, with a network for the path.

    The test error is that of the coefficients. Validation cannot know them, so it asks how well they carry readings
    that training never saw on to the next.
    """
    truth, model = torch.tensor([10, 15, 8 / 3]), LorenzPath()
    path = runge_kutta(lambda state: lorenz_field(state, truth), torch.tensor([[-8.0, 7, 27]]), 0.002, 500)[0]
    times, readings, unseen = torch.linspace(0, 1, 26)[:, None], path[::20], path[10::20]

    def loss():
        t = torch.rand(96, 1, requires_grad=True)
        state = model(t)
        slope = torch.cat([torch.autograd.grad(part.sum(), t, create_graph=True)[0] for part in state.unbind(1)], 1)
        return F.mse_loss(model(times), readings) + 0.02 * F.mse_loss(slope, lorenz_field(state, model.coefficients))

    def error(use):
        if use == "test":
            return (model.coefficients / truth - 1).abs().mean()
        carried = runge_kutta(lambda state: lorenz_field(state, model.coefficients), unseen[:-1], 0.004, 10)
        return relative_error(carried[:, -1], unseen[1:])

    return Job(model, loss, error, 800)


class GraphNetwork(nn.Module):
    def __init__(self, features, width, rounds):
        super().__init__()
        self.embed, self.read = nn.Linear(features, width), nn.Linear(width, 1)
        self.messages = nn.ModuleList(mlp(2 * width, width, width, activation=nn.ReLU) for _ in range(rounds))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(rounds))

    def forward(self, nodes, senders, receivers):
        h = self.embed(nodes)
        for message, norm in zip(self.messages, self.norms, strict=True):
            h = norm(h.index_add(0, receivers, message(torch.cat([h[senders], h[receivers]], 1))))
        return self.read(h)[:, 0]


def graph_network():
    """Predict each node's heat after diffusion over a random graph of 12 nodes, by passing messages along edges."""
    generator, rows, model = fixed_generator(), split(1000, 150), GraphNetwork(1, 24, 3)
    upper = (torch.rand(1000, 12, 12, generator=generator) < 0.22).triu(1)
    links, heat = (upper | upper.mT).float(), torch.randn(1000, 12, 1, generator=generator)
    later = torch.matrix_exp(0.5 * (links - links.sum(2).diag_embed())) @ heat

    def predicted_and_true(graphs):
        graph, sender, receiver = links[graphs].nonzero().unbind(1)
        return model(heat[graphs].flatten(0, 1), 12 * graph + sender, 12 * graph + receiver), later[graphs].flatten()

    def loss():
        return F.mse_loss(*predicted_and_true(rows["train"][torch.randint(len(rows["train"]), (16,))]))

    return Job(model, loss, lambda use: relative_error(*predicted_and_true(rows[use])), 400)


def autoencoder():
    """Rebuild scikit-learn's digits from a code of six numbers."""
    x = torch.tensor(load_digits().data, dtype=torch.float32) / 16
    encoder, decoder = mlp(64, 64, 32, 6, activation=nn.ReLU), mlp(6, 32, 64, 64, activation=nn.ReLU)
    model, rows = nn.Sequential(encoder, decoder, nn.Sigmoid()), split(len(x), 250)

    def error_on(images):
        return F.mse_loss(model(images), images)

    def loss():
        return error_on(x[rows["train"][torch.randint(len(rows["train"]), (64,))]])

    return Job(model, loss, lambda use: error_on(x[rows[use]]), 800)


def policy_gradient():
    """REINFORCE: bring a puck to rest at the centre of a hill, with five thrusts to choose from at each of 20 moves."""
    thrusts, model = torch.tensor([[0.0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]]), mlp(4, 32, 32, 5)

    def starts(count, generator=None):
        return torch.rand(count, 4, generator=generator) - 0.5

    @torch.no_grad()
    def play(state, choose):
        moves = []
        for _ in range(20):
            action, (place, speed) = choose(model(state)), state.chunk(2, 1)
            speed = speed + 0.15 * (2 * thrusts[action] + 0.7 * place.sin())
            after = torch.cat([place + 0.15 * speed, speed], 1)
            moves.append((state, action, after[:, :2].norm(dim=1) + 0.1 * speed.norm(dim=1)))
            state = after
        return map(torch.stack, zip(*moves, strict=True))

    def loss():
        states, actions, costs = play(starts(48), lambda logits: logits.softmax(1).multinomial(1)[:, 0])
        to_go = (0.9 ** (torch.arange(20) - torch.arange(20)[:, None])).triu() @ costs
        regret = (to_go - to_go.mean(1, keepdim=True)) / (to_go.std(1, keepdim=True) + math.ulp(1))
        policy = torch.distributions.Categorical(logits=model(states))
        return (policy.log_prob(actions) * regret).mean() - 0.01 * policy.entropy().mean()

    held_out = dict(zip(("val", "test"), starts(1000, fixed_generator()).chunk(2), strict=True))

    def error(use):
        *_, costs = play(held_out[use], lambda logits: logits.argmax(1))
        return costs.mean()

    return Job(model, loss, error, 200)


JOBS = {
    job.__name__: job
    for job in (neural_ode, fourier_operator, lorenz_coefficients, graph_network, autoencoder, policy_gradient)
}
