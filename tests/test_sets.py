"""The choice within each set, against enumeration and dense solves."""

import itertools
import math

import pytest
import scipy.optimize
import torch
from problems import FourBit

import pontryagin as pt
from pontryagin.maximisers.within_set import TURNS, Quota, choose, in_blocks, joined, project, spend, take_turn, turn_of

pytestmark = pytest.mark.usefixtures("float64")
SETS = [pt.Binary(), pt.Ternary(), pt.Ternary(0.7), pt.Sparse(0.6), pt.Box(0, math.inf), pt.Box(0.2, 0.9), FourBit()]


def moment(size):
    """Of inputs that are strongly correlated and differ in size."""
    rows = (torch.randn(200, size) + 2 * torch.randn(200, 1) + 1) * (0.5 + torch.rand(size))
    return rows.T @ rows / 200


def improve(weight_set, codes, slope, metric):
    """A round of turns. Gives the codes, and the slope that is left."""
    (groups, _, inputs), size, codes = codes.shape, metric.shape[-1], codes.clone()
    slope = in_blocks(slope, len(metric) // groups, size).clone()
    for number in range(min(TURNS, size)):
        turn = turn_of(metric, number, groups, inputs)
        old = codes[..., turn.columns]
        quota = Quota(0, int(old.count_nonzero()), torch.zeros(())) if weight_set.sparsity else None
        new, _ = take_turn(weight_set, old, joined(slope, groups, inputs)[..., turn.columns], turn, 1.3, quota)
        spend(slope, new - old, turn)
        old.copy_(new)
    return codes, joined(slope, groups, inputs)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("weight_set", "options"),
    [
        (pt.Binary(), lambda _: [-1, 1]),
        (pt.Ternary(), lambda _: [-1, 0, 1]),
        (pt.Ternary(0.5), lambda _: [-1, 0, 1]),
        (pt.Sparse(0.5), lambda t: [0, t, t / 2]),
        (pt.Box(-0.5, 1), lambda t: [-0.5, 0, 1, *([t] if -0.5 < t < 1 else [])]),
        (pt.Integer(2), lambda _: [-2, -1, 0, 1]),
        (FourBit(), lambda _: range(-8, 8)),
    ],
)
def test_the_choice_is_the_best_of_all(weight_set, options, seed):
    torch.manual_seed(seed)
    count, spread = (4, 6) if isinstance(weight_set, FourBit) else (7, 1.2)
    wanted, stiffness = spread * torch.randn(count), 0.1 + torch.rand(count)
    every = torch.tensor(list(itertools.product(*map(options, wanted.tolist()))), dtype=torch.float64)
    every = every[(every == 0).sum(1) >= weight_set.sparsity * count]
    best = every[((every - wanted).square() @ stiffness).argmin()]
    assert torch.equal(choose(weight_set, wanted, stiffness, weight_set.most_nonzero(count)), best)


@pytest.mark.parametrize("weight_set", SETS, ids=repr)
@pytest.mark.parametrize(("groups", "inputs", "blocks", "size"), [(1, 5, 1, 5), (1, 64, 1, 64), (2, 43, 2, 24)])
def test_a_pass_gains_and_accounts_for_its_move(weight_set, groups, inputs, blocks, size):
    dense = [torch.block_diag(*(moment(size) for _ in range(blocks))) for _ in range(groups)]
    for matrix in dense:
        matrix[inputs:], matrix[:, inputs:] = 0, 0
        matrix.diagonal().add_(0.1)
    metric = torch.stack([m[n : n + size, n : n + size] for m in dense for n in range(0, blocks * size, size)])
    full = torch.stack(dense)[:, :inputs, :inputs]
    old, slope = project(weight_set, torch.randn(groups, 12, inputs))[0], 10 * torch.randn(groups, 12, inputs)
    before = old.clone(), slope.clone()
    new, left = improve(weight_set, old, slope, metric)
    move = new - old
    assert torch.equal(old, before[0]) and torch.equal(slope, before[1])
    assert torch.equal(weight_set.nearest(new), new)
    assert (new == 0).sum() >= weight_set.sparsity * new.numel()
    assert (move * slope).sum() - (move @ full * move).sum() / 2 > 0
    torch.testing.assert_close(left, slope - move @ full)


@pytest.mark.parametrize(
    ("least", "room", "price", "kept", "margin"),
    [(0, 2, 0, [0, -4, 0, 3], 4), (0, 4, 8, [0, -4, 2, 3], 2), (2, 4, 1e9, [0, -4, 0, 3], 4), (0, 0, 0, [0] * 4, 16)],
)
def test_a_turn_keeps_the_entries_that_gain_most(least, room, price, kept, margin):
    slope, quota = torch.tensor([1.0, -4, 2, 3]).view(1, 4, 1), Quota(least, room, torch.tensor(float(price)))
    new, found = take_turn(pt.Sparse(0.5), 0 * slope, slope, turn_of(torch.ones(1, 1, 1), 0, 1, 1), 1, quota)
    assert new.flatten().tolist() == kept and found == margin


def test_passes_converge_to_the_constrained_optimum_not_the_clipped_one():
    metric, slope = moment(16), 5 * torch.randn(1, 1, 16) + 10
    lower = torch.linalg.cholesky(metric)
    expected = torch.tensor(scipy.optimize.nnls(lower.T, torch.linalg.solve(lower, slope[0, 0]))[0])
    assert (torch.linalg.solve(metric, slope[0, 0]).clamp_min(0) - expected).norm() > 1
    codes = torch.zeros_like(slope)
    for _ in range(400):
        codes, slope = improve(pt.Box(0, math.inf), codes, slope, metric[None])
    torch.testing.assert_close(codes[0, 0], expected)


def test_later_entries_cancel_the_error_of_earlier_ones():
    metric, wanted = moment(64), 2 * torch.rand(1, 30, 64) - 1
    rounded = wanted.sign()
    solved, _ = improve(pt.Binary(), rounded, (wanted - rounded) @ metric, metric[None])
    errors = [((codes - wanted) @ metric * (codes - wanted)).sum() for codes in (solved, rounded)]
    assert errors[0] < errors[1] / 2


@pytest.mark.parametrize("weight_set", SETS, ids=repr)
def test_a_member_of_the_set_projects_to_itself(weight_set):
    codes = weight_set.nearest(5 * torch.randn(1, 6, 100) * (torch.rand(1, 6, 100) < 0.2))
    weights = codes * (torch.rand(1, 6, 1) + 0.1) if weight_set.scaled else codes
    found, scale = project(weight_set, weights)
    torch.testing.assert_close(found if scale is None else found * scale, weights)


@pytest.mark.parametrize("bits", [0, 1, 9, 3.5, "4"])
def test_impossible_numbers_of_bits(bits):
    with pytest.raises(ValueError, match="from 2 to 8"):
        pt.Integer(bits)


def test_pruning_empties_no_row_while_others_have_weights_to_spare():
    weights = torch.randn(1, 10, 20) * torch.logspace(-3, 0, 10)[:, None]
    codes, _ = project(pt.Sparse(0.9), weights)
    assert codes.count_nonzero() == 20 and codes.any(2).all()


@pytest.mark.parametrize(
    "make", [lambda: pt.Sparse(1), lambda: pt.Sparse(90), lambda: pt.Ternary(math.nan), lambda: pt.Box(1, 0)]
)
def test_impossible_sets(make):
    with pytest.raises(ValueError, match=r"sparsity|low"):
        make()
