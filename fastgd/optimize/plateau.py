"""Plateau detection for a loss with no known optimum."""

import math
from typing import NamedTuple

# Fraction of the total decrease. Slow but steady progress exceeds it at each check.
_MAX_PLATEAU_FRACTION = 0.03
# Fraction of the decrease since the first check, for a loss that tends to zero.
_LOSS_FLOOR_FRACTION = 1e-2
_MAX_STRICT_INTERVALS = 3  # How far a strict check's relative tolerance grows with its length.
_STALL_LIMIT = 7
_ROLLBACK_FRACTION = 0.5  # A check that loses this fraction of the total decrease is rolled back.


class PlateauDetector(NamedTuple):
    """Tracks the exact objective at checks, whose epochs grow by an eighth each time."""

    initial_value: float
    best_value: float
    first_check_value: float = math.nan
    epoch: int = 0  # The epoch of the last check.
    stall_count: int = 0  # Consecutive checks with too small a decrease.
    rate: float = 0.0  # The automatic learning rate.

    def get_next_check_epoch(self, check_interval: int) -> int:
        """Return the next check's epoch. The tolerance applies per `check_interval` epochs."""
        return self.epoch + max(check_interval, self.epoch // 8)

    @property
    def rollback_limit(self) -> float:
        decrease = self.initial_value - self.best_value
        return self.best_value + _ROLLBACK_FRACTION * max(decrease, abs(self.best_value))

    def needs_rollback(self, value: float) -> bool:
        return not value <= self.rollback_limit

    def record_check(
        self, epoch: int, value: float, check_interval: int, tol: float, *, is_strict: bool = False
    ) -> PlateauDetector:
        """`is_strict` suits a fixed rate, whose slow progress may last for many checks."""
        best_value = min(self.best_value, value)
        decrease = self.best_value - best_value
        first_check_value = (
            best_value if math.isnan(self.first_check_value) else self.first_check_value
        )
        interval_count = (epoch - self.epoch) / check_interval
        tolerance = tol * (
            abs(best_value) * min(interval_count, _MAX_STRICT_INTERVALS if is_strict else math.inf)
            + _LOSS_FLOOR_FRACTION * (first_check_value - best_value) * interval_count
        )
        is_flat = decrease <= min(
            tolerance, _MAX_PLATEAU_FRACTION * (self.initial_value - best_value)
        )
        # The averaged weights need two checks to show the effect of a lower rate.
        rate_divisor = (
            4 if self.needs_rollback(value) else 2 if is_flat and self.stall_count % 2 == 0 else 1
        )
        stall_count = self.stall_count + 1 if is_flat else 0
        return PlateauDetector(
            self.initial_value,
            best_value,
            first_check_value,
            epoch,
            stall_count,
            self.rate / rate_divisor,
        )

    @property
    def is_reached(self) -> bool:
        return self.stall_count >= _STALL_LIMIT
