"""The samples that each evaluation stage decides and its time; optionally, CROWN and AutoAttack on all samples."""

import argparse
import time

from benchmarks.helpers import reference_models
from benchmarks.helpers.timing import get_peak_memory_mib
from certlight import Linf, evaluate, margin_bounds
from certlight.attacks import AutoAttack
from certlight.classifier import get_min_margin
from certlight.trainers.runtime.performance import tune_process


def report_evaluation(network, x, y, threat, budget_per_sample):
    """Print the result and the statistics of each stage, and return the duration in seconds."""
    start_time = time.perf_counter()
    result = evaluate(network, (x, y), threat, batch_size=500, budget_per_sample=budget_per_sample)
    duration = time.perf_counter() - start_time
    print(f"{result} in {duration:.1f} s; peak memory {get_peak_memory_mib():.0f} MiB")
    for name, statistics in result.stages.items():
        print(f"  {name:18}", ", ".join(f"{key} {value:.4g}" for key, value in statistics.items()), flush=True)
    return duration


def report_baselines(network, x, y, threat):
    """Print the accuracies of CROWN and AutoAttack on every sample, and return their total duration in seconds."""
    start_time = time.perf_counter()
    is_certified = get_min_margin(margin_bounds(network, x, y, threat, "crown"), y) > 0
    crown_duration = time.perf_counter() - start_time
    print(f"CROWN certifies {is_certified.float().mean():.4f} in {crown_duration:.1f} s")
    start_time = time.perf_counter()
    is_robust = reference_models.compute_robust_mask(network, x, y, AutoAttack()(network, x, y, threat))
    attack_duration = time.perf_counter() - start_time
    print(f"AutoAttack gives a robust accuracy of {is_robust.float().mean():.4f} in {attack_duration:.1f} s")
    return crown_duration + attack_duration


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    reference_models.add_arguments(parser, samples=100)
    parser.add_argument("--budget_per_sample", type=float)
    parser.add_argument("--against_everything", action="store_true", help="Also run CROWN and AutoAttack.")
    options = parser.parse_args()
    tune_process()
    network, x, y = reference_models.load_network_and_data(options)
    threat = Linf(options.eps)
    duration = report_evaluation(network, x, y, threat, options.budget_per_sample)
    if options.against_everything:
        baseline_duration = report_baselines(network, x, y, threat)
        print(f"The evaluation takes {duration / baseline_duration:.3f} of their time")


if __name__ == "__main__":
    main()
