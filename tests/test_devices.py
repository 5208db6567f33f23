"""What other devices and systems do otherwise, played out on a CPU."""

import gc
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from problems import assert_same, mlp, regression, train
from test_fit import interrupt_at
from torch import nn

import pontryagin as pt


def test_a_second_device_with_no_float64():
    program = Path(__file__).with_name("device_program.py")
    done = subprocess.run([sys.executable, "-m", "pytest", "-q", program], capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stdout


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="Only Linux lists what a process has mapped")
def test_no_file_is_mapped_while_it_is_replaced(tmp_path, monkeypatch):
    """Windows refuses to replace such a file."""
    replace, mapped = Path.replace, []

    def watched(self, target):
        mapped.append(str(target) in Path("/proc/self/maps").read_text())
        return replace(self, target)

    monkeypatch.setattr(Path, "replace", watched)
    gc.disable()  # The file must be let go at once, not at the next collection.
    try:
        for loss in (interrupt_at(2), "mse"):
            pt.fit(model := mlp(), regression(), loss, steps=2, checkpoint=tmp_path / "c", checkpoint_seconds=0)
        pt.save_packed(pt.constrain(model, {"2": pt.Ternary()}), tmp_path / "p")
        pt.save_packed(pt.load_packed(mlp(), tmp_path / "p"), tmp_path / "p")
    finally:
        gc.enable()
    assert mapped == [False] * 4


class AsCuDNN(torch.autograd.Function):
    @staticmethod
    def forward(context, output, training):
        context.training = training
        return output * (1 + 1e-3)  # It rounds to TF32 by default.

    @staticmethod
    def backward(context, gradient):
        assert context.training, "cudnn RNN backward can only be called in training mode"
        assert not torch.is_grad_enabled(), "the derivative for '_cudnn_rnn_backward' is not implemented"
        return gradient, None


class Recurrent(nn.GRU):
    def forward(self, x):
        output = super().forward(x)[0]
        return AsCuDNN.apply(output, self.training) if torch.backends.cudnn.enabled else output


class Attention(nn.Linear):
    """The CPU has a fused kernel of its own, with no second derivative."""

    def forward(self, x):
        heads = super().forward(x)[:, None]
        return F.scaled_dot_product_attention(heads, heads, heads)[:, 0]


def sequence_model():
    torch.manual_seed(0)
    blocks = pt.Residual(Recurrent(2, 2, batch_first=True)), pt.Residual(Attention(2, 2))
    return nn.Sequential(nn.Unflatten(1, (2, 2)), *blocks, nn.Flatten(), nn.Linear(4, 1))


@pytest.mark.parametrize("closure", [True, False])
def test_emsa_on_kernels_with_no_second_derivative(closure, monkeypatch):
    (x, y), model, plain = regression(16), sequence_model(), sequence_model()
    optimizer = pt.EMSA(model, 5.0, iterations=2)
    if not closure:
        F.mse_loss(model(x), y).backward()
    train(model, optimizer, x, y, 1) if closure else optimizer.step()
    assert torch.backends.cudnn.enabled
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    (before,) = train(plain, pt.EMSA(plain, 5.0, iterations=2), x, y, 1)
    assert F.mse_loss(plain(x), y) < before
    assert_same(model, plain)


@pytest.mark.parametrize("fault", [KeyboardInterrupt, ZeroDivisionError])
def test_a_stage_that_is_cut_short_leaves_the_fast_kernels_on(fault):
    def fail(*_):
        raise fault

    optimizer = pt.EMSA(model := sequence_model())
    model[1].branch.register_forward_hook(fail)
    with pytest.raises(fault):
        train(model, optimizer, *regression(4), 1)
    assert torch.backends.cudnn.enabled and torch.backends.cuda.flash_sdp_enabled()


def test_two_optimizers_on_one_model_leave_the_fast_kernels_on():
    optimizers = pt.EMSA(model := sequence_model()), pt.EMSA(model)
    train(model, optimizers[0], *regression(4), 1)
    assert torch.backends.cudnn.enabled and torch.backends.cuda.flash_sdp_enabled()


def test_the_analyses_on_kernels_with_no_second_derivative():
    model, data = sequence_model().eval(), regression(8)
    seen = pt.analysis.examine(model, *data)
    assert seen.gradients.ok and seen.curvature.largest > 0
    assert seen.stages[0].costate_size == pytest.approx(pt.trajectory(model, *data).costates[2].square().mean().sqrt())
    assert torch.backends.cudnn.enabled
