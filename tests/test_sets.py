"""The choice within each set, against enumeration."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from problems import FourBit

import pontryagin as pt
from pontryagin.maximisers.within_set import choose, contest, project

pytestmark = pytest.mark.usefixtures("float64")
SETS = [pt.Binary(), pt.Ternary(), pt.Ternary(0.7), pt.Sparse(0.6), pt.Box(0, math.inf), pt.Box(0.2, 0.9), FourBit()]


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


@pytest.mark.parametrize("room", [1, 7, 29])
def test_contests_add_up_to_one_soft_threshold(room):
    total, values, lost, price = torch.zeros(30), torch.zeros(30), torch.zeros(30), torch.zeros(())
    for _ in range(5):
        # Growth that keeps each sign, since a kept entry passes through zero without paying again.
        total += (growth := torch.rand(30) * torch.tensor([1, -1]).repeat(15))
        shift, kept, price = contest(wanted := values + lost + growth, (values != 0).double(), price, room)
        values, lost = (wanted + shift) * kept, (wanted + shift) * (1 - kept)
        torch.testing.assert_close(values, F.softshrink(total, total.abs().sort().values[-room - 1].item()))
        assert values.count_nonzero() == room


def test_tied_claims_do_not_overfill_the_room():
    _, kept, _ = contest(torch.tensor([2.0, 1, -1, 1]), torch.zeros(4), torch.zeros(()), 2)
    assert kept.tolist() == [1, 0, 0, 0]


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
