"""Inputs in several parts, models that differentiate, and weights outside the model."""

from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from problems import Wired, assert_same, mlp, regression
from test_fit import interrupt_at
from torch import nn
from torch.utils.data import DataLoader, StackDataset

import pontryagin as pt

Halves = namedtuple("Halves", "left right")


class TwoArguments(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, left, right):
        return self.net(torch.cat([left, right], 1))


class OptionalArguments(TwoArguments):
    def forward(self, unused=None, right=None, left=None):
        return super().forward(left, right)


def joining(parts):
    return lambda: Wired(lambda self, x: self.net(torch.cat(parts(x), 1)), net=mlp())


def as_dict(left, right):
    return {"right": right, "left": left}


FORMS = {
    "arguments": (TwoArguments, lambda a, b: (a, b)),
    "arrays": (TwoArguments, lambda a, b: [a.double().numpy(), b.numpy()]),
    "keywords": (TwoArguments, as_dict),
    "optional keywords": (OptionalArguments, as_dict),
    "compiled": (lambda: torch.compile(OptionalArguments(), disable=True), as_dict),
    "one tuple": (joining(list), lambda a, b: (a, b)),
    "named tuple": (joining(lambda x: [x.left, x.right]), Halves),
    "one dict": (joining(lambda x: [x["x"], *x["rest"]]), lambda a, b: {"x": a, "rest": (b,)}),
}
OPTIONS = {"optimizer": "adam", "steps": 7, "batch_size": 50}


def in_parts(form, seed=0):
    x, y = regression(seed=seed)
    return form(x[:, :1], x[:, 1:]), y


@pytest.mark.parametrize("name", FORMS)
def test_inputs_in_parts_train_and_validate_as_the_joined_tensor_does(name):
    (build, form), plain = FORMS[name], mlp()
    run = pt.fit(model := build(), in_parts(form), val=in_parts(form, 1), **OPTIONS)
    assert run.best_val == pytest.approx(pt.fit(plain, regression(), val=regression(seed=1), **OPTIONS).best_val)
    assert_same(model, plain)


def test_parts_from_a_loader_and_targets_in_parts():
    (inputs, y), model = in_parts(as_dict), TwoArguments()
    loader = DataLoader(StackDataset(StackDataset(**inputs), StackDataset(y, 2 * y)), 50)
    run = pt.fit(model, loader, lambda output, target: F.mse_loss(output, sum(target)), val=loader, steps=3)
    assert run.best_val == pytest.approx(F.mse_loss(model(**inputs), 3 * y).item())


@pytest.mark.filterwarnings("ignore:Creating a tensor from a list")
def test_a_tuple_of_rows_is_still_one_input():
    (x, y), model, plain = regression(4), mlp(), mlp()
    pt.fit(model, tuple(zip(*zip(x.numpy(), y.numpy(), strict=True), strict=True)), **OPTIONS)
    pt.fit(plain, (x, y), **OPTIONS)
    assert_same(model, plain)


def test_parts_are_checked_and_tied_to_their_checkpoint(tmp_path):
    (left, right), y = in_parts(Halves)
    options = OPTIONS | {"checkpoint": tmp_path / "c"}
    pt.fit(TwoArguments(), ((left, right), y), **options)
    for x, message in [((left, right[1:]), "number of rows"), ((left, right / 0), "x holds NaN"), ({}, "rows")]:
        with pytest.raises(ValueError, match=message):
            pt.fit(TwoArguments(), (x, y))
    with pytest.raises(ValueError, match="another method, budget, data"):
        pt.fit(TwoArguments(), ((left, -right), y), **options)


def test_compare_takes_inputs_in_parts():
    options = {"methods": ["adam"], "steps": 3, "trials": 2, "seeds": 1}
    found = pt.compare(TwoArguments(), in_parts(as_dict), val=in_parts(as_dict, 1), test=in_parts(Halves, 2), **options)
    plain = pt.compare(mlp(), regression(), val=regression(seed=1), test=regression(seed=2), **options)
    assert found["adam"].test == pytest.approx(plain["adam"].test)


@pytest.mark.parametrize("marked_by", ["model", "user"])
def test_a_model_that_differentiates_in_forward_is_validated(marked_by):
    def force(self, x):
        x = x.requires_grad_() if marked_by == "model" else x
        return torch.autograd.grad(self.energy(x).sum(), x, create_graph=True)[0]

    model, (x, held_out) = Wired(force, energy=mlp()), regression(300)[0].chunk(2)
    data, val = ((part.clone().requires_grad_(marked_by == "user"), part.sin()) for part in (x, held_out))
    run = pt.fit(model, data, val=val, optimizer="adam", steps=20)
    assert run.best_val == pytest.approx(F.mse_loss(model(held_out.requires_grad_()), val[1]).item())
    assert run.best_val < run.history["loss"][0] / 2
    assert data[0].grad is None


def test_other_models_are_validated_without_a_graph():
    model, graphs = mlp(), []
    model.register_forward_hook(lambda module, _, output: graphs.append((module.training, output.requires_grad)))
    pt.fit(model, regression(), val=regression(), steps=2)
    assert set(graphs) == {(True, True), (False, False)}


def test_a_weight_outside_the_model_is_kept_and_resumed_with_it(tmp_path):
    x, y = regression()

    def fit(measure, **options):
        model, offset = mlp(), nn.Parameter(torch.zeros(()))
        optimizer = torch.optim.Adam([*model.parameters(), offset], 0.03)
        options |= {"val": (x, y + 0.5), "optimizer": optimizer, "steps": 20}
        run = pt.fit(model, (x, y + 3), lambda output, target: measure(output + offset, target), **options)
        return run, F.mse_loss(model(x) + offset, y + 0.5).item()

    whole, score = fit(F.mse_loss)
    assert 0 < whole.best_step < 12
    assert score == pytest.approx(whole.best_val)
    fit(interrupt_at(15), checkpoint=tmp_path / "c", checkpoint_seconds=0)
    resumed, resumed_score = fit(F.mse_loss, checkpoint=tmp_path / "c")
    assert (resumed.history["loss"], resumed_score) == (whole.history["loss"], score)
