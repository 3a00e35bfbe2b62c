"""The hidden-voice evaluation, which classifiers and speech recognizers share."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from certlight.audio import HiddenVoice, search_severity_levels
from certlight.audio.hidden_voice import LEVEL_COUNT, SEVERITY_LEVELS
from certlight.trainers.commands.audio.result import AudioTaskResult
from certlight.trainers.reporting.audio import AudioComparison
from certlight.trainers.reporting.console import format_percent

# Each transform alone, and then all of them together.
DEFAULT_MIXTURES = (*SEVERITY_LEVELS, "+".join(SEVERITY_LEVELS))
_UNITS = {"inversion": " ms", "phase": " ms", "tone": " dB", "speed": "x"}


def _format_level(transforms: Sequence[str], level: int) -> str:
    """Return the parameters of `transforms` at severity `level`, with units. Level 0 means that no level succeeded."""
    if level == 0:
        return "none"
    return ", ".join(f"{SEVERITY_LEVELS[name][level - 1]:g}{_UNITS[name]}" for name in transforms)


def evaluate_mixtures(
    predict: Callable[[Tensor], Sequence[str]],
    batches: Sequence[Tensor],
    sample_rate: int,
    mixtures: Sequence[str],
    hertz: float | None,
    seed: int,
) -> AudioTaskResult:
    """Measure, for each mixture and severity level, the fraction of clips whose output under `predict` is unchanged."""
    transforms_by_mixture = {mixture: mixture.split("+") for mixture in mixtures}
    first_clip = batches[0][0]
    # Each mixture runs once before the search, so that an invalid one fails early.
    for transforms in transforms_by_mixture.values():
        HiddenVoice.from_level(transforms, 1, hertz)(first_clip[None], sample_rate)
    levels = range(1, LEVEL_COUNT + 1)
    clean_output = predict(first_clip[None])[0]
    metrics = {}
    rows = []
    comparisons = []
    for mixture, transforms in transforms_by_mixture.items():
        success_masks, strongest_clips = zip(
            *(search_severity_levels(predict, x, sample_rate, transforms, hertz, seed) for x in batches), strict=True
        )
        is_success = torch.cat(success_masks).cpu()
        max_levels = (F.pad(is_success, (1, 0)) * torch.arange(LEVEL_COUNT + 1)).amax(1)
        success_rates = is_success.double().mean(0).tolist()
        metrics[mixture] = {
            "settings": [_format_level(transforms, level) for level in levels],
            "unchanged": success_rates,
            "strongest_level": max_levels.tolist(),
        }
        median_setting = _format_level(transforms, int(max_levels.median()))
        rows.append([mixture, median_setting, *(format_percent(rate, 0) for rate in success_rates)])
        caption = f"{mixture} at {_format_level(transforms, int(max_levels[0]))}, still recognized as '{clean_output}'"
        comparisons.append(AudioComparison(caption, first_clip, strongest_clips[0][0], sample_rate))
    clip_count = sum(map(len, batches))
    return AudioTaskResult(
        summary=(
            f"The fraction of {clip_count} clips whose output is unchanged at each severity level, and the median of "
            "each clip's highest such level. Intelligibility to a human listener is not measured."
        ),
        metrics={"samples": clip_count, "mixtures": metrics},
        header=["transforms", "strongest accepted", *map(str, levels)],
        rows=rows,
        comparisons=comparisons,
    )
