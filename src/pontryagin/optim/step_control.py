"""How far and how boldly FastEMSA steps: a pure function of a few numbers. docs/methods.md defines each term."""

import math
from statistics import median_low
from typing import NamedTuple

_DAMPING = 0.75
_DAMPING_POWER = 0.6
_LATE_DAMPING, _LATE_DAMPING_POWER = 0.18, 0.35  # Larger in a precise fit, which light damping leaves rough
_RADIUS_POWER = 0.25
_FORGETTING_POWER = 0.17
_LEAST_FORGETTING = 0.1

_PRECISE = 0.01
_LEAST_PROGRESS = 1e-12
_LARGEST_LEAD = 2.0  # How far the energy's logarithm may run ahead of its median
_SLOW_RISE, _STEADY_RISE = 1.1, 10.0  # Of the progress, in one sampling

_OSCILLATING, _STEADY, _PUSHING = 0.3, 2.0, 4.0  # Agreements

_LEAST_TRUST = 2.0**-12
_HARM, _HARM_WITH_DERIVATIVES = math.log(3), math.log(27)
_FAST_RAMP, _RAMP, _RAMP_FROM = 3.0, 1.7, 1 / 16  # Of the trust, in one step, below and above the third
_STALLED = 0.1  # The least fall in the energy's logarithm that counts
_PATIENCE = 0.25  # Of the steps so far: an older run falls more slowly, and is given longer.
_HARM_CUT, _OSCILLATION_CUT, _REGROWTH = 0.25, 0.7, 1.1
_CURED, _TIME_TO_CURE = 0.3, 20  # The fall in the energy's logarithm after a cut, and the step from which it can show
_SCHEDULE_MEMORY = 8.0  # A run has a schedule until it is this many times as old as when `lr` last changed.
_SPIKE, _SIZE_AVERAGING = 2.0, 0.1  # Times the gradient's usual size, and the rate at which that follows it

_AVERAGING, _HARD_AVERAGING = 0.25, 0.3  # Of the moments, and of the hardest rows' energy, in one sampling
_FULL_BATCH = 64
_MEMORISING_ONSET = 250  # Steps until it is damped in full, for a layer with as many inputs as the batch has rows
_LONGEST_INTERVAL = 31  # A prime, so that a branch that runs on every second or third step is seen
_FEEDING_INTERVAL = 3


class Readings(NamedTuple):
    """What a sampled step shows. Energies are logarithms, so no scale of the loss can overflow them."""

    energy: float  # The last layer's mean squared costate
    raw_energy: float  # The same as the backward pass left it, before any unscaling or clipping
    agreement: float = 1.0  # The momentum's squared size, over what unrelated gradients would give it
    concentration: float = 0.0  # log E[e²]/E[e]² over the rows' energies e
    rows: int = _FULL_BATCH
    derivatives: bool = False  # Whether the loss holds input derivatives, whose energy grows with the network's slopes
    from_rows: bool = True  # If not, the energy is the gradient's
    lr: float | None = None


class Control(NamedTuple):
    """Plain numbers, saved as they are."""

    steps: int = 0
    next_sampling: int = 0
    from_rows: bool = True
    energies: tuple[float, ...] = ()
    row_counts: tuple[int, ...] = ()
    peak: float = -math.inf
    progress: float = 1.0
    hard_peak: float = -math.inf
    hard_level: float = 1.0
    first_energy: float = -math.inf
    first_raw_energy: float = -math.inf
    trust: float = 2 * _LEAST_TRUST
    starting: bool = True
    lowest_progress: float = 1.0
    fell_at: int = 0  # The step at which the progress last fell below that by enough to count
    cut: bool = False  # Whether the last sampling found harm
    lr: float | None = None
    lr_changed_at: int = 0
    usual_size: float = 0.0  # Of the gradient

    @property
    def sampling(self) -> bool:
        return self.steps >= self.next_sampling

    @property
    def rows(self) -> int:
        return median_low(self.row_counts) if self.row_counts else _FULL_BATCH

    @property
    def memorising(self) -> float:
        """From 0 to 1: how far the mean energy has fallen while that of the hardest rows has not."""
        return max(0.0, self.hard_level - self.progress) ** 2

    @property
    def left_to_do(self) -> float:
        return max(self.progress, self.memorising)

    @property
    def precise(self) -> bool:
        return self.left_to_do < _PRECISE

    @property
    def scheduled(self) -> bool:
        return self.steps < _SCHEDULE_MEMORY * self.lr_changed_at

    @property
    def damping(self) -> float:
        return max(_DAMPING * self.progress**_DAMPING_POWER, _LATE_DAMPING * self.progress**_LATE_DAMPING_POWER)

    @property
    def forgetting(self) -> float:
        return max(_LEAST_FORGETTING, self.left_to_do**_FORGETTING_POWER)

    def clipping(self, size: float) -> float:
        """What a gradient of this size is multiplied by, so that one spike does not steer many steps."""
        return min(1, _SPIKE * self.usual_size / size) if size and self.usual_size else 1

    def memorising_by(self, inputs: int) -> float:
        """It takes a while to do harm, and less for a layer with many inputs beside the batch's rows."""
        return self.memorising * min(1, self.steps * inputs / (_MEMORISING_ONSET * self.rows)) ** 2

    def share_of_batch(self, rows: int | None) -> float:
        """What a batch counts for: less than 1 if it is much smaller than usual, as an epoch's last can be."""
        return rows / self.rows if rows and self.row_counts and 2 * rows < self.rows else 1.0


class Stride(NamedTuple):
    """What the rules need for one step."""

    radius: float  # In units of `lr`
    damping: float
    forgetting: float  # The power to which a group's `momentum` is raised
    clipping: float
    decaying: float  # What `weight_decay` is multiplied by, so that each batch of a pool has its full effect
    averaging: float  # The rate for this step's rows
    sampled: bool  # Whether readings were taken and the reaches set for this step
    feeding: bool  # Whether gradients feed the moments, though the step is not sampled
    pushing: bool  # Whether the gradient has kept its direction for long
    control: Control  # As the readings left it


def _rebased(state: Control, readings: Readings) -> Control:
    """Energies from rows and from gradients differ by an unknown factor. Keep the progress, and drop the rest."""
    peak = readings.energy - math.log(state.progress) if state.energies else -math.inf
    firsts = {"first_energy": peak, "first_raw_energy": peak + readings.raw_energy - readings.energy}
    return state._replace(from_rows=readings.from_rows, energies=(), cut=False, peak=peak, hard_peak=peak, **firsts)  # type: ignore[arg-type]


def _with_trust(state: Control, readings: Readings) -> Control:
    # Clipping can raise the one energy and a loss scaler the other; real harm raises both.
    rise = min(readings.energy - state.first_energy, readings.raw_energy - state.first_raw_energy)
    # A likelihood's energy rises as its variances shrink, and no shorter step brings it back.
    uncured = state.cut and state.steps > _TIME_TO_CURE and readings.energy > state.energies[-1] - _CURED
    too_short = state.steps < 2 or state.trust <= _LEAST_TRUST
    if rise > 0 and (too_short or uncured or (readings.agreement > _STEADY and readings.derivatives)):
        # The higher energy is then the data's or the loss's own, and becomes the level to judge harm by.
        rise = 0.0
        state = state._replace(
            first_energy=max(state.first_energy, readings.energy),
            first_raw_energy=max(state.first_raw_energy, readings.raw_energy),
            starting=state.starting or too_short,
        )
    harm = _HARM_WITH_DERIVATIVES if readings.derivatives else _HARM
    if rise > harm and readings.energy > max(state.energies, default=-math.inf):
        factor = _HARM_CUT
    elif uncured:
        factor = 1 / _HARM_CUT
    elif state.starting:
        factor = 1
    elif readings.agreement < _OSCILLATING:
        stalled = readings.energy > min(state.energies, default=math.inf) - _STALLED
        overdue = state.steps - state.fell_at > _PATIENCE * state.steps
        # A schedule can wait out noise, but steps that are too long for an equation saturate its network for good.
        may_wait = state.scheduled and not (readings.derivatives and readings.from_rows)
        factor = _OSCILLATION_CUT if stalled and overdue and state.progress > _PRECISE and not may_wait else 1
    else:
        factor = _REGROWTH
    trust = min(1.0, max(_LEAST_TRUST, state.trust * factor))
    return state._replace(trust=trust, starting=state.starting and factor >= 1, cut=factor == _HARM_CUT)


def _with_progress(state: Control, readings: Readings) -> Control:
    energies = (*state.energies[-2:], readings.energy)
    level = median_low(energies)  # One wild batch changes nothing.
    peak = max(state.peak, level) if len(energies) > 1 or state.steps else state.peak
    level = min(level, max(readings.energy, level - _LARGEST_LEAD))
    # Overshooting raises the energy, and a radius that followed it up would overshoot further.
    ceiling = state.progress * (_STEADY_RISE if readings.agreement > _STEADY else _SLOW_RISE)
    progress = min(ceiling, max(_LEAST_PROGRESS, math.exp(min(0.0, level - peak))))
    if progress < state.lowest_progress * math.exp(-_STALLED):
        state = state._replace(lowest_progress=progress, fell_at=state.steps)
    hardest = min(readings.energy, max(level, peak)) + readings.concentration
    hard_peak = max(state.hard_peak, hardest) if state.steps else state.hard_peak
    hard_level = state.hard_level + _HARD_AVERAGING * (math.exp(min(0.0, hardest - hard_peak)) - state.hard_level)
    return state._replace(energies=energies, peak=peak, progress=progress, hard_peak=hard_peak, hard_level=hard_level)


def _informed(state: Control, readings: Readings) -> Control:
    if readings.from_rows != state.from_rows:
        state = _rebased(state, readings)
    changed_at = state.lr_changed_at if state.lr in (None, readings.lr) else state.steps
    state = state._replace(row_counts=(*state.row_counts[-2:], readings.rows), lr=readings.lr, lr_changed_at=changed_at)
    return _with_progress(_with_trust(state, readings), readings) if state.share_of_batch(readings.rows) == 1 else state


def _advanced(state: Control, size: float, sample_next: bool) -> Control:
    interval = 1 if state.starting else min(_LONGEST_INTERVAL, 1 + state.steps // 4)
    trust = (
        min(1.0, state.trust * (_FAST_RAMP if state.trust < _RAMP_FROM else _RAMP)) if state.starting else state.trust
    )
    planned = state.steps + interval if state.sampling else state.next_sampling
    usual = state.usual_size or size
    return state._replace(
        steps=state.steps + 1,
        next_sampling=state.steps + 1 if sample_next else planned,
        trust=trust,
        starting=state.starting and trust < 1,
        usual_size=usual + _SIZE_AVERAGING * (size - usual) if size else usual,
    )


def steer(
    state: Control, readings: Readings | None, size: float = 0.0, batches: int = 1, sample_next: bool = False
) -> tuple[Control, Stride]:
    """The state after a step, and that step's stride. Readings come on the steps where `state.sampling` is set.

    `size` is that of the gradient, which is the mean of so many `batches`.
    """
    if readings and math.isfinite(readings.energy + readings.raw_energy):
        state = _informed(state, readings)
    batch = min(1, state.rows / _FULL_BATCH)
    stride = Stride(
        radius=state.trust * state.progress**_RADIUS_POWER * (batch * batches) ** 0.5,
        damping=state.damping,
        forgetting=state.forgetting,
        clipping=state.clipping(size),
        decaying=batches**0.5,
        averaging=_AVERAGING * batch,
        sampled=readings is not None,
        feeding=not state.sampling and state.steps % _FEEDING_INTERVAL == 0,
        pushing=readings is not None and readings.agreement > _PUSHING,
        control=state,
    )
    return _advanced(state, size * stride.clipping, sample_next), stride
