"""Several batches to one move."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from problems import Wired, flat, mlp, noisy_batches, noisy_classifier, regression, tensors_in, train, train_on
from torch import nn

import pontryagin as pt
from pontryagin.optim.pool import batches_for
from pontryagin.optim.rule import dense_gradient
from pontryagin.training.storage import load_checkpoint, save_checkpoint


def moves(model, optimizer, batches, loss=F.cross_entropy):
    """For each batch, whether the weights changed."""
    changed = []
    for x, y in batches:
        before = flat(model)
        train(model, optimizer, x, y, 1, loss)
        changed.append(not torch.equal(before, flat(model)))
    return changed


def after_a_move(build):
    model = noisy_classifier()
    optimizer = build(model)
    train_on(model, optimizer, noisy_batches(300))
    for batch in noisy_batches(8, seed=1):
        if moves(model, optimizer, [batch])[0]:
            break
    assert optimizer.diagnostics["batches"] > 1
    return model, optimizer


@pytest.fixture(scope="module")
def original():
    return after_a_move(pt.FastEMSA)


@pytest.fixture
def pooling(original):
    return copy.deepcopy(original)


@pytest.mark.parametrize(
    ("likeness", "dearness"), [(0.05, 0.5), (0.05, 2), (0.1, 1.5), (0.3, 1), (0.9, 3), (0.05, 0.1)]
)
def test_the_count_is_near_the_quickest_and_never_above_it(likeness, dearness):
    def seconds(batches):
        return (1 + (1 / likeness - 1) / batches) * (batches + dearness)

    chosen, best = batches_for(likeness, dearness, 10**4), min(range(1, 30), key=seconds)
    assert chosen <= best
    assert seconds(chosen) < 1.1 * seconds(best)


def test_a_young_run_and_an_unmeasured_one_do_not_pool():
    assert [batches_for(0, 100, steps) for steps in (59, 60, 120, 10**6)] == [1, 2, 3, 8]
    assert batches_for(math.inf, 100, 10**6) == 1


@pytest.mark.parametrize("hooked", [True, False])
def test_noisy_batches_are_pooled_and_train_as_well(hooked):
    ((x, y),), results = noisy_batches(1, 4000, seed=9), {}
    for allowed in (True, False):
        model = noisy_classifier()
        optimizer = pt.FastEMSA(model if hooked else model.parameters(), pooling=allowed)
        changed = moves(model, optimizer, noisy_batches(500))
        results[allowed] = sum(changed), F.cross_entropy(model(x), y).item()
    assert results[True][0] < 350 and results[False][0] == 500
    assert results[True][1] < 1.05 * results[False][1]


def test_the_same_batch_again_and_again_moves_the_weights_every_time():
    model = noisy_classifier()
    assert all(moves(model, pt.FastEMSA(model), noisy_batches(1, 600) * 300))


def test_dear_passes_are_not_pooled():
    model = nn.Sequential(nn.Conv1d(40, 40, 1), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(40, 10))
    batches = [(x[..., None].expand(-1, -1, 500), y) for x, y in noisy_batches(100)]
    assert all(moves(model, pt.FastEMSA(model), batches))


def test_a_pooled_move_takes_the_mean_gradient_and_leaves_grad_alone(pooling):
    (model, optimizer), (twin, other) = pooling, copy.deepcopy(pooling)
    batches = noisy_batches(optimizer.diagnostics["batches"], seed=2)
    whole = tuple(map(torch.cat, zip(*batches, strict=True)))
    expected = torch.autograd.grad(F.cross_entropy(model(batches[-1][0]), batches[-1][1]), model[0].weight)[0]
    start = flat(model)
    assert moves(model, optimizer, batches) == [False] * (len(batches) - 1) + [True]
    assert torch.equal(model[0].weight.grad, expected)
    train_on(twin, other, [whole] * len(batches))
    torch.testing.assert_close(flat(model) - start, flat(twin) - start, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("spoil", [lambda x, y: (x * math.nan, y), lambda x, y: (x[:0], y[:0])])
def test_a_bad_batch_is_skipped_and_costs_the_others_nothing(spoil, pooling):
    (model, optimizer), (twin, other), batches = pooling, copy.deepcopy(pooling), noisy_batches(120, seed=2)
    train_on(model, optimizer, batches)
    train_on(twin, other, [own for batch in batches for own in (spoil(*batch), batch)])
    assert other.skipped_steps == 120
    assert torch.equal(flat(model), flat(twin))


def test_a_short_batch_counts_by_its_rows(pooling):
    (model, optimizer), (twin, other) = pooling, copy.deepcopy(pooling)
    (x, y), *rest = noisy_batches(optimizer.diagnostics["batches"], seed=2)
    batches, start = [(x[:2], y[:2]), *rest], flat(model)
    train_on(model, optimizer, batches)
    train_on(twin, other, [tuple(map(torch.cat, zip(*batches, strict=True)))] * len(batches))
    torch.testing.assert_close(flat(model) - start, flat(twin) - start, rtol=1e-3, atol=1e-6)


def test_weights_pruned_in_mid_pool_stay_zero(pooling):
    model, optimizer = pooling
    train_on(model, optimizer, noisy_batches(1, seed=2))
    kept = torch.rand_like(model[0].weight) < 0.5
    model[0].weight.data.mul_(kept)
    model[0].weight.register_hook(kept.mul)
    assert any(moves(model, optimizer, noisy_batches(20, seed=3)))
    assert torch.equal(model[0].weight != 0, kept)


def test_gradients_whose_squares_overflow_are_pooled_all_the_same():
    def loss(output, target):
        return 1e21 * F.cross_entropy(output, target)

    model = noisy_classifier()
    assert sum(moves(model, pt.FastEMSA(model), noisy_batches(300), loss)) < 250


def test_training_goes_on_after_a_pooled_move_is_skipped(pooling):
    model, optimizer = pooling
    moves(model, optimizer, noisy_batches(3), lambda output, target: 1e36 * F.cross_entropy(output, target))
    assert optimizer.skipped_steps
    assert any(moves(model, optimizer, noisy_batches(8)))


def test_a_step_with_no_gradients_keeps_the_pool(pooling):
    (model, optimizer), twin, batches = pooling, copy.deepcopy(pooling), noisy_batches(12, seed=2)
    train_on(*twin, batches)
    for batch in batches:
        train_on(model, optimizer, [batch])
        optimizer.zero_grad()
        optimizer.step()
    assert torch.equal(flat(model), flat(twin[0]))


def test_a_pooled_state_is_not_pooled_further_where_that_is_turned_off(pooling):
    model, optimizer = pooling
    (plain := pt.FastEMSA(model, pooling=False)).load_state_dict(optimizer.state_dict())
    assert all(moves(model, plain, noisy_batches(5)))


def test_weight_decay_shrinks_as_much_in_each_batch_as_without_pooling(pooling):
    model, optimizer = pooling
    (twin, plain), kept = (twin := copy.deepcopy(model), pt.FastEMSA(twin, pooling=False)), []
    plain.load_state_dict(optimizer.state_dict())
    for net, own in ((model, optimizer), (twin, plain)):
        own.param_groups[0]["weight_decay"], start = 0.1, net[0].weight.norm()
        batches = noisy_batches(optimizer.diagnostics["batches"])
        moves(net, own, batches, lambda output, _: 0 * output.sum())
        kept.append((1 - net[0].weight.norm() / start).item())
    assert kept[0] == pytest.approx(kept[1], rel=0.01) and kept[0] > 0


def test_branches_that_take_turns_all_keep_moving():
    model = Wired(lambda self, x: self.nets[self.turn](x), nets=nn.ModuleList(map(noisy_classifier, range(2))))
    optimizer = pt.FastEMSA(model)
    for number, batch in enumerate(noisy_batches(200)):
        model.turn = number % 2
        assert moves(model, optimizer, [batch]) == [True]


def test_freezing_a_layer_or_changing_the_dtype_in_mid_pool(pooling):
    model, optimizer = pooling
    train_on(model, optimizer, noisy_batches(1, seed=2))
    model.double()
    train_on(model, optimizer, [(x.double(), y) for x, y in noisy_batches(7, seed=3)])
    frozen = model[0].requires_grad_(False).weight.clone()
    assert any(moves(model, optimizer, [(x.double(), y) for x, y in noisy_batches(8, seed=4)]))
    assert torch.equal(model[0].weight, frozen)


def test_a_move_that_comes_before_its_sampling_leaves_the_reaches_alone(pooling, monkeypatch):
    model, optimizer = pooling
    batches = iter(noisy_batches(300, seed=2))
    while not (optimizer._control.sampling and optimizer._pool.waiting):
        train_on(model, optimizer, [next(batches)])
    reach = optimizer.state[model[-1].weight]["reach"].clone()
    model[1].weight.requires_grad_(False)
    monkeypatch.setattr("pontryagin.optim.restraint._SHARE_OF_WEIGHTS", 1e-3)  # So that any restraint shows
    assert moves(model, optimizer, [next(batches)]) == [True]
    assert optimizer.state[model[-1].weight]["reach"] == reach


@pytest.mark.parametrize("stop", [57, 58, 73, 201, 202])
def test_a_run_carries_on_bit_for_bit_from_any_batch(stop, tmp_path):
    model, twin, batches = noisy_classifier(), noisy_classifier(1), noisy_batches(stop + 80)
    optimizer, other = pt.FastEMSA(model), pt.FastEMSA(twin)
    train_on(model, optimizer, batches[:stop])
    save_checkpoint([model.state_dict(), optimizer.state_dict()], tmp_path / "saved")
    for owner, state in zip((twin, other), load_checkpoint(tmp_path / "saved"), strict=True):
        owner.load_state_dict(state)
    assert train_on(model, optimizer, batches[stop:]) == train_on(twin, other, batches[stop:])
    assert other.diagnostics["batches"] > 1


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_keeps_a_half_full_pool(pooling, tmp_path):
    import torch.distributed.checkpoint as checkpoints
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    second, batches = (twin := noisy_classifier(1), pt.FastEMSA(twin)), noisy_batches(20, seed=2)
    train_on(*pooling, batches[:1])
    checkpoints.save(dict(zip(("model", "optimizer"), get_state_dict(*pooling), strict=True)), checkpoint_id=tmp_path)
    saved = dict(zip(("model", "optimizer"), get_state_dict(*second), strict=True))
    checkpoints.load(saved, checkpoint_id=tmp_path)
    set_state_dict(*second, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
    assert train_on(*pooling, batches[1:]) == train_on(*second, batches[1:])


def test_cosines_are_those_of_gradients_whitened_by_dense_products(float64):
    model = mlp()
    train(model, optimizer := pt.FastEMSA(model), *regression(), 30)
    earlier = {
        weight: weight.grad + weight.grad.abs().mean() * torch.randn_like(weight) for weight in model.parameters()
    }
    for stack in optimizer._arrangement.closed_forms:
        with torch.no_grad():
            found = stack.cosines(earlier.get, dense_gradient)
        for layer, state, cosine in zip(stack.layers, stack.states, found, strict=True):
            metric = torch.kron(state["costate_factor"][0].contiguous(), state["input_factor"][0].contiguous())
            a, b = (
                torch.cat([of(layer.weight), of(layer.bias)[:, None]], 1).flatten()
                for of in (earlier.get, dense_gradient)
            )
            torch.testing.assert_close(cosine, a @ metric @ b / ((a @ metric @ a) * (b @ metric @ b)).sqrt())


def test_a_likelihood_whose_variances_shrink_is_not_taken_for_harm():
    def likelihood(output, target):
        return F.gaussian_nll_loss(output[:, :1], target, output[:, 1:].mul(2).exp())

    (x, y), model = regression(4096), mlp(outputs=2, width=32)
    y, optimizer, trusts = y + 0.05 * torch.randn_like(y), pt.FastEMSA(model), []
    for rows in torch.randint(4096, (300, 256)):
        train(model, optimizer, x[rows], y[rows], 1, likelihood)
        trusts.append(optimizer._control.trust)
    assert min(trusts[20:]) > 0.01
    assert model(x)[:, 1].exp().median().item() == pytest.approx(0.05, rel=0.25)


def test_a_layer_that_is_constrained_as_a_pool_breaks_waits_for_a_sampling():
    model, batches = noisy_classifier(), iter(noisy_batches(400))
    optimizer = pt.FastEMSA(model)
    while not (optimizer._control.sampling and optimizer._pool.waiting):
        train_on(model, optimizer, [next(batches)])
    model[3].bias.requires_grad_(False)
    before = pt.constrain(model, {"0": pt.Box(-9, 9)})[0].weight.clone()
    train_on(model, optimizer, [next(batches)])
    assert torch.equal(model[0].weight, before)
    train_on(model, optimizer, [next(batches) for _ in range(4)])
    assert not torch.equal(model[0].weight, before)


def test_the_plan_counts_the_pool():
    model = noisy_classifier()
    train_on(model, optimizer := pt.FastEMSA(model), noisy_batches(150))
    states, pool = optimizer.state_dict()["state"], sum(parameter.nbytes for parameter in model.parameters())
    assert optimizer.diagnostics["batches"] > 1
    assert optimizer.plan().state_bytes == sum(tensor.nbytes for tensor in tensors_in(states)) + pool
