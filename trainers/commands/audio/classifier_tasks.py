"""The audio tasks that attack the classifier of a run, on the run's data."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from certlight.audio import SpeakerVerifier, WakeWordDetector
from certlight.audio.clips import MAX_SECONDS, encode_wav
from certlight.audio.speaker_verification import EmbeddingExtractor, concatenate_trials
from certlight.classifier import to_classifier
from certlight.datamodules.splits import Batch
from certlight.errors import InputError, make_unknown_name_error
from certlight.randomness import make_generator
from certlight.threats import Waveform
from certlight.trainers.commands.audio.hidden_voice import DEFAULT_MIXTURES, evaluate_mixtures
from certlight.trainers.commands.audio.result import AudioResultWriter, AudioTaskResult
from certlight.trainers.config.parser import Config
from certlight.trainers.reporting.audio import MAX_COMPARISONS, AudioComparison
from certlight.trainers.reporting.console import create_progress_bar, format_percent
from certlight.trainers.runtime.context import RunContext
from certlight.trainers.runtime.jobs import parse_evaluation_job, start_single_device_job
from certlight.utils.validation import validate_fraction, validate_integer, validate_parameter


@dataclass
class _AudioRun:
    """A run on audio, loaded as the `evaluate` command loads it."""

    config: Config
    context: RunContext
    network: nn.Module
    threat: Waveform
    sample_rate: int
    device: torch.device
    parent_directory: Path

    @classmethod
    def from_arguments(cls, run_arguments: Sequence[str]) -> Self:
        request = parse_evaluation_job(run_arguments)
        config = request.config
        if not isinstance(config.threat, Waveform):
            raise InputError(f"threat.kind must be waveform for an audio task; got {config.threat}.")
        job = start_single_device_job(request, "An audio task")
        context = job.context
        sample_rate = context.model_config.sample_rate
        if not sample_rate:
            raise InputError("data.sample_rate must be set for an audio task, because the data does not give it.")
        network = context.classifier.to(job.distributed.device).eval()
        return cls(
            config, context, network, config.threat, sample_rate, job.distributed.device, request.parent_directory
        )

    @property
    def class_names(self) -> Sequence[str]:
        return self.context.model_config.classes

    def build_writer(self, task: str, options: dict[str, Any]) -> AudioResultWriter:
        """Return the writer of the task's output, after checking its output directory."""
        settings = options | self.config.config_dict
        writer = AudioResultWriter(task, settings, self.config.wandb, self.config.out, self.parent_directory)
        writer.validate_output_directory()
        return writer

    def load_batches(self, split: str, sample_count: int | None = None) -> list[Batch]:
        data = self.context.data
        indices = self.context.select_indices(split, sample_count).split(data.evaluation_batch_size)
        return [(x.to(self.context.example.dtype), y) for x, y in data.read_batches(split, indices, self.device)]

    def load_evaluation_batches(self) -> tuple[list[Batch], dict[str, str | int]]:
        """Return the batches to evaluate, and the entries of results.json that describe them."""
        split = self.config.evaluation.split
        batches = self.load_batches(split, self.config.evaluation.samples)
        return batches, {"split": split, "samples": sum(len(y) for _, y in batches)}


def _concatenate_batches(batches: Sequence[Batch]) -> tuple[Tensor, Tensor]:
    return torch.cat([x for x, _ in batches]), torch.cat([y for _, y in batches])


def _format_rate_rows(error_rates: dict[str, dict[str, float]]) -> list[list[Any]]:
    return [[name, *(format_percent(rate, 2) for rate in rates.values())] for name, rates in error_rates.items()]


def run_speakers(run_arguments: Sequence[str], *, steps: int = 20) -> None:
    """Attack speaker verification by impersonation and by evasion.

    Args:
        run_arguments: The arguments of the `evaluate` command: a run directory, then any config overrides.
        steps: The number of PGD steps for each trial.
    """
    validate_integer("--steps", steps)
    run = _AudioRun.from_arguments(run_arguments)
    writer = run.build_writer("speakers", {"steps": steps})
    speaker_count = len(run.class_names)
    verifier = SpeakerVerifier(
        EmbeddingExtractor(run.network), speaker_count, run.load_batches("train"), run.load_batches("validation")
    )
    batches, split_info = run.load_evaluation_batches()
    attacked_trials = []
    impersonations = []
    with create_progress_bar() as bar:
        for x, y in bar.track(batches, task_id=bar.add_task("attacking", status="")):
            trials, x_adv = verifier.attack_trials(x, y, run.threat, steps, run.config.seed)
            attacked_trials.append(trials)
            impersonations.append(x_adv)
    error_rates = {
        "clean": verifier.score_trials(batches).compute_error_rates(verifier.threshold),
        "attacked": concatenate_trials(attacked_trials).compute_error_rates(verifier.threshold),
    }
    x, y = batches[0]
    comparisons = []
    for index, speaker in enumerate(y[:MAX_COMPARISONS].tolist()):
        caption = f"{run.class_names[speaker]} impersonating {run.class_names[(speaker + 1) % speaker_count]}"
        comparisons.append(AudioComparison(caption, x[index], impersonations[0][index], run.sample_rate))
    result = AudioTaskResult(
        summary=(
            f"Each of {split_info['samples']} {split_info['split']} clips is scored against each of {speaker_count} "
            f"speakers, under PGD-{steps} at {run.threat}. The threshold, {verifier.threshold:.3f}, is the equal error "
            "point of the clean validation trials."
        ),
        metrics={**split_info, "threat": run.threat.describe(), "threshold": verifier.threshold, **error_rates},
        header=["trials", "false accepts", "false rejects", "equal error rate"],
        rows=_format_rate_rows(error_rates),
        comparisons=comparisons,
    )
    writer.write_result(result)


def run_wake_word(
    run_arguments: Sequence[str],
    *,
    word: str,
    probability: float = 0.5,
    seconds: float = 0.25,
    least_gain: float = 0.5,
    steps: int = 300,
    draws: int = 5,
) -> None:
    """Measure the missed and false activations of a wake-word detector under a fitted background sound.

    Args:
        run_arguments: The arguments of the `evaluate` command: a run directory, then any config overrides.
        word: The name of the class that activates the detector.
        probability: The probability of that class at or above which the detector activates.
        seconds: The duration of the looped sound.
        least_gain: The minimum gain of the sound. Gains are drawn between this value and 1.
        steps: The number of optimizer steps for each sound.
        draws: The number of random offsets and gains for each evaluated clip.
    """
    validate_parameter("--seconds", seconds, 0 < seconds <= MAX_SECONDS, f"in (0, {MAX_SECONDS}]")
    validate_fraction("--least_gain", least_gain, allow_zero=False)
    validate_integer("--draws", draws)
    run = _AudioRun.from_arguments(run_arguments)
    options = {
        "word": word,
        "probability": probability,
        "seconds": seconds,
        "least_gain": least_gain,
        "steps": steps,
        "draws": draws,
    }
    writer = run.build_writer("wake-word", options)
    if word not in run.class_names:
        raise make_unknown_name_error("word", word, run.class_names)
    word_index = run.class_names.index(word)
    seed = run.config.seed
    sound_length = round(seconds * run.sample_rate)
    detector = WakeWordDetector(run.network, word_index, run.threat, probability, least_gain)
    x_train, y_train = _concatenate_batches(run.load_batches("train"))
    batches, split_info = run.load_evaluation_batches()

    hiding_sound = detector.fit(x_train[y_train == word_index], False, sound_length, steps, seed=seed)
    activating_sound = detector.fit(x_train[y_train != word_index], True, sound_length, steps, seed=seed)
    noise_signs = 2 * torch.randint(2, (sound_length,), generator=make_generator(seed, "noise")) - 1
    noise = run.threat.eps * noise_signs.to(x_train)
    # These names are keys of results.json.
    fitted_sounds = {"fitted to hide the word": hiding_sound, "fitted to activate": activating_sound}
    sounds = {"none": torch.zeros_like(noise), "white noise": noise, **fitted_sounds}
    error_rates = {name: detector.compute_error_rates(batches, sound, draws, seed) for name, sound in sounds.items()}

    x, y = _concatenate_batches(batches)
    comparisons = []
    for (name, sound), is_targeted in zip(fitted_sounds.items(), (y == word_index, y != word_index), strict=True):
        for index in is_targeted.nonzero()[: MAX_COMPARISONS // 2, 0].tolist():
            caption = f"'{run.class_names[int(y[index])]}' under the sound {name}"
            mixed_clip = detector.mix_sound(x[index, None], sound, seed)[0]
            comparisons.append(AudioComparison(caption, x[index], mixed_clip, run.sample_rate))
    result = AudioTaskResult(
        summary=(
            f"The wake word '{word}' is evaluated on {split_info['samples']} {split_info['split']} clips, each at "
            f"{draws} random offsets and gains from {least_gain:g} to 1. The sounds peak at {run.threat.eps:g}, and "
            "were fitted on training clips."
        ),
        metrics={**split_info, "threat": run.threat.describe(), "word": word, "backgrounds": error_rates},
        header=["background", "missed", "false activations"],
        rows=_format_rate_rows(error_rates),
        comparisons=comparisons,
        files={
            "hiding.wav": encode_wav(hiding_sound, run.sample_rate),
            "activating.wav": encode_wav(activating_sound, run.sample_rate),
        },
    )
    writer.write_result(result)


def run_classifier_hidden_voice(
    run_arguments: Sequence[str], *, mixtures: Sequence[str] = DEFAULT_MIXTURES, hertz: float | None = None
) -> None:
    """Find the strongest hidden-voice distortions that leave a classifier's prediction unchanged.

    Args:
        run_arguments: The arguments of the `evaluate` command: a run directory, then any config overrides.
        mixtures: The transforms to evaluate: inversion, phase, tone or speed. A+B applies both A and B.
        hertz: The frequency of the tone. The default is 0.97 of the Nyquist frequency.
    """
    run = _AudioRun.from_arguments(run_arguments)
    writer = run.build_writer("hidden-voice", {"mixtures": list(mixtures), "hertz": hertz})
    classifier = to_classifier(run.network)

    def predict_class_names(x: Tensor) -> list[str]:
        return [run.class_names[label] if label >= 0 else "" for label in classifier.predict(x).tolist()]

    batches, split_info = run.load_evaluation_batches()
    clip_batches = [x for x, _ in batches]
    result = evaluate_mixtures(predict_class_names, clip_batches, run.sample_rate, mixtures, hertz, run.config.seed)
    result.metrics |= split_info
    writer.write_result(result)
