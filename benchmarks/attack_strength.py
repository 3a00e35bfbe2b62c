"""Compares the default evaluation with the standard AutoAttack of pyautoattack, by robust count and CPU time."""

import argparse
import time

import pyautoattack

from benchmarks.helpers import reference_models
from certlight import L2, Linf, evaluate

THREATS = {"Linf": Linf, "L2": L2}


def count_robust_under_default_attacks(network, x, y, norm, eps):
    result = evaluate(network, [(x, y)], THREATS[norm](eps), certifiers=[])
    return round(result.attacked * len(x))


def count_robust_under_autoattack(network, x, y, norm, eps):
    attack = pyautoattack.AutoAttack(network, norm=norm, eps=eps, seed=0, device=x.device)
    x_adv = attack.run_standard_evaluation(x, y)[0]
    return int(reference_models.compute_robust_mask(network, x, y, x_adv).sum())


EVALUATIONS = {"default": count_robust_under_default_attacks, "autoattack": count_robust_under_autoattack}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    reference_models.add_arguments(parser, samples=500)
    parser.add_argument("--norm", choices=THREATS, default="Linf")
    parser.add_argument("--contenders", nargs="+", choices=EVALUATIONS, default=list(EVALUATIONS))
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    network, x, y = (value.to(options.device) for value in reference_models.load_network_and_data(options))
    for name in options.contenders:
        start_time = time.process_time()
        robust_count = EVALUATIONS[name](network, x, y, options.norm, options.eps)
        seconds = time.process_time() - start_time
        print(f"{name:12}{robust_count} of {len(x)} samples remain correct, in {seconds:.1f} s", flush=True)


if __name__ == "__main__":
    main()
