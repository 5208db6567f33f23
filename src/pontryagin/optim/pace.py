"""How far and how boldly FastEMSA steps, read from the energy of the last layer's costates."""

import math
from dataclasses import dataclass, field
from statistics import median_low

MIN_DAMPING = 1e-6
_FULL_BATCH = 128
_MIN_TRUST = 2.0**-12
_LONGEST_INTERVAL = 16
_LARGEST_LEAD = 2.0
_ALARM = math.log(3)
_OVERSHOOTING = (
    1.0  # With momentum 0.9, persistence is 0.3 for alternating gradients, 5 for noise, 100 for steady ones.
)
_STEADY = 10.0
_ONSET = 150  # Steps until memorising counts in full, for a layer with as many inputs as the batch has rows
_HARD_RATE = 0.3


@dataclass
class Pace:
    """Energies are logarithms, so no loss scale can overflow them. All fields are plain numbers, saved as they are."""

    steps: int = 0
    next_sampling: int = 0
    energies: list[float] = field(default_factory=list)
    row_counts: list[int] = field(default_factory=list)
    peak: float = -math.inf
    damping: float = 1.0
    trust: float = 2 * _MIN_TRUST
    starting: bool = True
    first_energy: float = -math.inf
    first_raw_energy: float = -math.inf
    hard_peak: float = -math.inf
    hard_level: float = 1.0  # The hardest rows' energy over its peak

    @property
    def sampling(self) -> bool:
        return self.steps >= self.next_sampling

    @property
    def rows(self) -> int:
        return median_low(self.row_counts) if self.row_counts else _FULL_BATCH

    @property
    def radius(self) -> float:
        """The trust radius in units of `lr`. A step has this length whatever the gradient's size."""
        return self.trust * self.damping**0.25 * math.sqrt(min(1, self.rows / _FULL_BATCH))

    def memorising(self, inputs: int) -> float:
        """From 0 to 1: how far the mean energy has fallen while that of the hardest rows has not.

        A few rows then carry the gradient, and a lightly damped step fits them by directions that no other row uses.
        That takes a while to do harm, and less for a layer with many inputs beside the batch's rows.
        """
        return (max(0.0, self.hard_level - self.damping) * min(1, self.steps * inputs / (_ONSET * self.rows))) ** 2

    def observe_hardest(self, energy: float) -> None:
        """Take in the logarithm of the energy-weighted mean of the rows' energies."""
        if math.isfinite(energy):
            self.hard_peak = max(self.hard_peak, energy)
            self.hard_level += _HARD_RATE * (math.exp(energy - self.hard_peak) - self.hard_level)

    def share_of_batch(self, rows: int | None) -> float:
        """What a batch counts for: less than 1 if it is much smaller than usual, as an epoch's last can be."""
        usual = median_low(self.row_counts) if self.row_counts else 0
        return rows / usual if rows and 2 * rows < usual else 1.0

    @staticmethod
    def averaging_rate(rows: float) -> float:
        return 0.3 * min(1, rows / _FULL_BATCH)

    def observe(self, energy: float, raw_energy: float, rows: int, persistence: float, derivatives: bool) -> None:
        """Take in a sampling.

        Args:
            energy: The logarithm of the last layer's mean squared costate.
            raw_energy: The same as the backward pass left it, before any unscaling or clipping.
            rows: The rows in the batch at the last layer.
            persistence: The squared size of the momentum over that of the gradient.
            derivatives: Whether the loss holds input derivatives. The energy then grows with the network's own slopes.
        """
        if not math.isfinite(energy + raw_energy):
            return
        self.row_counts = [*self.row_counts[-2:], rows]
        if self.share_of_batch(rows) < 1:
            return
        stalled = bool(self.energies) and energy > min(self.energies) - 0.1
        self.energies = [*self.energies[-2:], energy]
        level = median_low(self.energies)
        self.peak = max(self.peak, level)
        # The median lags a falling energy by a sampling, so follow the latest one down, within limits.
        level = min(level, max(energy, level - _LARGEST_LEAD))
        # Overshooting raises the energy, and a radius that followed it up would overshoot further.
        ceiling = self.damping * (10 if persistence > _STEADY else 1.1)
        self.damping = min(ceiling, max(MIN_DAMPING, math.exp(level - self.peak)))
        # Clipping can raise the one energy and a loss scaler the other; real damage raises both.
        damage = min(energy - self.first_energy, raw_energy - self.first_raw_energy) / (3 if derivatives else 1)
        if self.steps < 2 or (damage > _ALARM and self.trust <= _MIN_TRUST):
            # While steps are too short to do harm, a higher energy is the data's or the loss's own.
            self.first_energy = max(self.first_energy, energy)
            self.first_raw_energy = max(self.first_raw_energy, raw_energy)
            self.starting = True
        elif damage > _ALARM:  # Only a model that was already well trained gets much worse than it started.
            self._scale_trust(0.25)
        elif self.starting:
            self.trust = min(1.0, self.trust * (2 if damage < _ALARM / 8 else 1))
        elif stalled and persistence < _OVERSHOOTING:
            self._scale_trust(0.7)
        elif math.isnan(persistence):  # With no momentum to judge by, a cut must not last for ever.
            self._scale_trust(2)
        elif persistence > 2 * _OVERSHOOTING:
            self._scale_trust(1.5 if persistence > _STEADY else 1.1)

    def _scale_trust(self, factor: float) -> None:
        self.trust, self.starting = min(1.0, max(_MIN_TRUST, self.trust * factor)), False

    def advance(self) -> None:
        if self.sampling:
            self.next_sampling = self.steps + (1 if self.starting else min(_LONGEST_INTERVAL, 1 + self.steps // 4))
        if self.starting:
            self.trust = min(1.0, 2 * self.trust)
            self.starting = self.trust < 1
        self.steps += 1
