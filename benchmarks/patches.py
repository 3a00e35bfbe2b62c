"""Benchmarks the patch certificates.

cones: patch IBP on receptive cones, against a full interval pass for each location.
heads: the BagNet heads, relative to a forward pass.
smoothing: de-randomized smoothing, against the Adversarial Robustness Toolbox (ART).
memory: the peak memory of certification on 224-pixel images.
"""

import argparse
import importlib.util
import math
from functools import partial
from pathlib import Path

import timm
import torch

from benchmarks.helpers.reference_models import column_smoothing_mnist
from benchmarks.helpers.timing import create_process_executor, get_peak_memory_mib, measure_interleaved
from certlight import Patch, margin_bounds
from certlight.acceleration.memory_format import use_channels_last
from certlight.bounds import BoundPropagator, trace
from certlight.bounds.patch.propagation import compute_patch_margins
from certlight.classifier import get_min_margin
from certlight.datamodules import DataModule, DataSettings
from certlight.defenses import BagCert, ClippedBagNet, DerandomizedSmoothing, PatchCleanser, PatchGuard
from certlight.defenses.voting import compute_min_margin
from certlight.networks import bagnet17, gowal_large, ibp_init, mlp, small_bagnet
from certlight.trainers.runtime.performance import tune_process


def benchmark_patch_ibp(name, network, input_shape, patch_size, batch_size, full_pass_batch_size, repeats):
    """Compare patch IBP with full passes. These cost the same on every image, so a smaller batch may time them."""
    x = torch.rand(batch_size, *input_shape)
    y = torch.randint(10, (batch_size,))
    x_subset = x[:full_pass_batch_size]
    y_subset = y[:full_pass_batch_size]
    patch = Patch(patch_size)
    graph = trace(network.eval(), x)
    ibp_init(graph)
    locations = torch.arange(math.prod(patch.count_locations(x))).expand(full_pass_batch_size, -1)
    margins = {}

    def run_cones():
        margins["cones"] = margin_bounds(network, x, y, patch)[:full_pass_batch_size]

    def run_full_passes():
        margins["full"] = compute_patch_margins(BoundPropagator(graph, x), x_subset, y_subset, patch, locations)

    durations = measure_interleaved({"cones": run_cones, "full": run_full_passes}, repeats, warmup_count=0)
    cone_ms = 1000 * durations["cones"] / batch_size
    full_pass_ms = 1000 * durations["full"] / full_pass_batch_size
    max_difference = (margins["cones"] - margins["full"]).abs().max()
    has_same_verdicts = torch.equal(*(get_min_margin(values, y_subset) > 0 for values in margins.values()))
    print(
        f"{name} {patch_size}x{patch_size}: {cone_ms:.2f} against {full_pass_ms:.1f} ms per image, "
        f"{full_pass_ms / cone_ms:.1f}x; margins differ by {max_difference:.1e}; same verdicts: {has_same_verdicts}",
        flush=True,
    )


def benchmark_heads(name, network, input_shape, batch_size, patch_size):
    x = torch.rand(batch_size, *input_shape)
    y = torch.randint(10, (batch_size,))
    use_channels_last(network.eval())
    defenses = [ClippedBagNet(network), BagCert(network), PatchGuard(network, patch_size)]
    local_logits = defenses[0].compute_local_logits(x)

    def run_head(defense):
        defense.compute_margins_from_logits(local_logits, y, defense.get_affected_region(x, Patch(patch_size)))

    workloads = {"forward": partial(defenses[0].compute_local_logits, x)}
    for defense in defenses:
        workloads[defense.name] = partial(run_head, defense)
    durations = measure_interleaved(workloads, 2)
    ratios = [f"{workload} {duration / durations['forward']:.3f}" for workload, duration in durations.items()]
    print(name, "in forward passes:", ", ".join(ratios))


def benchmark_smoothing(weights_path, data_root, sample_count, ablation, width, patch_size):
    from art.estimators.certification.derandomized_smoothing import PyTorchDeRandomizedSmoothing

    data = DataModule(DataSettings("mnist", data_root))
    data.setup()
    x, y = next(data.read_batches("test", [torch.arange(sample_count)]))
    patch = Patch(patch_size)
    art_classifier = PyTorchDeRandomizedSmoothing(
        column_smoothing_mnist(weights_path),
        torch.nn.CrossEntropyLoss(),
        (1, 28, 28),
        10,
        verbose=False,
        ablation_type=ablation.removesuffix("s"),
        ablation_size=width,
        threshold=0.3,
        algorithm="levine2020",
    )
    defense = DerandomizedSmoothing(column_smoothing_mnist(weights_path), ablation, width)
    compute_margins = defense.build_certifier(patch, x)
    is_certified = {}

    def run_certlight():
        is_certified["certlight"] = compute_margins(x, y) > 0

    def run_art():
        is_certified["ART"] = art_classifier.ablator.certify(art_classifier.predict(x.numpy()), patch_size, y.numpy())[
            1
        ]

    durations = measure_interleaved({"certlight": run_certlight, "ART": run_art}, 3)
    # The paper's rule on ART's votes. ART's own check considers one runner-up, so it can miss a tie that is lost.
    art_vote_counts = torch.from_numpy(art_classifier.predict(x.numpy())).float()
    vote_margins = art_vote_counts.gather(1, y[:, None]) - art_vote_counts
    affected_count = defense.build_ablations(x).count_max_affected(patch)
    is_certified_by_art_votes = compute_min_margin(vote_margins - 2 * affected_count, y) > 0
    mismatch_count = int((is_certified_by_art_votes != is_certified["certlight"]).sum())
    print(
        f"smoothing, {ablation}, {sample_count} images: {durations['certlight']:.2f} against {durations['ART']:.2f} s, "
        f"{durations['ART'] / durations['certlight']:.1f}x; "
        f"certified {int(is_certified['certlight'].sum())} and {int(is_certified['ART'].sum())}; "
        f"ART's votes certify {int(is_certified_by_art_votes.sum())}, and differ from certlight on {mismatch_count}"
    )


@torch.no_grad()
def measure_peak_memory(defense_name):
    """Return the peak MiB of certifying one default evaluation batch; for the slow defenses, one full chunk."""
    tune_process()
    x = torch.rand(27 if defense_name == "patchguard" else 2, 3, 224, 224)
    if defense_name == "patchguard":
        defense = PatchGuard(bagnet17((3, 224, 224), 1000), 32)
    elif defense_name == "smoothing":
        defense = DerandomizedSmoothing(timm.create_model("resnet18"), width=19, encoding="zeros")
    else:
        defense = PatchCleanser(timm.create_model("resnet18"), 32, masks=4)
        defense.network.fc.bias.data[0] = 100  # so that every pair of masks is evaluated
    use_channels_last(defense.eval())
    defense.build_certifier(Patch(32), x)(x, torch.zeros(len(x), dtype=torch.long))
    return get_peak_memory_mib()


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["cones", "heads", "smoothing", "memory"])
    parser.add_argument("--network", type=Path, help="The path of column_smoothing_mnist.npz.")
    parser.add_argument("--root", default="data", help="The directory that contains MNIST.")
    options = parser.parse_args()
    tune_process()
    if "cones" in options.parts:
        for patch_size in (2, 5):
            network = mlp((1, 28, 28), 10, [255])
            benchmark_patch_ibp("MLP", network, (1, 28, 28), patch_size, 500, full_pass_batch_size=500, repeats=2)
            network = gowal_large((3, 32, 32), 10)
            benchmark_patch_ibp("5-layer CNN", network, (3, 32, 32), patch_size, 32, full_pass_batch_size=1, repeats=1)
    if "heads" in options.parts:
        benchmark_heads("small BagNet", small_bagnet((3, 32, 32), 10), (3, 32, 32), batch_size=500, patch_size=5)
        benchmark_heads("BagNet-17", bagnet17((3, 224, 224), 1000), (3, 224, 224), batch_size=2, patch_size=32)
    if "smoothing" in options.parts and options.network and importlib.util.find_spec("art"):
        benchmark_smoothing(options.network, options.root, 2000, "columns", width=2, patch_size=5)
        benchmark_smoothing(options.network, options.root, 128, "blocks", width=5, patch_size=1)
    if "memory" in options.parts:
        for defense_name in ("patchguard", "smoothing", "patchcleanser"):
            with create_process_executor() as process:
                peak_mib = process.submit(measure_peak_memory, defense_name).result()
            print(f"{defense_name} at 224 pixels: {peak_mib:.0f} MiB", flush=True)


if __name__ == "__main__":
    main()
