"""The account of what a job read, which it prints before any work and which its report repeats."""

import torch

from certlight.datamodules.class_labels import format_class_names
from certlight.datamodules.sources.resolve import PUBLISHED_SOURCES
from certlight.datamodules.splits import Splits
from certlight.trainers.config.parser import Config
from certlight.trainers.reporting.console import console
from certlight.trainers.runtime.context import RunContext
from certlight.trainers.runtime.distributed import DistributedContext
from certlight.trainers.runtime.network_setup import describe_preprocessing

JobSummary = list[tuple[str, str]]
_LISTED_FILE_COUNT = 3
_LABEL_WIDTH = len("preprocessing")


def summarize_job(config: Config, context: RunContext, distributed: DistributedContext) -> JobSummary:
    """Return the rows of the summary, each a label and its text."""
    splits = context.data.splits
    source = config.data.source
    rows = [("data", f"{source} ({PUBLISHED_SOURCES[source]})" if source in PUBLISHED_SOURCES else source)]
    for name, split in splits.get_present_splits().items():
        origin = splits.origins.get(name, source) if len(split) else "not used"
        rows.append((name, f"{len(split):,} samples: {origin}"))
    classes = context.model_config.classes
    label_origin = f" (from {splits.label_origin})" if splits.label_origin else ""
    rows.append(("classes", f"{len(classes):,}{label_origin}: {format_class_names(classes)}"))
    rows += [("skipped", text) for text in _describe_skipped_files(splits)]
    rows += [("note", note) for note in (*splits.notes, *_describe_exclusions(config, context))]
    rows.append(("preprocessing", describe_preprocessing(context.model_config)))
    device = distributed.device
    device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    rows.append(
        ("device", f"{device_name}, {distributed.world_size} {'rank' if distributed.world_size == 1 else 'ranks'}")
    )
    return rows


def _describe_skipped_files(splits: Splits) -> list[str]:
    descriptions = []
    for reason, names in splits.skipped.items():
        ellipsis = ", ..." if len(names) > _LISTED_FILE_COUNT else ""
        descriptions.append(f"{len(names):,} ({reason}): {', '.join(sorted(names)[:_LISTED_FILE_COUNT])}{ellipsis}")
    return descriptions or ["none"]


def _describe_exclusions(config: Config, context: RunContext) -> list[str]:
    split = config.evaluation.split
    run = context.stored_run
    if run is not None and not run.has_data_setting("source", config.data.source):
        if run.record is None:
            return [
                "The weights have no record of their training samples, so this data cannot be checked against them."
            ]
        if run.record.is_positional:
            return [
                "The weights were trained on randomly transformed samples, which cannot be recognized in this data."
            ]
    used_count = int(context.find_used_samples(split).sum())
    if used_count == 0:
        return []
    if config.data.allow_overlap:
        return [
            f"{used_count:,} {split} samples equal training samples, and are evaluated because of data.allow_overlap."
        ]
    return [f"{used_count:,} {split} samples are not evaluated, because the weights were trained or selected on them."]


def print_job_summary(summary: JobSummary) -> None:
    """Print one line for each row. Control characters in file and class names are shown as escapes."""
    for label, text in summary:
        printable_text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
        console.print(f"{label:{_LABEL_WIDTH}}  {printable_text}", soft_wrap=True)
