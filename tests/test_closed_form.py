"""The closed form and the moments, against dense solves and autograd."""

import pytest
import torch
import torch.nn.functional as F
from problems import flat
from torch import nn

import pontryagin as pt
from pontryagin.control.layers import find_affine_layers
from pontryagin.control.recorder import Recorder
from pontryagin.control.rows import choose_rows
from pontryagin.curvature.blocks import Blocks, input_scales
from pontryagin.curvature.layout import layout_of
from pontryagin.curvature.moments import Sides, measure
from pontryagin.maximisers.closed_form import maximise
from pontryagin.optim.closed_form_state import factors_in, new_closed_form_state

pytestmark = pytest.mark.usefixtures("float64")


def random_blocks(count, size):
    rows = torch.randn(count, 3 * size, size) * torch.logspace(-1, 1, size)
    return rows.mT @ rows / (3 * size)


def factors(g, a, epsilon):
    left, right = Blocks(g, torch.empty_like(g), 1, scaled=False), Blocks(a, torch.empty_like(a), 1, scaled=True)
    for factor in (left, right):
        assert not factor.invert(torch.full((len(factor.moment),), epsilon)).any()
    return left, right, torch.diag(input_scales(a, 1).flatten())


@pytest.mark.parametrize("epsilon", [1.0, 1e-3])
@pytest.mark.parametrize(
    ("outputs", "inputs"), [((1, 3), (1, 5)), ((2, 2), (3, 2)), ((4, 1), (1, 3)), ((1, 2), (5, 1))]
)
def test_direction_solves_the_penalised_problem(outputs, inputs, epsilon):
    g_blocks, a_blocks = random_blocks(*outputs), random_blocks(*inputs)
    g, a = torch.block_diag(*g_blocks), torch.block_diag(*a_blocks)
    left, right, s = factors(g_blocks, a_blocks, epsilon)
    slope = torch.randn(len(g), len(a))

    def penalties(d):
        d = d.view_as(slope)
        terms = (epsilon * d @ a @ d.T, epsilon * d.T @ g @ d @ s, d.T @ g @ d @ a, epsilon**2 * d @ s @ d.T)
        return sum(term.trace() for term in terms) / 2

    exact = torch.linalg.solve(
        torch.autograd.functional.hessian(penalties, torch.zeros(slope.numel())), slope.flatten()
    )
    direction, square = maximise(slope[None].clone(), left, right, None, torch.empty_like(slope[None]))
    torch.testing.assert_close(F.normalize(direction.flatten(), dim=0), F.normalize(exact, dim=0))
    torch.testing.assert_close(square.squeeze(), (direction[0] @ (a + epsilon * s) @ direction[0].T).trace())


@pytest.mark.parametrize("shape", [(3, 5), (5, 3)])
def test_the_spectral_direction_flattens_the_singular_values_in_whitened_coordinates(shape):
    g, a = random_blocks(1, shape[0]), random_blocks(1, shape[1])
    left, right, s = factors(g, a, 0.1)
    roots = [torch.linalg.cholesky(x) for x in (g[0] + 0.1 * torch.eye(shape[0]), a[0] + 0.1 * s)]
    u, _, vh = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    before = torch.tensor([1, 0.3, 0.1])
    slope = (roots[0] @ u @ before.diag() @ vh @ roots[1].T)[None]
    direction, square = maximise(slope, left, right, torch.ones(1, 1, 1), torch.empty_like(slope))
    core = u.T @ roots[0].T @ direction[0] @ roots[1] @ vh.T
    after = before * (1 - 0.85 * before**2 / before.square().norm())
    torch.testing.assert_close(core / core.norm(), after.diag() / after.norm())
    assert 0 < after.max() < 3 * after.min()
    torch.testing.assert_close(square.squeeze(), (direction[0] @ (a[0] + 0.1 * s) @ direction[0].T).trace())


LAYERS = [
    (lambda: nn.Linear(5, 3), (7, 5)),
    (lambda: nn.Linear(5, 3), (5,)),
    (lambda: nn.Linear(5, 3, bias=False), (2, 4, 3, 5)),
    (lambda: nn.Conv1d(4, 6, 3, stride=2, padding=2, dilation=2), (3, 4, 11)),
    (lambda: nn.Conv1d(4, 6, 4, padding="same", padding_mode="reflect"), (4, 11)),
    (lambda: nn.Conv2d(4, 6, (2, 3), stride=(2, 1), padding=(0, 1), groups=2), (2, 4, 7, 6)),
    (lambda: nn.Conv2d(4, 8, 3, groups=4, padding="valid"), (2, 4, 6, 6)),
    (lambda: nn.Conv2d(3, 2, (2, 3), padding="same", dilation=(1, 2)), (2, 3, 6, 7)),
    (
        lambda: nn.Conv2d(3, 2, 3, padding=1, padding_mode="circular").to(memory_format=torch.channels_last),
        (2, 3, 5, 5),
    ),
    (lambda: nn.Conv3d(2, 3, (2, 3, 1), stride=(1, 2, 1), padding=1, padding_mode="replicate"), (2, 2, 3, 5, 4)),
]
SPREADING = [
    (lambda: nn.ConvTranspose1d(4, 6, 3), (4, 7)),
    (lambda: nn.ConvTranspose2d(4, 6, (4, 3), 2, (1, 0), (0, 1), groups=2), (2, 4, 5, 3)),
    (lambda: nn.ConvTranspose3d(2, 3, 2, 2, dilation=(1, 2, 1)), (2, 2, 3, 2, 2)),
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("build", "shape"), LAYERS + SPREADING)
def test_patches_times_costates_equal_autograds_gradient(build, shape):
    module, x = build(), torch.randn(shape)
    (layer,) = find_affine_layers(module, every=True)
    recorder = Recorder(module, [layer])
    module(x).sin().sum().backward()
    rows = recorder.ledger.samples[layer].calls
    gradient = torch.einsum("rgo,rgi->goi", rows.costates, rows.inputs)
    torch.testing.assert_close(layer.as_weight(gradient), module.weight.grad)
    index = torch.tensor([rows.count - 1, 0][: rows.count])
    torch.testing.assert_close(layer.input_rows(module, x, index), rows.inputs[index])


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("build", "shape"), LAYERS)
def test_a_step_moves_the_output_by_at_most_its_radius(build, shape):
    module, x = build(), torch.randn(shape)
    optimizer, before = pt.FastEMSA(module, lr=0.1, norm="rms"), module(x).detach()
    radius = 0.1 * optimizer._control.trust * min(1, before.numel() / len(module.weight) / 64) ** 0.5
    (module(x) * (weights := torch.randn_like(before))).sum().backward()
    optimizer.step()
    change = module(x) - before
    assert 0.7 * radius < change.square().mean().sqrt() < 1.3 * radius
    assert (change * weights).sum() < 0


@pytest.mark.parametrize("convolution", [False, True])
def test_every_use_of_a_weight_in_a_derivative_loss_is_seen(convolution):
    kind = (lambda i, o: nn.Conv1d(i, o, 2)) if convolution else nn.Linear
    model = nn.Sequential(kind(2, 5), nn.Tanh(), kind(5, 4), nn.Tanh(), kind(4, 1))
    recorder = Recorder(model, layers := find_affine_layers(model))
    recorder.follows_derivatives = True
    recorder.begin_step(sampling=True, salt=0)
    x = torch.randn((6, 2, 5) if convolution else (6, 2), requires_grad=True)
    u = model(x)
    (first,) = torch.autograd.grad(u.sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(first[:, 0].sum(), x, create_graph=True)
    (second.square().mean() + (first * x).mean() + u.square().mean()).backward()
    for layer in layers:
        products = [rows.costates[:, 0].T @ rows.inputs[:, 0] for rows in recorder.ledger.samples[layer].uses]
        assert len(products) > 1
        torch.testing.assert_close(sum(products).view_as(layer.weight), layer.weight.grad)


@pytest.mark.parametrize("autocast", [False, True])
def test_attentions_rows_times_costates_equal_autograds_gradient(autocast):
    model, x = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True).float(), torch.randn(3, 5, 8).float()
    optimizer = pt.FastEMSA(model)
    with torch.autocast("cpu", enabled=autocast):
        model(x).sin().sum().backward()
    assert len(optimizer._recorder.ledger.samples) == 4
    for layer, sample in optimizer._recorder.ledger.samples.items():
        product = sample.calls.costates[:, 0].T @ sample.calls.inputs[:, 0]
        assert (product - layer.weight.grad).norm() < (0.02 if autocast else 1e-5) * product.norm()


@pytest.mark.parametrize("count", [5000, 2**20, 3 * 10**9])
def test_chosen_rows_are_distinct_and_spread_over_columns_and_images(count):
    _, chosen = choose_rows(0, count, 7, 1024)
    assert len(chosen.unique()) == 1024 and chosen.min() >= 0 and chosen.max() < count
    for bins in (chosen % 8, chosen * 8 // count):
        assert 90 < bins.bincount().min() <= bins.bincount().max() < 170


def test_moments_of_a_large_batch_are_estimated_from_a_bounded_sample():
    module, x = nn.Linear(3, 2), torch.randn(400, 50, 3) * torch.linspace(0.2, 2, 50)[:, None] + 1
    (layer,) = find_affine_layers(module)
    recorder = Recorder(module, [layer])
    module(x).square().mean().backward()
    assert len(recorder.ledger.samples[layer].calls.inputs) == 1024
    rows = F.pad(x.view(-1, 3), (0, 1), value=1)
    state = new_closed_form_state(layout_of(layer, biased=True), x.dtype, x.device)
    estimate = measure(recorder.ledger.samples[layer], Sides(*factors_in(state), biased=True), torch.ones(())).inputs[0]
    exact = rows.T @ rows / len(rows)
    assert (estimate - exact).norm() < 0.1 * exact.norm()


def test_moments_fed_by_gradients_find_the_two_sides_of_their_covariance():
    g, a = (random_blocks(1, size)[0].diag().sqrt().diag() + 0.3 for size in (4, 6))
    weight = nn.Parameter(torch.zeros(4, 6))
    optimizer, found = pt.FastEMSA([weight], lr=0), []
    for _ in range(900):
        weight.grad = torch.linalg.cholesky(g) @ torch.randn(4, 6) @ torch.linalg.cholesky(a).T
        optimizer.step()
        found.append([optimizer.state[weight][f"{side}_moment"][0].clone() for side in ("costate", "input")])
    for truth, samples in zip((g, a), zip(*found, strict=True), strict=True):
        wanted = truth / truth.diag().mean()
        assert (torch.stack(samples).mean(0) - wanted).norm() < 0.15 * wanted.norm()


def test_stacked_layers_move_as_they_would_alone():
    ends = []
    for separate in (False, True):
        torch.manual_seed(0)
        model, x = pt.resnet_mlp(3, 1, 8, 4), torch.randn(50, 3)
        optimizer = pt.FastEMSA(model, params=[{"params": stage.parameters()} for stage in model] if separate else None)
        for _ in range(20):
            optimizer.zero_grad()
            F.mse_loss(model(x), x[:, :1].sin()).backward()
            optimizer.step()
        assert len(optimizer._arrangement.rules) == (6 if separate else 1)
        ends.append(flat(model))
    torch.testing.assert_close(*ends)
