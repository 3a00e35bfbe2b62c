"""The schedule of the training radius."""

from dataclasses import dataclass

from certlight.losses.ibp import compute_smooth_ramp
from certlight.utils.validation import validate_fraction, validate_parameter


@dataclass(frozen=True)
class RadiusRamp:
    """Increases the training radius from 0 to its full value.

    Args:
        warmup: The fraction of the run at radius 0.
        duration: The fraction of the run over which the radius then increases.
        is_smooth: Start with the quartic of `compute_smooth_ramp`, instead of increasing linearly.
    """

    warmup: float = 0.0
    duration: float = 0.0
    is_smooth: bool = True

    def __post_init__(self) -> None:
        validate_fraction("objective.warmup", self.warmup)
        validate_fraction("objective.ramp", self.duration)
        validate_parameter("objective.warmup + objective.ramp", self.end, self.end <= 1, "<= 1")

    @property
    def end(self) -> float:
        """The fraction of the run after which the radius has its full value."""
        return self.warmup + self.duration

    def get_eps_fraction(self, progress: float) -> float:
        """Return the fraction of the full radius once the fraction `progress` of the run is done."""
        if not self.duration:
            return float(progress >= self.warmup)
        ramp_progress = (progress - self.warmup) / self.duration
        return compute_smooth_ramp(ramp_progress) if self.is_smooth else min(max(ramp_progress, 0.0), 1.0)
