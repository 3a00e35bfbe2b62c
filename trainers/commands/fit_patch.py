"""The `patch` command: fit one patch on a run's training data, save it as an image, and evaluate the run under it."""

import dataclasses
import itertools
import json
from collections.abc import Iterator, Sequence

from certlight.attacks import UniversalPatch
from certlight.classifier import to_classifier
from certlight.datamodules.splits import Batch
from certlight.errors import InputError, format_suggestion, require
from certlight.randomness import derive_seed
from certlight.threats import Patch
from certlight.trainers.commands.evaluate import evaluate
from certlight.trainers.reporting.console import console, create_progress_bar, format_percent, print_paragraph
from certlight.trainers.runtime.jobs import Job, parse_evaluation_job, start_single_device_job
from certlight.trainers.runtime.run_directory import create_run_directory
from certlight.utils.atomic_io import write_text
from certlight.utils.validation import validate_integer, validate_positive

# The final evaluation applies the patch to every sample, and runs nothing else.
_EVALUATION_OVERRIDES = ("--evaluation.certifiers=[]", "--evaluation.threats=[]", "--evaluation.attack_samples=null")


def fit_patch(
    run_arguments: Sequence[str],
    *,
    target: str | None = None,
    steps: int = 500,
    rate: float = 0.05,
    rotation: float = UniversalPatch.rotation,
    least_scale: float = UniversalPatch.least_scale,
) -> None:
    """Fit one patch for all images, save it as patch.png, and evaluate the network under it.

    The threat must be a patch, as with --threat.kind patch --threat.size 8.

    Args:
        run_arguments: The arguments of evaluate: an optional run, then --out, --config and --section.key VALUE.
        target: The target class, by name or index. By default any misclassification is a success.
        steps: The number of optimizer steps, each on one batch of data.batch_size.
        rate: The learning rate of Adam, as a fraction of the valid input range.
        rotation: The maximum rotation of the patch, in degrees.
        least_scale: The minimum scale of the patch. The maximum is 1.
    """
    validate_integer("--steps", steps)
    validate_positive("--rate", rate)
    attack = UniversalPatch(rotation=rotation, least_scale=least_scale)
    request = parse_evaluation_job([*run_arguments, "--evaluation.attacks=[]"])
    config = request.config
    threat = config.threat
    if not isinstance(threat, Patch):
        raise InputError(f"A universal patch needs --threat.kind patch and --threat.size; got the threat {threat}.")
    require(config.out is None or not any(config.out.glob("*")), f"{config.out} is not empty. Choose another --out.")

    job = start_single_device_job(request, "Fitting a universal patch")
    classes = job.context.model_config.classes
    target_index = None if target is None else _find_class_index(target, classes)
    output_directory = config.out or create_run_directory(request.parent_directory, "patch")
    attack = dataclasses.replace(attack, image=str((output_directory / "patch.png").resolve()))
    classifier = job.context.classifier.to(job.distributed.device)
    with create_progress_bar() as progress:
        batches = itertools.islice(_generate_training_batches(job), steps)
        tracked_batches = progress.track(batches, steps, description="fitting the patch")
        attack.fit(classifier, tracked_batches, threat, target=target_index, rate=rate, seed=config.seed)

    success_rate = None if target_index is None else _compute_success_rate(job, attack, target_index)
    contents = {
        "target": target,
        "steps": steps,
        "rate": rate,
        "rotation": rotation,
        "least_scale": least_scale,
        "reached_target": success_rate,
    }
    write_text(output_directory / "patch.json", json.dumps(contents, indent=2) + "\n")
    console.print(f"Wrote {attack.image}", soft_wrap=True)
    if target_index is not None:
        print_paragraph(
            f"With the patch, {format_percent(success_rate)} of the images of other classes are classified as "
            f"'{classes[target_index]}'."
        )
    console.print()
    attack_argument = f"--evaluation.attacks={json.dumps([attack.describe()])}"
    evaluate([*run_arguments, attack_argument, *_EVALUATION_OVERRIDES, f"--out={output_directory}"])


def _find_class_index(target: str, classes: Sequence[str]) -> int:
    """Return the index of the class `target`. A class name takes precedence over an index."""
    if target in classes:
        return classes.index(target)
    require(
        target.isdecimal() and int(target) < len(classes),
        f"--target must be a class name or an index below {len(classes)}; got '{target}'."
        + format_suggestion(target, classes),
    )
    return int(target)


def _generate_training_batches(job: Job) -> Iterator[Batch]:
    """Yield shuffled training batches in the network's dtype, without end."""
    data = job.context.data
    for epoch in itertools.count():
        indices = data.get_split("train").draw_epoch_indices(derive_seed(job.config.seed, "patch", epoch))
        for x, y in data.read_batches("train", indices.split(job.config.data.batch_size), job.distributed.device):
            yield x.to(job.context.example.dtype), y


def _compute_success_rate(job: Job, attack: UniversalPatch, target_index: int) -> float | None:
    """Return the fraction of the evaluated images of other classes that the patch turns into the target class."""
    config = job.config
    context = job.context
    split = config.evaluation.split
    index_batches = context.select_indices(split, config.evaluation.samples).split(context.data.evaluation_batch_size)
    classifier = to_classifier(context.classifier).eval()
    successes = []
    for x, y in context.data.read_batches(split, index_batches, job.distributed.device):
        x = x.to(context.example.dtype)
        x_adv = attack(classifier, x, y, config.threat, seed=config.seed)
        predictions = classifier.bind_clean_inputs(x).predict(x_adv)
        successes += (predictions == target_index)[y != target_index].tolist()
    return sum(successes) / len(successes) if successes else None
