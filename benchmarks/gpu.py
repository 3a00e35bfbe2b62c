"""Times the IBP training step against auto_LiRPA, certification, and the fast recipes on a GPU.

Run `python benchmarks/gpu.py`. The parts `step` and `certification` need no data, wandb or jsonargparse. Other
arguments, such as `--data.root=data`, are passed to the recipes.
"""

import argparse
import importlib.util
import itertools
import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import certification
from benchmarks.helpers.recipe_runner import IBP_ONLY_ARGUMENTS, run_recipe
from benchmarks.helpers.step_functions import build_auto_lirpa_step, build_certlight_step, build_network_and_batch
from benchmarks.helpers.timing import measure_interleaved


class Target(NamedTuple):
    """The certified accuracy that a recipe should reach, and its time limit in seconds on an H100."""

    certified_accuracy: float
    seconds: int


STEP_BUILDERS = {
    "eager": build_certlight_step,
    "CUDA graphs": partial(build_certlight_step, cuda_graphs=True),
    "compiled, CUDA graphs": partial(build_certlight_step, compiled=True, cuda_graphs=True),
    "compiled, CUDA graphs, bf16": partial(build_certlight_step, compiled=True, cuda_graphs=True, autocast=True),
}
# The (network name, batch size) pairs whose step is timed on each device.
STEP_CASES = {"cuda": [("cnn7", 128), ("cnn", 256)], "cpu": [("mlp", 8)]}
RECIPE_TARGETS = {"mnist/ibp_0.3_gpu_fast.yaml": Target(0.931, 60), "cifar10/ibp_fast.yaml": Target(0.35, 300)}
PARTS = ("step", "certification", "recipes")


def time_steps(device):
    """Print the time and peak memory of each step variant, and its speedup over auto_LiRPA if that is installed."""
    step_builders = STEP_BUILDERS
    if importlib.util.find_spec("auto_LiRPA"):
        step_builders = {"auto_LiRPA": build_auto_lirpa_step, **STEP_BUILDERS}
    for network_name, batch_size in STEP_CASES[device]:
        durations = {}
        for name, build_step in step_builders.items():
            torch.compiler.reset()
            network, x, y = build_network_and_batch(network_name, (3, 32, 32), batch_size, device)
            run_step = build_step(network, x, y)
            if device == "cuda":
                torch.cuda.reset_peak_memory_stats()
            durations |= measure_interleaved({name: run_step}, 30, device, warmup_count=5)
            line = f"IBP step, {network_name}, batch {batch_size}: {name:28}{1000 * durations[name]:8.2f} ms"
            if device == "cuda":
                line += f"{torch.cuda.max_memory_allocated() / 2**20:7.0f} MiB"
            if "auto_LiRPA" in durations:
                line += f"{durations['auto_LiRPA'] / durations[name]:6.2f}x (target 2x)"
            print(line)


def time_certification(device):
    cases = certification.CASES if device == "cuda" else certification.CASES[:1]
    for case in cases:
        print(certification.measure_cost(*case, device))


def time_recipes(options, overrides):
    """Print the accuracies and the total time of each recipe's command, starting from an empty compilation cache."""
    arguments = [f"--trainer.accelerator={options.device}", "--wandb.mode=disabled", *IBP_ONLY_ARGUMENTS, *overrides]
    if options.device != "cuda":
        arguments += ["--trainer.max_steps=2", "--data.batch_size=8", "--data.validation=8", "--evaluation.samples=8"]
    for recipe, seed in itertools.product(options.recipes, options.seeds):
        run_directory = options.keep / f"{recipe.removesuffix('.yaml')}-{seed}" if options.keep else None
        with tempfile.TemporaryDirectory() as cache_directory:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache_directory
            duration, result = run_recipe([f"--config={recipe}", f"--seed={seed}", *arguments], run_directory)
        line = f"{recipe}, seed {seed}: clean {result['clean']:.2%}, certified {result['certified']:.2%}"
        line += f" in {duration:.0f} s"
        if recipe in RECIPE_TARGETS:
            target = RECIPE_TARGETS[recipe]
            line += f" (target {target.certified_accuracy:.1%} in {target.seconds} s)"
        print(line)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", nargs="?", default="cuda", choices=["cuda", "cpu"], help="cpu runs a smoke test.")
    parser.add_argument("--parts", nargs="+", default=PARTS, choices=PARTS)
    parser.add_argument("--recipes", nargs="+", default=list(RECIPE_TARGETS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--keep", type=Path, help="A directory in which to keep the recipes' runs.")
    options, overrides = parser.parse_known_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit("No CUDA device is available. Pass `cpu` as the device to run a smoke test.")
    sys.stdout.reconfigure(line_buffering=True)
    print(torch.cuda.get_device_name() if options.device == "cuda" else "CPU", "| torch", torch.__version__)
    for part in options.parts:
        match part:
            case "step":
                time_steps(options.device)
            case "certification":
                time_certification(options.device)
            case "recipes":
                time_recipes(options, overrides)


if __name__ == "__main__":
    main()
