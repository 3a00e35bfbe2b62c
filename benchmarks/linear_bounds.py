"""CROWN and alpha-CROWN compared with auto_LiRPA, on a network's correctly classified test images.

certlight is timed twice: as a certifier, which stops tightening a margin once it is positive, and through
`margin_bounds`, which tightens all margins, as auto_LiRPA does.
"""

import argparse
import time
import warnings
from functools import partial

import torch

from benchmarks.helpers import reference_models
from benchmarks.helpers.auto_lirpa_baseline import AutoLirpaBounds
from certlight import Linf, evaluate, margin_bounds
from certlight.classifier import get_min_margin
from certlight.trainers.runtime.performance import tune_process

CERTIFIER_NAMES = {"crown": ["ibp", "crown"], "alpha-crown": ["ibp", "crown", "alpha-crown"]}


def report_timing(name, count_certified, sample_count):
    start_time = time.perf_counter()
    certified_count = int(count_certified())
    milliseconds = 1000 * (time.perf_counter() - start_time) / sample_count
    print(f"{name:46}{milliseconds:10.1f} ms per image   certifies {certified_count} of {sample_count}", flush=True)


def count_with_evaluate(network, x, y, eps, method):
    result = evaluate(network, [(x, y)], Linf(eps), attacks=[], certifiers=CERTIFIER_NAMES[method], audit=0)
    return result.verdicts.count("certified")


@torch.no_grad()
def count_with_margin_bounds(network, x, y, eps, method):
    return (get_min_margin(margin_bounds(network, x, y, Linf(eps), method), y) > 0).sum()


def count_with_auto_lirpa(peer, batches, eps, method):
    with torch.set_grad_enabled(method == "alpha-crown"):
        return sum((peer.compute_margins(x, y, eps, method).amin(1) > 0).sum() for x, y in batches)


def compare_implementations(network, x, y, method, options):
    arguments = (network, x, y, options.eps, method)
    report_timing(f"{method}, certlight's certifier", partial(count_with_evaluate, *arguments), len(x))
    report_timing(f"{method}, certlight's margin_bounds", partial(count_with_margin_bounds, *arguments), len(x))
    batches = list(zip(x.split(options.batch), y.split(options.batch), strict=True))
    for mode in options.modes:
        peer = AutoLirpaBounds(network, x, conv_mode=mode)
        count_certified = partial(count_with_auto_lirpa, peer, batches, options.eps, method)
        try:
            report_timing(f"{method}, auto_LiRPA, {mode}, batches of {options.batch}", count_certified, len(x))
        except (RuntimeError, AssertionError, NotImplementedError) as error:
            print(f"{method}, auto_LiRPA, {mode}: fails ({str(error)[:80]})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    reference_models.add_arguments(parser, samples=100)
    parser.add_argument("--alpha_samples", type=int, default=10)
    parser.add_argument("--modes", nargs="+", default=["patches", "matrix"])
    parser.add_argument("--batch", type=int, default=10, help="The batch size of auto_LiRPA.")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    tune_process()
    network, x, y = reference_models.load_network_and_data(options)
    is_correct = network(x).argmax(1) == y
    x = x[is_correct]
    y = y[is_correct]
    margin_bounds(network, x[:1], y[:1], Linf(options.eps), "crown")  # the first call loads libraries
    compare_implementations(network, x, y, "crown", options)
    # alpha-CROWN matters only where CROWN fails, and the samples closest to a certificate show the difference.
    margins = get_min_margin(margin_bounds(network, x, y, Linf(options.eps), "crown"), y)
    indices = margins.where(margins <= 0, -torch.inf).argsort(descending=True)[: options.alpha_samples]
    if len(indices):
        compare_implementations(network, x[indices], y[indices], "alpha-crown", options)


if __name__ == "__main__":
    main()
