"""The optimizers in the loops that people really write."""

import copy
import gc
import io
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from problems import Wired, assert_same, flat, mlp, regression, rules, train
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

import pontryagin as pt

fixed_rho = partial(pt.EMSA, rho=20.0, iterations=3)
both = pytest.mark.parametrize("make", [pt.FastEMSA, fixed_rho], ids=["FastEMSA", "EMSA"])


def assert_same_as_plain(make, one_step, rows=32, steps=12, wrap=lambda model: model, tolerance=1e-7):
    (x, y), plain, model = regression(rows), mlp(), mlp()
    train(plain, make(plain), x, y, steps)
    optimizer, network = make(model), wrap(model)
    for _ in range(steps):
        one_step(network, optimizer, x, y)
    assert not torch.equal(flat(model), flat(mlp()))
    assert_same(plain, model, tolerance)
    return optimizer


def plain_step(model, optimizer, x, y):
    optimizer.zero_grad()
    F.mse_loss(model(x), y).backward()
    optimizer.step()


@both
def test_other_passes_between_steps_change_nothing(make, float64):
    def step(model, optimizer, x, y):
        with torch.no_grad():
            model(x * 3)
        with torch.inference_mode():
            model(x * 4)
        model(x * 5)
        probe = (x * 6).requires_grad_()
        torch.autograd.grad(model(probe).sum(), probe)
        model(x * 7).sum().backward()  # Its gradient is thrown away.
        plain_step(model, optimizer, x, y)

    assert_same_as_plain(make, step)


@both
@pytest.mark.parametrize("when", ["before backward", "after step", "model only", "to zeros"])
def test_where_zero_grad_stands(make, when, float64):
    def step(model, optimizer, x, y):
        loss = F.mse_loss(model(x), y)
        if when == "before backward":
            optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if when != "before backward":
            (model if when == "model only" else optimizer).zero_grad(set_to_none=when != "to zeros")

    assert_same_as_plain(make, step)


@both
@pytest.mark.parametrize("sizes", [(12, 12, 8), (31, 1), (900, 1500, 100)])
def test_micro_batches(make, sizes, float64):
    def step(model, optimizer, x, y):
        optimizer.zero_grad()
        for part, target in zip(x.split(sizes), y.split(sizes), strict=True):
            (F.mse_loss(model(part), target) * len(part) / len(x)).backward()
        optimizer.step()

    assert_same_as_plain(make, step, rows=sum(sizes), steps=6)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_last_batch_of_one_row(reduction):
    (x, y), ends = regression(513), []
    for rows in (512, 513):
        optimizer = pt.FastEMSA(model := mlp())
        errors = []
        for _ in range(40):
            for part, target in zip(x[:rows].split(128), y[:rows].split(128), strict=True):
                train(model, optimizer, part, target, 1, partial(F.mse_loss, reduction=reduction))
            errors.append(F.mse_loss(model(x), y).item())
        ends.append(sorted(errors[-9:])[4])
    assert ends[1] < 3 * ends[0]


@both
@pytest.mark.parametrize("scale", [1.0, 65536.0])
def test_a_loss_scaler_and_the_step_it_skips(make, scale, float64):
    scaler = torch.amp.GradScaler("cpu", init_scale=scale, growth_interval=2)

    def step(model, optimizer, x, y):
        for targets in (y * torch.inf, y) if scaler.get_scale() > scale else (y,):
            model.zero_grad()
            scaler.scale(F.mse_loss(model(x), targets)).backward()
            scaler.step(optimizer)
            scaler.update()

    assert_same_as_plain(make, step)


def test_autocast_and_clipping():
    (x, y), model = regression(), mlp()
    optimizer = pt.FastEMSA(model)
    for _ in range(100):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = F.mse_loss(model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
    assert loss < 0.01
    assert set(rules(optimizer).values()) == {"closed form"}


def test_saved_state_carries_on_bit_for_bit_in_a_new_process(tmp_path):
    script = """
import sys, torch, pontryagin as pt
from problems import *
torch.set_num_threads(1)
def build(name):
    model = nn.Sequential(mlp(outputs=8), nn.LayerNorm(8), nn.Linear(8, 1))
    return model, getattr(pt, name)(model)
if __name__ == "__main__":
    for name, saved in torch.load(sys.argv[1], weights_only=True).items():
        model, optimizer = build(name)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        train(model, optimizer, *regression(), 13)
        assert torch.equal(flat(model), saved["end"]), name
"""
    exec(script, scope := {"__name__": "parent"})
    saved = {}
    for name in ("FastEMSA", "EMSA"):
        model, optimizer = scope["build"](name)
        train(model, optimizer, *regression(), 7)
        saved[name] = copy.deepcopy({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
        train(model, optimizer, *regression(), 13)
        saved[name]["end"] = flat(model)
    torch.save(saved, tmp_path / "saved.pt")
    subprocess.run([sys.executable, "-c", script, tmp_path / "saved.pt"], cwd=Path(__file__).parent, check=True)


def test_foreign_state_is_refused_and_changes_nothing():
    optimizer, other = pt.FastEMSA(model := mlp()), pt.FastEMSA(wider := mlp(width=5))
    train(model, optimizer, *regression(), 2)
    train(wider, other, *regression(), 2)
    own = copy.deepcopy(optimizer.state_dict())
    future = copy.deepcopy(own)
    future["param_groups"][0]["pontryagin"]["version"] = 99
    adams = torch.optim.Adam(model.parameters()).state_dict()
    for state, message in ((other.state_dict(), "another model"), (future, "Upgrade"), (adams, "not saved by")):
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(state)
    torch.testing.assert_close(optimizer.state_dict()["state"], own["state"])


@both
def test_each_group_moves_in_proportion_to_its_rate(make, float64):
    moves = []
    for rates in ((0.1, 0.1), (0.05, 0.0), (0.0, 0.05)):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 1))
        kinds = [[p for p in model.parameters() if p.ndim == ndim] for ndim in (2, 1)]
        before = [nn.utils.parameters_to_vector(kind).detach() for kind in kinds]
        optimizer = make(model, params=[{"params": kind, "lr": lr} for kind, lr in zip(kinds, rates, strict=True)])
        train(model, optimizer, *regression(), 1)
        moves.append([nn.utils.parameters_to_vector(kind) - old for kind, old in zip(kinds, before, strict=True)])
    assert moves[0][0].all()
    torch.testing.assert_close(moves[1], [moves[0][0] / 2, 0 * moves[0][1]], rtol=1e-6, atol=0)
    assert not moves[2][0].any()


@pytest.mark.parametrize("kind", ["cosine", "one cycle", "plateau"])
def test_schedulers(kind):
    (x, y), model = regression(), mlp()
    optimizer = pt.FastEMSA(model)
    scheduler = {
        "cosine": lambda: lr_scheduler.CosineAnnealingLR(optimizer, 60),
        "one cycle": lambda: lr_scheduler.OneCycleLR(optimizer, 0.03, total_steps=61),
        "plateau": lambda: lr_scheduler.ReduceLROnPlateau(optimizer, patience=18),
    }[kind]()
    lengths = []
    for _ in range(60):
        before = flat(model)
        (loss,) = train(model, optimizer, x, y, 1)
        scheduler.step(*[1.0] * (kind == "plateau"))
        lengths.append((flat(model) - before).norm())
    assert loss < 0.2
    assert lengths[-1] < max(lengths) / 20


@both
def test_copies_are_independent_and_need_no_package(make, float64):
    def step(model, optimizer, x, y):
        twin, file = copy.deepcopy(model), io.BytesIO()
        twin(x * 9).sum().backward()
        torch.save(model, file)
        assert b"pontryagin" not in file.getvalue()
        torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x), model(x))
        plain_step(model, optimizer, x, y)

    assert_same_as_plain(make, step, steps=3)


@both
def test_a_model_that_owns_its_optimizer_can_be_copied(make):
    model = mlp()
    model.optimizer = make(model)
    train(model, model.optimizer, *regression(), 5)
    twin, before = copy.deepcopy(model), flat(model)
    losses = train(twin, twin.optimizer, *regression(), 9)
    assert losses[-1] < losses[0]
    assert torch.equal(flat(model), before)


@pytest.mark.skipif(torch.__version__ < "2.11", reason="PyTorch 2.10 compiles each hooked block anew")
def test_blocks_compiled_one_by_one_share_a_graph():
    torch.compiler.reset()
    optimizer = pt.FastEMSA(model := pt.resnet_mlp(4, 1, 8, 11))
    for block in model[1:-1]:
        block.compile(backend="aot_eager", fullgraph=True)
    train(model, optimizer, *regression(), 3)
    assert all(entry.reason.endswith("from rows") for entry in optimizer.plan() if entry.state_bytes)


def test_passes_that_reach_no_weight_keep_nothing_alive():
    model, (x, y) = nn.ModuleList([mlp()]), regression()
    optimizer, counts = pt.FastEMSA(model), []
    for _ in range(2):
        for _ in range(30):
            optimizer.zero_grad()
            (slope,) = torch.autograd.grad(F.mse_loss(model[0](x), y), model[0][0].weight, create_graph=True)
            slope.square().sum().backward()
            optimizer.step()
        optimizer._recorder.sampling = True
        for _ in range(10):
            probe = x.clone().requires_grad_()
            torch.autograd.grad(model[0](probe).sum(), probe)
        gc.collect()
        counts.append(sum(type(item).__name__ == "Draw" for item in gc.get_objects()))
    assert counts[1] <= counts[0] < 20


def test_sampled_steps_leave_nothing_on_nodes_that_outlive_them():
    """DDP holds each parameter's node for good, as does a loop that keeps its latest loss."""
    model = nn.Sequential(nn.LayerNorm(4), mlp())
    nodes = [torch.autograd.graph.get_gradient_edge(parameter).node for parameter in model.parameters()]
    train(model, pt.FastEMSA(model), *regression(), 3)
    assert not any(node.metadata for node in nodes)


def test_a_bias_that_is_frozen_but_keeps_its_gradient_leaves_its_weight():
    optimizer = pt.FastEMSA(model := nn.Linear(4, 1))
    train(model, optimizer, *regression(), 2)
    assert optimizer.state[model.weight]["biased"]
    model.bias.requires_grad_(False)
    optimizer.step()
    assert not optimizer.state[model.weight]["biased"]


def test_a_refilled_input_buffer(float64):
    def step(model, optimizer, x, y):
        optimizer.zero_grad()
        buffer = torch.empty(16, 4)
        for part, target in zip(x.split(16), y.split(16), strict=True):
            (F.mse_loss(model(buffer.copy_(part)), target) / 2).backward()
        optimizer.step()

    assert_same_as_plain(pt.FastEMSA, step)


@both
def test_a_copy_of_model_and_optimizer_together_carries_on(make):
    optimizer = make(model := mlp())
    train(model, optimizer, *regression(), 5)
    twin, twins_optimizer = copy.deepcopy((model, optimizer))
    assert train(model, optimizer, *regression(), 9) == train(twin, twins_optimizer, *regression(), 9)


@both
def test_no_hook_outlives_its_optimizer(make):
    model = mlp()
    first, second = make(model), make(model)
    train(model, second, *regression(), 2)
    del first, second
    gc.collect()
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    assert not any(p._post_accumulate_grad_hooks for p in model.parameters())


@both
def test_an_idle_second_optimizer_changes_nothing(make, float64):
    idle = []
    assert_same_as_plain(make, plain_step, wrap=lambda model: idle.append(make(model)) or model)


@pytest.mark.parametrize(("make", "fullgraph"), [(pt.FastEMSA, True), (fixed_rho, False)])
def test_compiled_models(make, fullgraph, float64):
    torch.compiler.reset()
    assert_same_as_plain(make, plain_step, wrap=partial(torch.compile, backend="aot_eager", fullgraph=fullgraph))


def test_a_model_compiled_before_its_optimizer_is_seen_from_the_second_step():
    torch.compiler.reset()
    (x, y), model, eager = regression(), torch.compile(mlp(), backend="aot_eager", fullgraph=True), mlp()
    model(x)
    optimizers = pt.FastEMSA(model), pt.FastEMSA(eager)
    ends = [min(train(each, own, x, y, 200)) for each, own in zip((model, eager), optimizers, strict=True)]
    assert optimizers[0].plan()[0].reason.endswith("from rows")
    assert ends[0] < 5 * ends[1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("make", "copied"), [(pt.FastEMSA, False), (pt.FastEMSA, True), (fixed_rho, True)])
def test_tracing_and_scripting_while_the_optimizer_lives(make, copied):
    (x, y), models = regression(), [mlp(outputs=2).append(nn.BatchNorm1d(2, momentum=0.0)) for _ in range(2)]
    train(models[0], make(models[0]), x, y.repeat(1, 2), 6)
    optimizer = make(model := models[1])
    for _ in range(2):
        train(model, optimizer, x, y.repeat(1, 2), 3)
        own = copy.deepcopy(model) if copied else model
        for made in (torch.jit.trace(own, x), torch.jit.script(own)):
            torch.jit.save(made, file := io.BytesIO())
            torch.testing.assert_close(torch.jit.load(io.BytesIO(file.getvalue()))(x), model(x).detach())
    assert_same(*models, 0)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(("width", "rows"), [(16, 128), (330, 512), (300, 24)])
def test_a_distributed_checkpoint_carries_on_bit_for_bit(width, rows, tmp_path):
    """The wide layers' factors differ in rank, or in kind, from those that a step with no rows would choose."""
    import torch.distributed.checkpoint as checkpoints
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    def build(seed):
        model = nn.Sequential(mlp(outputs=8, width=width, seed=seed), nn.LayerNorm(8), nn.Linear(8, 1))
        return model, pt.FastEMSA(model)

    first, second = build(0), build(1)
    train(*first, *regression(rows), 25)
    checkpoints.save(dict(zip(("model", "optimizer"), get_state_dict(*first), strict=True)), checkpoint_id=tmp_path)
    saved = dict(zip(("model", "optimizer"), get_state_dict(*second), strict=True))
    checkpoints.load(saved, checkpoint_id=tmp_path)
    set_state_dict(*second, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
    assert train(*first, *regression(rows), 20) == train(*second, *regression(rows), 20)


def test_state_dict_hooks_see_and_may_change_all_of_the_state():
    optimizer, seen = pt.FastEMSA(model := mlp()), []
    train(model, optimizer, *regression(), 5)
    optimizer.register_state_dict_post_hook(lambda _, saved: {"wrapped": saved})
    other = pt.FastEMSA(twin := copy.deepcopy(model))
    other.register_load_state_dict_pre_hook(lambda _, saved: saved["wrapped"])
    other.register_load_state_dict_post_hook(lambda loaded: seen.append(len(loaded.state)))
    other.load_state_dict(optimizer.state_dict())
    assert seen == [8]
    assert train(model, optimizer, *regression(), 20) == train(twin, other, *regression(), 20)


def test_a_state_keeps_the_factors_that_it_was_made_with():
    optimizer = pt.FastEMSA(model := mlp(400, width=40))
    train(model, optimizer, *regression(64, inputs=400), 5)
    other = pt.FastEMSA(twin := copy.deepcopy(model))
    assert "rank 32" in other.plan()[0].reason
    other.load_state_dict(optimizer.state_dict())
    assert "rank 16" in other.plan()[0].reason
    assert train(model, optimizer, *regression(inputs=400), 9) == train(twin, other, *regression(inputs=400), 9)


def test_an_exported_model_holds_nothing_of_ours():
    optimizer = pt.FastEMSA(model := mlp())
    train(model, optimizer, *regression(), 1)
    assert "pontryagin" not in torch.export.export(model, (regression()[0],)).graph_module.code


@both
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(make, reentrant, float64):
    def forward(self, x):
        return self.net[5:](checkpoint(self.net[1:5], self.net[0](x), use_reentrant=reentrant))

    assert_same_as_plain(make, plain_step, wrap=lambda model: Wired(forward, net=model))


@pytest.mark.parametrize("make", [pt.FastEMSA, partial(fixed_rho, perturbation=0.005)])
def test_a_step_leaves_gradients_and_the_random_generator_alone(make):
    (x, y), model = regression(2000), nn.Sequential(nn.Sequential(mlp(outputs=8), nn.Dropout()), nn.Linear(8, 1))
    optimizer = make(model)
    F.mse_loss(model(x), y).backward()
    state, gradients = torch.get_rng_state(), [p.grad.clone() for p in model.parameters()]
    optimizer.step()
    assert torch.equal(torch.get_rng_state(), state)
    assert all(map(torch.equal, gradients, (p.grad for p in model.parameters())))


def test_memory_is_flat_over_ten_thousand_steps():
    def live_objects():
        gc.collect()
        objects = gc.get_objects()
        return len(objects), sum(type(item) is torch.Tensor for item in objects)

    (x, y), model = regression(8), nn.Linear(4, 1)
    optimizer, counts = pt.FastEMSA(model), []
    for steps in (400, 9600):
        for _ in range(steps):
            model(x)
            plain_step(model, optimizer, x, y)
        counts.append(live_objects())
    assert counts[1][0] < counts[0][0] + 200
    assert counts[1][1] <= counts[0][1]


def test_state_lives_on_the_parameters_device_not_the_default_one():
    (x, y), model = regression(2000), nn.Sequential(mlp(outputs=8), nn.LayerNorm(8), nn.Linear(8, 1))
    twin = copy.deepcopy(model)
    with torch.device("meta"):
        train(model, pt.FastEMSA(model), x, y, 3)
    train(twin, pt.FastEMSA(twin), x, y, 3)
    assert_same(model, twin, 0)


def test_waits_on_the_device_do_not_grow_with_the_layers():
    class Waits(torch.overrides.TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, arguments=(), keywords=None):
            self.count += function.__name__ in ("item", "tolist", "__bool__", "__float__", "__int__", "cpu", "numpy")
            return function(*arguments, **keywords or {})

    counts = []
    for depth in (2, 12):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(4 + i, 5 + i), nn.LayerNorm(5 + i)) for i in range(depth)))
        optimizer = pt.FastEMSA(model)
        with Waits() as waits:
            for _ in range(10):
                plain_step(model, optimizer, torch.randn(8, 4), torch.randn(8, 4 + depth))
        counts.append(waits.count)
    assert 0 < counts[0] == counts[1]
