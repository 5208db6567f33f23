"""Models that were trained before, and heads that are hard to find."""

import copy

import pytest
import torch
import torch.nn.functional as F
from problems import Wired, assert_same, flat, mlp, regression, train
from torch import nn

import pontryagin as pt
from pontryagin.curvature.layout import Layout, Side
from pontryagin.optim.pretrained import trained_among

STARTS = [
    nn.init.kaiming_uniform_,
    nn.init.normal_,
    nn.init.uniform_,
    nn.init.orthogonal_,
    nn.init.zeros_,
    nn.init.ones_,
    nn.init.dirac_,
]


@pytest.mark.parametrize("shape", [(128, 32, 3, 3), (10, 300, 1, 1), (3000, 16, 1, 1)])
def test_no_usual_start_passes_for_trained(shape):
    weights = [start(torch.empty(shape)) for start in STARTS]
    assert list(trained_among(weights).values()) == [False] * len(STARTS)


def test_a_model_that_adam_has_trained_takes_shorter_steps_and_its_new_head_does_not():
    model, (x, y) = mlp(width=128), regression(256)
    train(model, fresh := pt.FastEMSA(model, lr=0), x, y, 1)
    assert "fine-tuned" not in str(fresh.plan())
    train(model, torch.optim.Adam(model.parameters(), 0.02), x, y, 100)
    model[-1] = nn.Linear(128, 1)
    losses = train(model, optimizer := pt.FastEMSA(model), x, -y, 100)
    reasons = {entry.name: entry.reason for entry in optimizer.plan()}
    assert reasons["2.weight"].endswith("fine-tuned") and not reasons["6.weight"].endswith("fine-tuned")
    assert min(losses) < losses[0] / 100
    model[:-1].requires_grad_(False)
    train(model, adapter := pt.FastEMSA(model), x, y, 1)
    assert adapter.state[model[-1].weight]["pace"] == 1


def like_trained(layer):
    """Its rows share a direction."""
    with torch.no_grad():
        layer.weight += layer.weight.std() * torch.randn_like(layer.weight[0])
    return layer


def first_move(build, trained, make=pt.FastEMSA):
    """How far the first step moves the output of the model's layer "watched", on the inputs that it had."""
    torch.manual_seed(0)
    model, (x, y) = build(like_trained if trained else lambda layer: layer).double(), regression(256, 128)
    before, seen = copy.deepcopy(model.watched), []
    model.watched.register_forward_hook(lambda _, arguments, __: seen.append(arguments[0].detach()))
    train(model, make(model), x.double(), y.double().expand(-1, 128), 1)
    return (model.watched(seen[0]) - before(seen[0])).norm().item()


@pytest.mark.parametrize(
    ("norm", "is_head", "share"),
    [
        (nn.LayerNorm(128), False, 0.1),
        (nn.BatchNorm1d(128), False, 0.25),
        (nn.BatchNorm1d(128).eval(), False, 0.1),
        (nn.BatchNorm1d(128), True, 0.1),
    ],
)
def test_batch_norm_lets_trained_hidden_layers_take_longer_steps(norm, is_head, share, monkeypatch):
    monkeypatch.setattr("pontryagin.optim.restraint._LEAST_SHARE", 1)  # It would shorten the untrained step.

    def build(prepare):
        parts = {"norm": copy.deepcopy(norm), "watched": prepare(nn.Linear(128, 128))}
        head = nn.Identity() if is_head else nn.Sequential(nn.Linear(128, 4), nn.ZeroPad1d((0, 124)))
        return Wired(lambda self, x: self.head(self.watched(self.norm(x))), **parts, head=head)

    assert first_move(build, True) / first_move(build, False) == pytest.approx(share, rel=0.05)


@pytest.mark.parametrize(("start", "share"), [(nn.init.zeros_, 0.5), (nn.init.orthogonal_, 1)])
@pytest.mark.parametrize("listed", [lambda _: True, lambda parameter: parameter.requires_grad])
def test_beside_frozen_trained_weights_an_adapter_takes_half_steps_and_a_new_layer_whole_ones(start, share, listed):
    def make(model):
        return pt.FastEMSA(model, params=filter(listed, model.parameters()))

    def build(prepare):
        parts = {"down": nn.Linear(128, 4, False), "watched": nn.Linear(4, 128, False)}
        start(parts["watched"].weight)
        base = prepare(nn.Linear(128, 128)).requires_grad_(False)
        return Wired(lambda self, x: self.base(x) + self.watched(self.down(x)), base=base, **parts)

    assert first_move(build, True, make) / first_move(build, False, make) == pytest.approx(share, rel=0.05)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("form", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr, lambda x: x.to(torch.int8)])
def test_a_frozen_matrix_in_another_form_changes_nothing(form):
    model, twin, (x, y) = mlp(), mlp(), regression()
    model.adjacency = nn.Parameter(form(torch.eye(128)), requires_grad=False)
    assert train(model, pt.FastEMSA(model), x, y, 5) == train(twin, pt.FastEMSA(twin), x, y, 5)


def test_many_layers_together_move_the_prediction_no_further_than_a_few():
    moves, (x, y) = [], regression(256)
    for depth in (8, 64):
        torch.manual_seed(0)
        model = pt.resnet_mlp(4, 1, 8, depth, step=1.0, activation="tanh")
        for stage in model[1:-1]:
            pt.initialise(stage, "zeros")
        before = model(x).detach()
        train(model, pt.FastEMSA(model), x, y, 1)
        moves.append((model(x) - before).norm())
    assert moves[1] < 4 * moves[0]  # Eight times, if each took its whole reach


def test_a_table_alone_learns_at_a_tables_pace():
    tokens, table = torch.arange(50).repeat(3), nn.Embedding(50, 50)
    assert train(table, pt.FastEMSA(table), tokens, (tokens + 1) % 50, 60, F.cross_entropy)[-1] < 1


def test_a_transposed_convolution_before_a_final_batch_norm():
    model, x = nn.Sequential(nn.ConvTranspose1d(4, 4, 4, 2, 1), nn.BatchNorm1d(4)), torch.randn(16, 4, 8)
    losses = train(model, pt.FastEMSA(model), x, x.repeat_interleave(2, 2), 60)
    assert losses[-1] < losses[0] / 5


def test_a_norm_that_is_declared_last_but_runs_first_changes_nothing():
    ends, (x, y) = [], regression()
    for order in (1, -1):
        parts = dict([("norm", nn.LayerNorm(4)), ("net", mlp())][::order])
        model = Wired(lambda self, x: self.net(self.norm(x + self.norm.bias)), **parts)
        train(model, pt.FastEMSA(model), x, y, 20)
        ends.append(model.net)
    assert_same(*ends, 0)


def test_a_layer_may_be_frozen_between_the_passes():
    optimizer, (x, y) = pt.FastEMSA(model := mlp()), regression()
    loss, before = F.mse_loss(model(x), y), flat(model[-1])
    model[0].requires_grad_(False)
    loss.backward()
    optimizer.step()
    assert not torch.equal(flat(model[-1]), before)


def test_a_state_in_blocks_as_version_1_made_them_carries_on(monkeypatch):
    (x, y), model = regression(inputs=300), nn.Linear(300, 131)
    with monkeypatch.context() as patch:
        blocked = Layout(1, Side(131, 2, 66), Side(301, 3, 101), biased=True)
        patch.setattr("pontryagin.optim.arrangement.layout_of", lambda *_: blocked)
        before = train(model, optimizer := pt.FastEMSA(model), x, y.expand(-1, 131), 15)
    resumed = pt.FastEMSA(twin := copy.deepcopy(model))
    resumed.load_state_dict(optimizer.state_dict())
    assert train(twin, resumed, x, y.expand(-1, 131), 40)[-1] < before[-1] / 5
    assert "301 in 3 blocks" in resumed.plan()[0].reason


def test_a_compiled_model_keeps_no_more_activations_than_with_adam():
    sizes, x = [], torch.randn(512, 4)
    for make in (pt.FastEMSA, lambda model: torch.optim.Adam(model.parameters())):
        torch.compiler.reset()
        optimizer, kept = make(model := mlp(width=64)), {}

        def note(saved, kept=kept):
            kept[saved.untyped_storage().data_ptr()] = saved.untyped_storage().nbytes()
            return saved

        compiled = torch.compile(model, backend="aot_eager")
        train(compiled, optimizer, x, x[:, :1], 1)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda saved: saved):
            compiled(x)
        sizes.append(sum(kept.values()))
    assert x.nbytes < sizes[0] < 1.01 * sizes[1]
