"""Layers that are padded to share a stack move as they would alone."""

import random
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from problems import flat
from torch import nn

import pontryagin as pt
from pontryagin.curvature import layout


def uneven(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    widths = [36, *(draw.choice([3, 10, 17, 24]) for _ in range(3)), 2]
    dense = [(nn.Tanh(), nn.Linear(a, b, bias=draw.random() < 0.8)) for a, b in pairwise(widths)]
    return nn.Sequential(nn.Conv1d(2, 9, 5), nn.Flatten(), *(part for pair in dense for part in pair))


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(("hooks", "norm"), [(True, "auto"), (True, "spectral"), (False, "auto")])
@pytest.mark.parametrize("seed", range(2))
def test_padding_changes_no_step(seed, hooks, norm, monkeypatch):
    def trained():
        model, x = uneven(seed), torch.randn(64, 2, 8)
        optimizer = pt.FastEMSA(model if hooks else model.parameters(), norm=norm, weight_decay=0.01)
        for step in range(30):
            optimizer.zero_grad()
            # The fall makes the run precise, so that "auto" gives some of the slots the spectral norm.
            (F.mse_loss(model(x), x[..., 0].sin()) * (1 if step < 4 else 0.03)).backward()
            optimizer.step()
        assert optimizer._control.precise
        shapes = [[value.shape for value in own.values() if torch.is_tensor(value)] for own in optimizer.state.values()]
        return flat(model), len(optimizer._arrangement.closed_forms), sorted(shapes)

    together, few, shapes = trained()
    monkeypatch.setattr(layout, "_OPERATIONS_OF_A_STACK", 0)
    apart, many, own_shapes = trained()
    assert few <= 2 < many and shapes == own_shapes
    torch.testing.assert_close(together, apart, rtol=0, atol=1e-8)


def test_a_small_layer_is_not_padded_to_a_large_ones_size():
    def dense(outputs, inputs):
        return layout.Layout(1, layout.Side(outputs, 1, outputs), layout.Side(inputs, 1, inputs), True)

    assert layout.share_frames([dense(64, 5), dense(64, 65), dense(64, 65), dense(1, 65)]) == [[1, 2, 0, 3]]
    assert layout.share_frames([dense(128, 17), dense(128, 129), dense(2, 9)]) == [[1], [0, 2]]
