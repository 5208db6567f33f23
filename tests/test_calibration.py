"""`constrain` with data: the solve against independent truth, and the models and batches that users bring."""

import copy
import math
import threading

import pytest
import scipy.optimize
import torch
import torch.nn.functional as F
from problems import FourBit, Wired, assert_same, mlp, regression
from test_constrain import assert_in
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pontryagin as pt
from pontryagin.compression import calibration, state_error

SETS = [pt.Integer(3), pt.Binary(), pt.Ternary(0.6), pt.Sparse(0.6), pt.Box(-0.1, 0.1), FourBit()]
EVERY = {"*": pt.Integer(3)}


def correlated(*shape):
    return torch.randn(*shape[:-1], 3) @ torch.randn(3, shape[-1]) + 0.2 * torch.randn(shape) + 0.5


def gain(model, sets, data, run):
    """How many times smaller the squared error of `run(model)` is with the data than without."""
    models = [pt.constrain(copy.deepcopy(model), sets, data=given).eval() for given in (None, data)]
    with torch.no_grad():
        rounded, solved = (F.mse_loss(run(each), run(model.eval())) for each in models)
    return rounded / solved


@pytest.mark.parametrize("weight_set", SETS, ids=repr)
def test_each_set_keeps_unseen_outputs_and_packs(weight_set, tmp_path):
    model, x, sets = mlp(width=32), regression(1024)[0], {"[24]": weight_set}
    assert gain(model, sets, x[:512], lambda model: model(x[512:])) > 5
    pt.constrain(model, sets, data=x)
    assert_in(weight_set, model[4].weight)
    pt.save_packed(model, tmp_path / "file")
    assert_same(pt.load_packed(mlp(width=32, seed=1), tmp_path / "file"), model, 0)


@pytest.mark.usefixtures("float64")
def test_bounded_weights_and_the_bias_are_those_of_least_squares():
    layer, x = nn.Linear(6, 1), torch.randn(4000, 6) + torch.randn(4000, 1) + 1e4
    layer.weight.data[0, 2] = -0.5
    y = layer(x).detach()[:, 0]
    best = torch.tensor(scipy.optimize.nnls(x - x.mean(0), y - y.mean())[0])
    assert (layer.weight.clamp_min(0) - best).abs().max() > 0.05
    pt.constrain(layer, {"*": pt.Box(0, math.inf)}, data=x.split(1000))
    torch.testing.assert_close(layer.weight[0], best, rtol=0, atol=0.01)
    torch.testing.assert_close(layer(x).mean(), y.mean())


def test_a_later_layer_makes_up_for_an_earlier_one():
    model, x = nn.Sequential(nn.Linear(4, 32), nn.Linear(32, 4)), torch.randn(2000, 4)
    alone = gain(model, {"0": pt.Binary()}, x, lambda model: model(x))
    assert gain(model, {"0": pt.Binary(), "1": pt.Box(-9, 9)}, x, lambda model: model(x)) > 100 * alone


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv1d(4, 6, 5, groups=2, padding=2, padding_mode="circular"), (40, 4, 30)),
        (lambda: nn.Conv2d(2, 6, (2, 3), stride=2, bias=False).to(memory_format=torch.channels_last), (40, 2, 9, 9)),
        (lambda: nn.Conv3d(2, 3, 2, dilation=2), (2, 9, 9, 9)),
        (lambda: nn.Linear(23, 5), (8, 40, 23)),
    ],
)
@pytest.mark.parametrize("largest_block", [4096, 8])
def test_convolutions_and_layers_cut_into_blocks(layer, shape, largest_block, monkeypatch):
    monkeypatch.setattr(state_error, "_LARGEST_BLOCK", largest_block)
    x = torch.randn(shape).cumsum(-1)
    assert gain(layer(), {"*": pt.Ternary(0.5)}, x, lambda model: model(x)) > 1.4


@pytest.mark.usefixtures("float64")
def test_a_convolution_is_a_dense_layer_on_its_patches():
    conv, dense, x = nn.Conv2d(2, 5, 3, stride=2, padding=1), nn.Linear(18, 5), torch.randn(20, 2, 8, 8).cumsum(-1)
    dense.load_state_dict({"weight": conv.weight.flatten(1), "bias": conv.bias})
    pt.constrain(dense, EVERY, data=F.unfold(x, 3, stride=2, padding=1).mT)
    assert_same(pt.constrain(conv, EVERY, data=x), dense)


def test_a_language_model_whose_padding_does_not_count():
    transformers = pytest.importorskip("transformers")

    sizes = {"vocab_size": 20, "n_embd": 16, "n_layer": 2, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    model, tokens = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)), torch.randint(20, (32, 8))
    assert gain(model, EVERY, [{"input_ids": tokens, "labels": tokens}], lambda model: model(tokens).logits) > 1.5
    mask = (torch.arange(8) < 5).expand(32, 8).long()
    padded = [transformers.BatchEncoding({"input_ids": ids, "attention_mask": mask}) for ids in (tokens, tokens * mask)]
    assert_same(*(pt.constrain(copy.deepcopy(model), EVERY, data=batch) for batch in padded), 0)


def test_pytorchs_transformer_with_its_hidden_projection():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2)
    batch = {"src": correlated(64, 6, 16), "src_key_padding_mask": (torch.arange(6) > 4).expand(64, 6)}
    for sets in ({"*.out_proj": pt.Binary()}, EVERY):
        assert gain(encoder, sets, batch, lambda model: model(batch["src"])) > 3
    assert torch.backends.mha.get_fastpath_enabled()


def refilling(batches):
    buffer = torch.empty_like(batches[0])
    return (buffer.copy_(batch) for batch in batches)


def test_every_form_of_data_gives_the_same_weights():
    x, y = regression(96)
    parts = x.split(32)
    in_parts = [
        parts,
        iter(parts),
        refilling(parts),
        [x[:0], *(part.double().numpy() for part in parts)],
        DataLoader(x, 32),
        DataLoader(TensorDataset(x), 32),
        DataLoader(TensorDataset(x, y), 32),
        zip(parts, y.split(32), strict=True),
    ]
    for first, *others in (in_parts, [x, (x, y), x.numpy(), [x], TensorDataset(x, y)]):
        expected = pt.constrain(mlp(), {"2": pt.Sparse(0.5)}, data=first)
        for data in others:
            assert_same(pt.constrain(mlp(), {"2": pt.Sparse(0.5)}, data=data), expected, 1e-4)


class Pair(nn.Module):
    def forward(self, a, b):
        return self.inner(a * b)


def test_a_model_of_two_inputs():
    a, b, y, model = correlated(50, 8), torch.rand(50, 8), torch.zeros(50), Pair()
    model.inner = nn.Linear(8, 3)
    expected = pt.constrain(copy.deepcopy(model.inner), EVERY, data=a * b)
    for data in ((a, b), [(a, b, y)], [((a, b), y)], {"b": b, "a": a}, [({"a": a, "b": b}, y)]):
        assert_same(pt.constrain(copy.deepcopy(model), EVERY, data=data).inner, expected, 0)


@pytest.mark.parametrize("depth", [3, 12])
def test_no_layer_runs_more_often_in_a_deeper_model(depth):
    model, calls = pt.resnet_mlp(4, 1, 4, depth), []
    model[0].register_forward_hook(lambda *_: calls.append(None))
    pt.constrain(model, EVERY, data=regression(30)[0].split(10))
    assert len(calls) == 1 + 2 * 3


@pytest.mark.parametrize(("most_bytes", "read"), [(2**31, 128), (1000, 3)])
def test_endless_data_is_read_up_to_a_limit(most_bytes, read, monkeypatch):
    monkeypatch.setattr(calibration, "MOST_BYTES", most_bytes)
    numbers = iter(range(10**9))
    pt.constrain(nn.Linear(4, 2), EVERY, data=(torch.randn(10, 4) for _ in numbers))
    assert next(numbers) == read


def test_a_layer_that_runs_again_and_again():
    def forward(self, x):
        state = torch.zeros(len(x), 16)
        for _ in range(4):
            state = (self.cell(state) + x).tanh()
        return self.head(state)

    model, x = Wired(forward, cell=nn.Linear(16, 16), head=nn.Linear(16, 4)), correlated(300, 16) / 8
    assert gain(model, {"cell": pt.Binary()}, x, lambda model: model(x)) > 5
    assert gain(model, {"*": pt.Binary()}, x, lambda model: model(x)) > 5


def test_rows_that_choose_their_route_and_a_layer_that_none_reach():
    def forward(self, x):
        x, output = self.lift(x), torch.zeros(len(x), 16)
        for expert, chosen in ((self.left, x[:, 0] > x[:, 1]), (self.right, x[:, 0] <= x[:, 1])):
            if chosen.any():
                output[chosen] = expert(x[chosen])
        return output

    model = Wired(forward, **{name: nn.Linear(16, 16) for name in ("unused", "right", "left", "lift")})
    x = correlated(400, 16)
    with pytest.warns(UserWarning, match="did not reach unused, so"):
        assert gain(model, EVERY, [x[:1], *x[1:].split(100)], lambda model: model(x)) > 1.4


def test_a_forward_that_keeps_values_on_itself_or_changes_its_input():
    def plain(self, x):
        return self.second(self.first(2 * x) + 2 * x)

    def untidy(self, x):
        self.kept = x.mul_(2)
        return self.second(self.first(x) + self.kept)

    x, parts = correlated(90, 8), {"first": nn.Linear(8, 8), "second": nn.Linear(8, 8)}
    given, models = x.clone(), [Wired(forward, **copy.deepcopy(parts)) for forward in (plain, untidy)]
    assert_same(*(pt.constrain(model, EVERY, data=x.split(30)) for model in models), 0)
    assert torch.equal(x, given)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_all_else_is_left_alone(dtype, tmp_path):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2)).to(dtype)
    x, parameters, random = regression()[0], list(model.parameters()), torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        pt.constrain(torch.compile(model, backend="eager"), {"*": pt.Integer(8)}, data=x)
    assert model.training and model[1].num_batches_tracked == 0 and torch.equal(torch.get_rng_state(), random)
    assert all(now is then and now.dtype == dtype for now, then in zip(model.parameters(), parameters, strict=True))
    assert not any(module._forward_pre_hooks for module in model.modules())
    pt.fit(model, (x, x[:, :2]), steps=5, progress=False)
    pt.save_packed(model, tmp_path / "file")


@pytest.mark.parametrize("x", [torch.zeros(9, 4), torch.ones(1, 4), torch.ones(4), 1e-20 * torch.randn(9, 4)])
def test_data_that_shows_nothing_does_no_harm(x):
    model, unseen = mlp(), regression()[0]
    assert gain(model, {"*": pt.Integer(6)}, x, lambda model: model(unseen)) > 0.3


def interrupt(module, arguments):
    if len(arguments[0]) == 7:
        raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        ([], ValueError, "no batches"),
        (["some text"], TypeError, "tokenizer"),
        ("file.txt", TypeError, "batches"),
        ([torch.ones(3, 4), torch.full((3, 4), math.nan)], ValueError, "NaN"),
        ([torch.ones(3, 4), torch.ones(3, 5)], ValueError, "does not fit"),
        ([torch.ones(3, 4), torch.ones(7, 4)], KeyboardInterrupt, None),
    ],
)
def test_after_an_error_the_model_is_as_it_was(data, error, message):
    model, threads = mlp(), threading.active_count()
    model[5].register_forward_pre_hook(interrupt)
    with pytest.raises(error, match=message):
        pt.constrain(model, EVERY, data=data)
    torch.testing.assert_close(model.state_dict(), mlp().state_dict(), rtol=0, atol=0)
    assert threading.active_count() == threads
