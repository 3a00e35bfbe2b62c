"""The published gradient attacks. Each accepts every option of `GradientAttack`, so they can be combined."""

import math
from dataclasses import dataclass

from certlight.attacks.gradient import GradientAttack


@dataclass
class FGSM(GradientAttack):
    """One step of the full radius (Goodfellow et al. 2015, arXiv 1412.6572)."""

    name = "fgsm"
    steps: int = 1


@dataclass
class RFGSM(FGSM):
    """A random step, then FGSM with the rest of the radius (Tramer et al. 2018, arXiv 1705.07204)."""

    name = "r-fgsm"
    noise: float = 0.5


@dataclass
class StepLL(FGSM):
    """One step toward the least likely class (Kurakin et al. 2017, arXiv 1611.01236)."""

    name = "step-ll"
    least_likely: bool = True


@dataclass
class IFGSM(GradientAttack):
    """Several small steps from the clean input (Kurakin et al. 2017, arXiv 1607.02533)."""

    name = "i-fgsm"


@dataclass
class PGD(GradientAttack):
    """Projected gradient descent from a random start (Madry et al. 2018, arXiv 1706.06083).

    By default the step size decays from the radius to 0 along a half cosine, which needs no tuning.
    """

    name = "pgd"
    steps: int = 40
    random_start: bool = True
    early_stop: bool = True

    def get_step_size(self, step: int, eps: float) -> float:
        return self.step_size or eps * (1 + math.cos(math.pi * step / self.steps)) / 2


@dataclass
class MIFGSM(GradientAttack):
    """I-FGSM with momentum (Dong et al. 2018, arXiv 1710.06081)."""

    name = "mi-fgsm"
    momentum: float = 1.0


@dataclass
class NIFGSM(MIFGSM):
    """MI-FGSM with Nesterov's look-ahead (Lin et al. 2020, arXiv 1908.06281)."""

    name = "ni-fgsm"
    nesterov: bool = True


@dataclass
class DIM(MIFGSM):
    """MI-FGSM on diverse inputs (Xie et al. 2019, arXiv 1803.06978)."""

    name = "dim"
    diversity: float = 0.5


@dataclass
class TIM(MIFGSM):
    """MI-FGSM on a smoothed gradient (Dong et al. 2019, arXiv 1904.02884)."""

    name = "tim"
    smoothing: int = 7


@dataclass
class SIM(MIFGSM):
    """MI-FGSM on scaled copies (Lin et al. 2020, arXiv 1908.06281)."""

    name = "sim"
    scales: int = 5


@dataclass
class SINIFGSM(NIFGSM):
    """NI-FGSM on scaled copies."""

    name = "si-ni-fgsm"
    scales: int = 5


@dataclass
class SINITIDIM(SINIFGSM):
    """SI-NI-FGSM with the gradient filter of TIM and the input transform of DIM."""

    name = "si-ni-ti-dim"
    diversity: float = 0.5
    smoothing: int = 7
