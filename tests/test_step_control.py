"""The step control, driven by lists of numbers and no model."""

import math
import random
from itertools import pairwise

import pytest

from pontryagin.optim.step_control import Control, Readings, steer

NOISY, STEADY, OSCILLATING = 1.0, 10.0, 0.05  # Agreements


def drive(energies, state=None, **others):
    """Takes steps until each energy has been read at a sampling. Gives the state, and those steps' strides."""
    state, strides = state or Control(), []
    for energy in energies:
        while not state.sampling:
            state, _ = steer(state, None)
        readings = {"energy": math.log(energy), "raw_energy": math.log(energy), "rows": 256} | others
        state, stride = steer(state, Readings(**readings))
        strides.append(stride)
    return state, strides


@pytest.fixture
def running():
    return drive([1] * 12)[0]


def test_the_radius_starts_tiny_and_is_whole_within_ten_steps():
    radii = [stride.radius for stride in drive([1] * 11)[1]]
    assert radii[0] < 1e-3
    assert all(1 <= later / earlier <= 3.001 for earlier, later in pairwise(radii))
    assert radii[8] < radii[10] == 1


def test_samplings_thin_out_to_one_in_31_steps_and_feeding_fills_the_gaps():
    state, sampled, fed = Control(), [], []
    for step in range(400):
        sampled += [step] * state.sampling
        state, stride = steer(state, Readings(0, 0) if state.sampling else None)
        fed += [step] * stride.feeding
    assert sampled[:9] == list(range(9))
    assert sampled[-1] - sampled[-2] == 31
    assert fed == [step for step in range(0, 400, 3) if step not in sampled]


@pytest.mark.parametrize("progress", [2e-2, 5e-3, 1e-4])
def test_radius_damping_and_momentum_follow_the_progress(progress, running):
    stride = drive([progress] * 40, running)[1][-1]
    assert stride.radius == pytest.approx(progress**0.25)
    assert stride.damping == pytest.approx(max(0.75 * progress**0.6, 0.18 * progress**0.35))
    assert stride.forgetting == pytest.approx(progress**0.17)
    assert stride.control.precise == (progress < 0.01)


def test_a_vanishing_energy_leaves_a_step_some_damping_and_some_forgetting(running):
    stride = drive([1e-300] * 60, running)[1][-1]
    assert (stride.radius, stride.damping, stride.forgetting) == pytest.approx((1e-3, 0.18 * 1e-12**0.35, 0.1))


@pytest.mark.parametrize("seed", range(5))
def test_the_scale_of_the_energies_has_no_effect(seed):
    draw = random.Random(seed)
    energies = [math.exp(draw.gauss(-0.2 * sampling, 1)) for sampling in range(60)]
    plain, scaled = (drive([scale * energy for energy in energies])[1] for scale in (1, 1e30))
    assert [stride.radius for stride in scaled] == pytest.approx([stride.radius for stride in plain])
    assert all(0 < stride.radius <= 1 and 0 < stride.damping < 1 for stride in plain)


@pytest.mark.parametrize("at", [0, 14])
def test_one_wild_batch_does_not_set_the_peak(at):
    energies = [1e12 if sampling == at else 1 for sampling in range(40)]
    assert drive(energies)[1][-1].radius == pytest.approx(1)


def test_one_easy_batch_lowers_the_progress_only_a_little(running):
    assert drive([1e-12], running)[0].progress == pytest.approx(math.exp(-2))


@pytest.mark.parametrize(("agreement", "rise"), [(NOISY, 1.1), (STEADY, 10)])
def test_progress_is_given_back_quickly_only_while_gradients_agree(agreement, rise, running):
    state = drive([1e-6] * 4 + [1e-2], running)[0]
    assert drive([1e-2], state, agreement=agreement)[0].progress == pytest.approx(rise * state.progress)


def test_harm_cuts_the_trust_once_and_it_regrows(running):
    assert drive([2.9], running)[0].trust == 1
    trusts = [stride.control.trust for stride in drive([3.1, 2.2, 2, 1], running)[1]]
    assert trusts == pytest.approx([0.25 * 1.1**sampling for sampling in range(4)])


def test_a_rise_from_a_loss_scaler_or_from_clipping_is_no_harm(running):
    assert drive([1], running, raw_energy=20.0)[0].trust == drive([1e6], running, raw_energy=0.0)[0].trust == 1


def test_a_loss_of_derivatives_may_rise_further_and_without_limit_while_gradients_agree(running):
    assert drive([26], running, derivatives=True)[0].trust == 1
    assert drive([28], running, derivatives=True)[0].trust == 0.25
    assert drive([1e2, 1e4], running, derivatives=True, agreement=STEADY)[0].trust == 1


def test_a_cut_that_does_not_bring_the_energy_down_is_undone(running):
    trusts = [stride.control.trust for stride in drive([1, 1, 4, 5, 6, 7, 20], running)[1]]
    assert trusts == [1, 1, 0.25, 1, 1, 1, 0.25]


def test_an_energy_that_rises_however_short_the_first_steps_becomes_the_new_start():
    strides = drive([1] * 3 + [4.0**sampling for sampling in range(1, 5)] + [4.0**4] * 12)[1]
    assert min(stride.control.trust for stride in strides) == 2.0**-12
    assert strides[-1].control.trust == 1


def test_oscillation_cuts_the_trust_only_while_it_stops_progress(running):
    assert drive([0.95], running, agreement=OSCILLATING)[0].trust == pytest.approx(0.7)
    assert drive([0.85, 0.7], running, agreement=OSCILLATING)[0].trust == 1
    precise = drive([1e-3] * 20, running)[0]
    assert drive([1e-3] * 5, precise, agreement=OSCILLATING)[0].trust == 1


def test_oscillation_is_left_to_a_schedule_until_the_rate_has_long_been_the_same(running):
    warmed, _ = drive([1], drive([1], running, lr=0.01)[0], lr=0.02)
    strides = drive([1] * 20, warmed, agreement=OSCILLATING, lr=0.02)[1]
    first_cut = next(stride.control.steps for stride in strides if stride.control.trust < 1)
    assert 0 <= first_cut - 8 * warmed.lr_changed_at < 31


@pytest.mark.parametrize(("derivatives", "from_rows"), [(False, True), (True, True), (True, False)])
def test_an_oscillating_equation_is_not_left_to_its_schedule(derivatives, from_rows):
    """Without rows, a loss with derivatives is only a guess."""
    state, _ = drive([1] * 12, from_rows=from_rows)
    for sampling in range(20):
        readings = {"lr": 1 / (1 + sampling), "derivatives": derivatives, "from_rows": from_rows}
        state, _ = drive([1], state, agreement=OSCILLATING, **readings)
    assert (state.trust < 0.5) == (derivatives and from_rows)


def test_a_spike_counts_as_twice_the_usual_gradient_and_a_lasting_rise_soon_counts_in_full():
    state, counted = Control(), []
    for size in [3, 3, 0, 3e9, 3] + [300] * 60:
        state, stride = steer(state, None, size)
        counted.append(size * stride.clipping)
    assert counted[:5] == pytest.approx([3, 3, 0, 6, 3])
    assert counted[10] < counted[-1] == 300


def test_pooled_batches_go_as_far_as_their_noise_would_have_in_single_steps(running):
    assert steer(running, None, batches=4)[1].radius == pytest.approx(2 * steer(running, None)[1].radius)


def test_an_old_run_that_still_falls_slowly_keeps_its_trust_until_it_stops(running):
    old = drive([0.5] * 30, running)[0]
    falling, _ = drive([0.4 * 0.96**sampling for sampling in range(3)], old)
    falling, strides = drive([0.4 * 0.96**sampling for sampling in range(3, 20)], falling, agreement=OSCILLATING)
    assert {stride.control.trust for stride in strides} == {1}
    trusts = [stride.control.trust for stride in drive([0.18] * 20, falling, agreement=OSCILLATING)[1]]
    assert trusts[8] == 1 and trusts[-1] < 0.2


def test_memorising_is_a_fall_in_the_mean_energy_that_the_hardest_rows_do_not_share(running):
    smooth, memorised = (drive([0.01] * 30, running, concentration=c)[0] for c in (0, math.log(100)))
    assert smooth.memorising < 1e-6
    assert memorised.memorising == pytest.approx(0.99**2)
    assert memorised.forgetting > 0.99
    early = memorised._replace(steps=125)
    assert early.memorising_by(inputs=256) == pytest.approx(0.99**2 / 4)
    assert early.memorising_by(inputs=1024) == pytest.approx(0.99**2)


def test_small_batches_take_shorter_steps_and_average_for_longer():
    small, full = (drive([1] * 12, rows=rows)[1][-1] for rows in (16, 64))
    assert (small.radius, small.averaging, full.radius, full.averaging) == pytest.approx((0.5, 0.0625, 1, 0.25))


def test_a_short_last_batch_takes_its_share_and_gives_no_reading(running):
    assert (running.share_of_batch(8), running.share_of_batch(128)) == (8 / 256, 1)
    after = drive([1e6], running, rows=1)[0]
    assert (after.trust, after.energies) == (1, running.energies)


def test_a_change_from_gradients_to_rows_keeps_the_progress():
    state = drive([1] * 12 + [1e-2] * 5, from_rows=False)[0]
    after = drive([1e9] * 5, state)[0]
    assert (after.progress, after.trust) == pytest.approx((1e-2, 1))


def test_readings_that_are_not_finite_are_ignored(running):
    due = running._replace(next_sampling=0)
    assert steer(due, Readings(math.nan, 0))[0] == steer(due, Readings(-math.inf, 0))[0] == steer(due, None)[0]
