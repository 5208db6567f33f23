"""Factors that are dear beside a step sit out some samplings."""

import copy

import pytest
import torch
import torch.nn.functional as F
from problems import Wired, assert_same, mlp, regression, train
from test_fine_tuning import like_trained
from torch import nn

import pontryagin as pt
from pontryagin.control.layers import find_affine_layers
from pontryagin.curvature.layout import layout_of, samplings_to_a_renewal


def interval(inputs, outputs, rows, ageing=1.0, trained_share=1.0):
    (layer,) = find_affine_layers(nn.Linear(inputs, outputs, device="meta"))
    return samplings_to_a_renewal(layout_of(layer, True, rows), rows, ageing, trained_share)


def test_the_interval_follows_the_shape_the_rows_the_ageing_and_the_frozen_weights():
    assert interval(400, 400, 1024, 0.1) > interval(4000, 4000, 1024, 0.1) >= 1
    assert interval(400, 400, 1024, 0.1) > interval(400, 400, 100_000, 0.1) == 1
    assert interval(400, 400, 1024, 0.1) > interval(400, 400, 1024) >= 1
    assert interval(768, 8, 256, 0.5) > interval(768, 8, 256, 0.5, trained_share=0.01) == 1
    assert interval(200, 200, 256, 0.1) == 1


def pretrained():
    model = mlp(width=330)
    like_trained(model[2]), like_trained(model[4])
    return model


def test_only_the_dear_factors_rest_and_the_plan_says_for_how_long():
    model, data = pretrained(), regression(512)
    optimizer, renewals = pt.FastEMSA(model), {model[2].weight: [], model[6].weight: []}
    train(model, optimizer, *data, 1)
    for step in range(1, 11):  # All are samplings.
        before = copy.deepcopy(dict(enumerate(map(optimizer.state.get, renewals))))
        train(model, optimizer, *data, 1)
        for own, (weight, steps) in zip(before.values(), renewals.items(), strict=True):
            names = ("input_moment", "input_factor", "costate_moment", "costate_factor")
            steps += [step] * any(not torch.equal(own[name], optimizer.state[weight][name]) for name in names)
    wide, head = renewals.values()
    assert wide == [1, 3, 5, 7, 9] and head == list(range(1, 11))
    reasons = {entry.name: entry.reason for entry in optimizer.plan()}
    assert "at 1 sampling in 2" in reasons["2.weight"] and "sampling" not in reasons["6.weight"]


def test_a_resting_layers_gain_still_follows_its_costates(monkeypatch):
    def gain():
        model, data = pretrained(), regression(512)
        train(model, optimizer := pt.FastEMSA(model, lr=0), *data, 4)
        model[4].weight.data *= 0.2
        model[6].weight.data *= 50
        train(model, optimizer, *data, 1)
        return optimizer.state[model[2].weight]["gain"].item(), optimizer.state[model[2].weight]["samplings"]

    resting = gain()
    monkeypatch.setattr("pontryagin.curvature.layout._SAMPLINGS_TO_A_RENEWAL", 0)
    assert (resting[1], gain()) == (3, (pytest.approx(resting[0]), 5))


def test_a_fine_tuning_is_only_a_few_steps_behind_one_with_every_renewal(monkeypatch):
    def loss(steps):
        return min(train(model := pretrained(), pt.FastEMSA(model), *regression(512), steps))

    resting = loss(46)
    monkeypatch.setattr("pontryagin.curvature.layout._SAMPLINGS_TO_A_RENEWAL", 0)
    assert resting < loss(40)


@pytest.mark.parametrize("stop", [4, 7])
def test_a_run_resumes_exactly_within_a_rest(stop):
    whole, broken, data = pretrained(), pretrained(), regression(512)
    train(whole, pt.FastEMSA(whole), *data, 12)
    train(broken, first := pt.FastEMSA(broken), *data, stop)
    (second := pt.FastEMSA(broken)).load_state_dict(first.state_dict())
    train(broken, second, *data, 12 - stop)
    assert_same(whole, broken, 0)


def test_frozen_weights_make_renewals_cheap_however_they_are_left_out():
    def rests(freeze, choose):
        model = nn.Sequential(
            pretrained()[:-1], *(like_trained(nn.Linear(330, 330)) for _ in range(6)), nn.Linear(330, 1)
        )
        model[:-2].requires_grad_(not freeze)
        optimizer = pt.FastEMSA(model, params=model[-2:].parameters() if choose else None)
        train(model, optimizer, *regression(512), 1)
        (resumed := pt.FastEMSA(model, params=model[-2:].parameters() if choose else None)).load_state_dict(
            optimizer.state_dict()
        )
        return "sampling in" in str(resumed.plan())

    assert [rests(False, False), rests(True, False), rests(False, True)] == [True, False, False]


def test_a_layer_that_joins_late_or_missed_a_sampling_is_renewed_at_the_next():
    net, data = pretrained(), regression(512)
    model = Wired(lambda self, x: (self.net[:4] + self.net[6:] if self.skip else self.net)(x), net=net, skip=False)
    net[2].requires_grad_(False)
    train(model, optimizer := pt.FastEMSA(model, lr=0), *data, 3)
    net[2].requires_grad_(True)
    counts = []
    for model.skip in (False, False, False, True, False):
        optimizer.zero_grad(set_to_none=False)
        F.mse_loss(model(data[0]), data[1]).backward()
        optimizer.step()
        counts.append([optimizer.state[net[position].weight]["samplings"] for position in (2, 4)])
    assert counts == [[1, 3], [2, 4], [2, 4], [3, 4], [4, 5]]
