"""Confidence bounds on a binomial proportion."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray


def compute_clopper_pearson_bound(
    success_count: ArrayLike, trial_count: int, alpha: float, side: Literal["lower", "upper"] = "lower"
) -> NDArray[np.float64]:
    """Return the exact one-sided confidence bound on a success probability (Clopper and Pearson, 1934).

    The bound is on the wrong side of the true probability with probability at most `alpha`. The two-sided 95% interval
    consists of both bounds at `alpha=0.025`. The result has the shape of `success_count`.
    """
    from scipy.special import betaincinv  # slow to import

    successes = np.asarray(success_count, dtype=np.float64)
    failures = trial_count - successes
    if side == "lower":
        return np.where(successes > 0, betaincinv(np.maximum(successes, 1), failures + 1, alpha), 0.0)
    return np.where(failures > 0, betaincinv(successes + 1, np.maximum(failures, 1), 1 - alpha), 1.0)
