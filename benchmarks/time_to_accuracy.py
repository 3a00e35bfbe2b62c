"""Certified accuracy on Fashion-MNIST at eps 0.1 against time: certlight, and auto_LiRPA with two optimizer settings.

The target is the accuracy that auto_LiRPA reaches with the published schedule, scaled to a given time. The other two
then make increasingly long runs until one reaches it, or until tuned Adam takes twice certlight's time. auto_LiRPA is
timed over its training loop alone, with certlight's process settings; certlight is timed over its whole command. All
are certified by IBP alone. Repeating the command resumes it.
"""

import argparse
import copy
import json
import time
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from benchmarks.helpers.baseline_loop import PlainLoopRun
from benchmarks.helpers.recipe_runner import IBP_ONLY_ARGUMENTS, run_recipe
from benchmarks.helpers.timing import create_process_executor
from certlight import evaluate
from certlight.bounds.interval import Ends
from certlight.certifiers import IBP
from certlight.losses.ibp import warmup_regularizer
from certlight.trainers.runtime.performance import tune_process

CERTLIGHT = ["--config=fashion_mnist/ibp_fast.yaml", "--trainer.check_val_every_n_epoch=1000", *IBP_ONLY_ARGUMENTS]
ADAM = ["--config=fashion_mnist/ibp.yaml", "--network.args.batch_norm=true", "--optimizer.name=adam"]
# Shi et al. 2021, whose 70 epochs increase the radius over 20 and decay the learning rate at 50 and 60.
PUBLISHED_ADAM = [*ADAM, "--optimizer.lr=5e-4", "--optimizer.schedule=step", "--objective.ramp=2/7"]
TUNED_ADAM = [*ADAM, "--objective.ramp=0.3"]
TRIAL_EPOCHS = 3
LR_SEARCH = [*TUNED_ADAM, f"--trainer.max_epochs={TRIAL_EPOCHS}", "--data.validation=5000"]
LEARNING_RATES = (1e-3, 3e-3, 1e-2, 3e-2)
CERTLIGHT_EPOCHS = (1, 3, 7, 15)
ADAM_EPOCHS = (3, 10, 32, 100)


class TimedResult(NamedTuple):
    """The duration of one run in seconds, and its accuracies."""

    duration: float
    clean: float
    certified: float


def train_with_auto_lirpa(arguments, split="test"):
    """Train on auto_LiRPA's bounds and evaluate on `split`. The duration excludes loading and certifying."""
    from benchmarks.helpers.auto_lirpa_baseline import AutoLirpaBounds

    tune_process()
    run = PlainLoopRun(arguments)
    network = run.context.network.to(memory_format=torch.contiguous_format)
    threat = run.config.threat
    baseline = AutoLirpaBounds(network, run.context.example)
    evaluated_network = copy.deepcopy(network)
    baseline.module.train()
    baseline.share_state_with(network)

    def compute_loss(batch, radius_factor, regularizer_weight, is_regularized, **_):
        robust_loss = baseline.compute_loss(*batch, float(radius_factor) * threat.eps)
        if not is_regularized:
            return robust_loss
        relu_inputs = [Ends(*bounds) for bounds in baseline.get_relu_input_bounds()]
        return robust_loss + regularizer_weight * warmup_regularizer(Ends(*baseline.input_bounds), relu_inputs)

    epoch_durations = []

    def iterate_timed_epochs():
        for batches in run.iterate_epochs():
            start_time = time.perf_counter()
            yield batches
            epoch_durations.append(time.perf_counter() - start_time)

    run.train_network(compute_loss, iterate_timed_epochs())
    baseline.share_state_with(evaluated_network)
    data = run.context.data
    loader = data.test_dataloader() if split == "test" else data.val_dataloader()
    result = evaluate(evaluated_network, loader, threat, attacks=[], certifiers=[IBP()])
    return TimedResult(sum(epoch_durations), result.clean, result.certified)


def train_with_certlight(arguments):
    duration, result = run_recipe(arguments)
    return TimedResult(duration, result["clean"], result["certified"])


class CachedRunner:
    """Makes each run once, in its own process, and stores its result in runs.json."""

    def __init__(self, output_directory, data_root):
        self.path = output_directory / "runs.json"
        self.common_arguments = [f"--data.root={data_root}", "--trainer.accelerator=cpu"]
        self.results = json.loads(self.path.read_text()) if self.path.exists() else {}

    def run_once(self, name, train, arguments, **options):
        """Return the result of `train(arguments, **options)`, which is stored under `name`."""
        if name not in self.results:
            with create_process_executor() as process:
                self.results[name] = process.submit(train, [*arguments, *self.common_arguments], **options).result()
            self.path.write_text(json.dumps(self.results, indent=1))
        result = TimedResult(*self.results[name])
        print(
            f"{name:46}{result.duration:6.0f} s  clean {result.clean:.2%}  certified {result.certified:.2%}", flush=True
        )
        return result

    def run_published_schedule(self, minutes):
        """Return the results of a trial run, and of runs that take about a tenth of `minutes` and `minutes`."""

        def run_epochs(epoch_count):
            arguments = [*PUBLISHED_ADAM, f"--trainer.max_epochs={epoch_count}"]
            return self.run_once(f"published, {epoch_count} epochs", train_with_auto_lirpa, arguments)

        trial = run_epochs(TRIAL_EPOCHS)
        epoch_count = TRIAL_EPOCHS * 60 * minutes / trial.duration
        return [trial, run_epochs(max(1, round(epoch_count / 10))), run_epochs(max(1, round(epoch_count)))]

    def select_lr(self):
        """Return the learning rate with which Adam has the highest certified accuracy on the validation split."""

        def measure_certified_accuracy(lr):
            arguments = [*LR_SEARCH, f"--optimizer.lr={lr}"]
            name = f"Adam at {lr}, on validation"
            return self.run_once(name, train_with_auto_lirpa, arguments, split="validation").certified

        return max(LEARNING_RATES, key=measure_certified_accuracy)

    def run_until_target(self, target_accuracy, max_duration, name, train, arguments_by_epochs):
        """Return the result of each run, until one reaches `target_accuracy` or exceeds `max_duration` seconds."""
        results = []
        for epoch_count, arguments in arguments_by_epochs.items():
            epoch_limit = f"--trainer.max_epochs={epoch_count}"
            result = self.run_once(f"{name}, {epoch_count} epochs", train, [*arguments, epoch_limit])
            results.append(result)
            if result.certified >= target_accuracy or result.duration > max_duration:
                break
        return results


def plot_results(published_results, adam_results, certlight_results, path):
    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    for label, results, style in (
        ("certlight", certlight_results, {"color": "#0072b2", "marker": "o"}),
        ("auto_LiRPA, tuned Adam", adam_results, {"color": "#d55e00", "marker": "s"}),
        ("auto_LiRPA, published schedule", published_results, {"color": "#555555", "marker": "^"}),
    ):
        minutes = [result.duration / 60 for result in results]
        axes.plot(minutes, [result.certified for result in results], label=label, **style)
    axes.axhline(published_results[-1].certified, color="#555555", linestyle=":", linewidth=1)
    axes.set(xscale="log", xlabel="minutes", ylabel="certified by IBP", ylim=(0.58, 0.8))
    axes.set_title("Fashion-MNIST at eps 0.1: each point is a whole run")
    axes.set_xticks([0.5, 1, 2, 5, 10, 20, 60], labels=["0.5", "1", "2", "5", "10", "20", "60"])
    axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
    axes.set_yticks([0.6, 0.65, 0.7, 0.75, 0.8])
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", default="data")
    parser.add_argument("--minutes", type=float, default=60, help="For the published schedule.")
    parser.add_argument("--out", type=Path, default=Path("runs/time_to_accuracy"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    runner = CachedRunner(options.out, options.root)
    published_results = runner.run_published_schedule(options.minutes)
    target = published_results[-1]
    certlight_runs = dict.fromkeys(CERTLIGHT_EPOCHS, CERTLIGHT)
    certlight_results = runner.run_until_target(
        target.certified, target.duration, "certlight", train_with_certlight, certlight_runs
    )
    epoch_count = CERTLIGHT_EPOCHS[len(certlight_results) - 1]
    for seed in (1, 2):
        arguments = [*CERTLIGHT, f"--trainer.max_epochs={epoch_count}", f"--seed={seed}"]
        runner.run_once(f"certlight, {epoch_count} epochs, seed {seed}", train_with_certlight, arguments)
    lr = runner.select_lr()
    # A longer run needs a lower learning rate: by the usual rule, inversely proportional to the root of its length.
    adam_runs = {
        epochs: [*TUNED_ADAM, f"--optimizer.lr={lr * (TRIAL_EPOCHS / epochs) ** 0.5}"] for epochs in ADAM_EPOCHS
    }
    adam_results = runner.run_until_target(
        target.certified, 2 * certlight_results[-1].duration, "tuned Adam", train_with_auto_lirpa, adam_runs
    )
    plot_results(published_results, adam_results, certlight_results, options.out / "time_to_accuracy.png")


if __name__ == "__main__":
    main()
