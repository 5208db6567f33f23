"""`nn.MultiheadAttention` within sets, held to the same attention written with plain dense layers."""

import copy
import json
import pickle

import pytest
import safetensors
import torch
import torch.nn.functional as F
from problems import assert_same, rules, train
from test_constrain import assert_in
from torch import nn

import pontryagin as pt

WIDTH = 8
FORMS = {"self": (8, 8), "cross": (8, 8), "separate": (5, 6)}


class Attending(nn.Module):
    def __init__(self, form, bias=True):
        super().__init__()
        self.form, (keys, values) = form, FORMS[form]
        self.lift = nn.Linear(WIDTH, WIDTH)
        self.attention = nn.MultiheadAttention(WIDTH, 2, kdim=keys, vdim=values, bias=bias, batch_first=True)
        self.head = nn.Linear(WIDTH, 3)

    def inputs(self, x):
        x, (keys, values) = self.lift(x), FORMS[self.form]
        return (x, x, x) if self.form == "self" else (x, 3 * x[:, :3, :keys].tanh(), x[:, 2:, :values].square())

    def attend(self, query, key, value):
        return self.attention(query, key, value=value)[0]

    def forward(self, x):
        return self.head(self.attend(*self.inputs(x)))


def projections(attention):
    """Of the queries, the keys and the values."""
    packed = attention.in_proj_weight
    return [getattr(attention, f"{name}_proj_weight") for name in "qkv"] if packed is None else packed.chunk(3)


class Plain(Attending):
    def __init__(self, model):
        super().__init__(model.form)
        self.lift, self.head, attention = copy.deepcopy((model.lift, model.head, model.attention))
        biases = [None] * 3 if attention.in_proj_bias is None else attention.in_proj_bias.chunk(3)
        self.attention = nn.ModuleList([*(nn.Linear(1, 1) for _ in range(3)), attention.out_proj])
        for layer, weight, bias in zip(self.attention, projections(attention), biases, strict=False):
            layer.weight, layer.bias = (x if x is None else nn.Parameter(x.detach().clone()) for x in (weight, bias))

    def attend(self, *inputs):
        heads = [f(x).unflatten(2, (2, -1)).transpose(1, 2) for f, x in zip(self.attention, inputs, strict=False)]
        return self.attention[3](F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


def tokens():
    return torch.randn(64, 5, 3) @ torch.randn(3, WIDTH) + 0.3 * torch.randn(64, 5, WIDTH) + 0.5


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_it_is_constrained_as_plain_layers_are(form, calibrated):
    model, x = Attending(form, bias=form != "separate"), tokens()
    plain, before = Plain(model), model(x)
    for each in (model, plain):
        pt.constrain(each, {"*": pt.Integer(3)}, data=x.split(32) if calibrated else None)
    assert_same(Plain(model), plain, 1e-9)
    torch.testing.assert_close(model(x), plain(x))
    assert not torch.allclose(model(x), before)


def test_the_packed_projection_has_one_quota_and_spends_it_on_the_larger_inputs():
    attention, x = nn.MultiheadAttention(WIDTH, 2), tokens()
    pt.constrain(attention, {"in_proj_weight": pt.Sparse(0.75)}, data=(x, x, 30 * x))
    kept = [int(weight.count_nonzero()) for weight in projections(attention)]
    assert sum(kept) == 48 and kept[2] > 32


@pytest.mark.parametrize(
    ("form", "weight_set", "given"),
    [
        ("self", pt.Binary(), lambda model: model),
        ("cross", pt.Sparse(0.5), lambda model: model),
        ("separate", pt.Integer(4), lambda model: model.parameters()),
    ],
)
def test_the_projections_alone_learn_within_their_set(form, weight_set, given):
    teacher, x = Attending(form), tokens()
    model, sets = copy.deepcopy(teacher), {"*_proj_weight": weight_set}
    model.attention._reset_parameters()
    y = pt.constrain(teacher, sets)(x).detach()
    model = copy.deepcopy(pt.constrain(model, sets))
    weights = {name: p for name, p in model.requires_grad_(False).named_parameters() if name.endswith("_proj_weight")}
    signs = [weight.requires_grad_().sign() for weight in weights.values()]
    optimizer = pt.FastEMSA(given(model))
    losses = pt.fit(model, (x, y), optimizer=optimizer, steps=120, progress=False).history["loss"]
    assert losses[-1] < losses[0] / 2 and list(rules(optimizer).values()).count("within a set") == len(weights)
    for weight, before in zip(weights.values(), signs, strict=True):
        assert_in(weight_set, weight)
        assert not torch.equal(weight.sign(), before)


@pytest.mark.usefixtures("float64")
def test_separate_projections_train_as_plain_layers_do():
    model, x = Attending("separate", bias=False), tokens()
    plain = Plain(model)
    start = pt.constrain(model, {"*_proj_weight": pt.Ternary(0.3)}).attention.v_proj_weight.sign()
    for each in (model, pt.constrain(plain, {"attention.[012]": pt.Ternary(0.3)})):
        for name, parameter in each.named_parameters():
            parameter.requires_grad_(name.endswith(("_proj_weight", "0.weight", "1.weight", "2.weight", "head.weight")))
        train(each, pt.FastEMSA(each), x, x[..., :3], 40)
    assert_same(Plain(model), plain, 1e-6)
    assert not torch.equal(model.attention.v_proj_weight.sign(), start)


def test_training_measures_the_inputs_of_self_attention():
    model, x = pt.constrain(Attending("self"), {"attention": pt.Binary()}), tokens()
    train(model, optimizer := pt.FastEMSA(model, lr=0), x, x[..., :3], 1)
    rows = model.lift(x).detach().flatten(0, 1)
    moment = optimizer.state[model.attention.in_proj_weight]["input_moment"][0]
    torch.testing.assert_close(moment, rows.T @ rows / len(rows))


@pytest.mark.parametrize("one_memory", [False, True])
def test_training_pools_the_inputs_of_cross_attention(one_memory):
    model, x = pt.constrain(Attending("cross"), {"attention": pt.Binary()}), tokens()
    if one_memory:  # Keys and values are then projected by one product.
        model.attend = lambda query, key, _: model.attention(query, key, key)[0]
    train(model, optimizer := pt.FastEMSA(model, lr=0), x, x[..., :3], 1)
    rows = torch.cat(model.inputs(x)[: 2 if one_memory else 3], 1).detach().flatten(0, 1)
    moment = optimizer.state[model.attention.in_proj_weight]["input_moment"][0]
    torch.testing.assert_close(moment, rows.T @ rows / len(rows))


@pytest.mark.parametrize("form", ["self", "separate"])
def test_files_checkpoints_and_setting_free(form, tmp_path):
    model, x, path = Attending(form), tokens(), tmp_path / "file"
    checkpoint, sets = copy.deepcopy(model.state_dict()), {"attention": pt.Ternary(0.5)}
    pt.save_packed(pt.constrain(model, sets), path)
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["pontryagin-packed"])
    assert header["version"] == 3 and len(header["packed"]) == (2 if form == "self" else 4)
    loaded, reloaded = pt.load_packed(Attending(form), path), pt.constrain(Attending(form), sets)
    reloaded.load_state_dict(checkpoint)
    for twin in (loaded, reloaded):
        torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)
    with pytest.raises(ValueError, match="out of their sets"):
        pt.fit(pt.constrain(model, {"*.out_proj": None, "*.[iq]*": pt.Box(0, 1)}), (x, x[..., :3]), optimizer="adamw")
    assert pt.constrain(model, {"*": None}).state_dict().keys() == checkpoint.keys()
    assert b"pontryagin" not in pickle.dumps(model)


def test_a_projection_that_two_modules_share_stays_free():
    model = nn.ModuleList(nn.MultiheadAttention(WIDTH, 2) for _ in range(2))
    model[1].in_proj_weight = model[0].in_proj_weight
    with pytest.raises(ValueError, match="a weight of its own"):
        pt.constrain(model, {"*.in_proj_weight": pt.Binary()})
