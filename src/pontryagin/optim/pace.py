"""How far and how boldly FastEMSA steps, read from the energy of the last layer's costates."""

import math
from dataclasses import dataclass, field
from statistics import median_low

MIN_DAMPING = 1e-6
FULL_BATCH = 128
MIN_TRUST = 2.0**-8
_ALARM = math.log(3)
EXPONENT = 0.25
INTERVAL = 8
RAMP = 8
RATE = 0.2
DA=1.
DG=1.
NS=5
PA=1.
PG=1.
ROWN=0


@dataclass
class Pace:
    """Energies are logarithms, so no loss scale can overflow them. All fields are plain numbers, saved as they are."""

    steps: int = 0
    next_sampling: int = 0
    energies: list[float] = field(default_factory=list)
    row_counts: list[int] = field(default_factory=list)
    peak: float = -math.inf
    damping: float = 1.0
    trust: float = 2 * MIN_TRUST
    alarmed: bool = False
    first_energy: float = -math.inf
    first_raw_energy: float = -math.inf

    @property
    def sampling(self) -> bool:
        return self.steps >= self.next_sampling

    @property
    def radius(self) -> float:
        """The trust radius in units of `lr`. A step has this length whatever the gradient's size."""
        rows = median_low(self.row_counts) if self.row_counts else FULL_BATCH
        return self.trust * self.damping**EXPONENT * math.sqrt(min(1, rows / FULL_BATCH))

    @staticmethod
    def averaging_rate(rows: float) -> float:
        return RATE * min(1, rows / FULL_BATCH)

    def observe(self, energy: float, raw_energy: float, rows: int, derivatives: bool) -> None:
        """Take in a sampling. `raw_energy` is as the backward pass left it, before any unscaling or clipping."""
        if not math.isfinite(energy + raw_energy):
            return
        self.energies = [*self.energies[-2:], energy]
        self.row_counts = [*self.row_counts[-2:], rows]
        level = median_low(self.energies)
        self.peak = max(self.peak, level)
        self.damping = max(MIN_DAMPING, math.exp(level - self.peak))
        if 2 * rows >= median_low(self.row_counts):
            self._guard_start(energy, raw_energy, _ALARM * (3 if derivatives else 1))

    def _guard_start(self, energy: float, raw_energy: float, margin: float) -> None:
        """Shorten steps that leave the model much worse than it started, which only a trained model shows."""
        # Clipping can raise the one energy and a loss scaler the other; real damage raises both.
        worse = min(energy - self.first_energy, raw_energy - self.first_raw_energy) > margin
        # While steps are too short to do harm, a higher energy is the data's or the loss's own.
        if self.steps < 2 or (worse and self.trust < 2 * MIN_TRUST):
            self.alarmed = False
            self.first_energy = max(self.first_energy, energy)
            self.first_raw_energy = max(self.first_raw_energy, raw_energy)
        elif worse:
            self.alarmed = True
            self.trust = max(MIN_TRUST, self.trust / 4)

    def advance(self) -> None:
        if self.sampling:
            self.next_sampling = self.steps + min(INTERVAL, 1 + self.steps // RAMP)
        self.trust = min(1.0, self.trust * (1.03 if self.alarmed else 2))
        self.steps += 1
