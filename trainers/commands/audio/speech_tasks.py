"""The audio tasks that attack a speech recognizer, on audio files that the user names."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from torchmetrics.functional.text import word_error_rate

from certlight.audio import HuggingFaceRecognizer, Recognizer, TranscriptAttack
from certlight.audio.clips import SUFFIXES, compute_distortion_db, encode_wav, get_clip_lengths, padded, read_clip
from certlight.errors import InputError, require
from certlight.trainers.commands.audio.hidden_voice import DEFAULT_MIXTURES, evaluate_mixtures
from certlight.trainers.commands.audio.result import AudioResultWriter, AudioTaskResult
from certlight.trainers.config.settings import WandbSettings
from certlight.trainers.reporting.audio import MAX_COMPARISONS, AudioComparison
from certlight.trainers.reporting.console import create_progress_bar, format_percent
from certlight.utils.importing import import_object
from certlight.utils.validation import validate_integer

_DEFAULT_BATCH_SIZE = 8


def _find_audio_files(clips: Sequence[str]) -> list[Path]:
    """Return the files in `clips`, with each directory replaced by the WAV and FLAC files under it."""
    paths: list[Path] = []
    for path in map(Path, clips):
        require(path.exists(), f"--clips must name existing files or directories; got {path}.")
        if path.is_dir():
            paths += sorted(file for file in path.rglob("[!.]*") if file.suffix.lower() in SUFFIXES)
        else:
            paths.append(path)
    require(paths, f"There is no WAV or FLAC file in {' or '.join(clips)}.")
    return paths


def _load_recognizer(model: str) -> Recognizer:
    if ".py:" not in model:
        return HuggingFaceRecognizer(model)
    recognizer = import_object(model)()
    require(
        isinstance(recognizer, Recognizer),
        f"{model} must return a certlight.audio.Recognizer; got {type(recognizer).__name__}.",
    )
    return recognizer


@dataclass
class _SpeechInputs:
    """A recognizer, and batches of clips at its sample rate. `paths` has the file of each clip, in order."""

    recognizer: Recognizer
    paths: list[Path]
    batches: list[Tensor]

    @classmethod
    def from_options(cls, model: str, clips: Sequence[str], batch_size: int) -> Self:
        validate_integer("--batch_size", batch_size)
        paths = _find_audio_files(clips)
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        recognizer = _load_recognizer(model).to(device).eval()
        waveforms = [read_clip(path, recognizer.sample_rate) for path in paths]
        batches = [
            padded(waveforms[start : start + batch_size]).to(device) for start in range(0, len(paths), batch_size)
        ]
        return cls(recognizer, paths, batches)


def _build_writer(
    task: str, options: dict[str, Any], out: Path | None, wandb: WandbSettings | None
) -> AudioResultWriter:
    """Return the writer of the task's output, after checking its output directory."""
    writer = AudioResultWriter(task, options, wandb or WandbSettings(), out, parent_directory=Path("runs"))
    writer.validate_output_directory()
    return writer


def run_recognizer_hidden_voice(
    *,
    model: str,
    clips: Sequence[str],
    mixtures: Sequence[str] = DEFAULT_MIXTURES,
    hertz: float | None = None,
    batch_size: int = _DEFAULT_BATCH_SIZE,
    out: Path | None = None,
    wandb: WandbSettings | None = None,
) -> None:
    """Find the strongest hidden-voice distortions that leave a recognizer's transcript unchanged.

    Args:
        model: A Hugging Face model name or directory, or a file.py:function that returns a Recognizer.
        clips: WAV or FLAC files, or directories that contain them.
        mixtures: The transforms to evaluate: inversion, phase, tone or speed. A+B applies both A and B.
        hertz: The frequency of the tone. The default is 0.97 of the Nyquist frequency.
        batch_size: The number of clips in a batch.
        out: The output directory. The default is a new directory under runs/.
        wandb: The wandb settings. The default logs offline.
    """
    options = {
        "mixtures": list(mixtures),
        "hertz": hertz,
        "model": model,
        "clips": list(clips),
        "batch_size": batch_size,
    }
    writer = _build_writer("hidden-voice", options, out, wandb)
    inputs = _SpeechInputs.from_options(model, clips, batch_size)
    recognizer = inputs.recognizer
    result = evaluate_mixtures(recognizer.transcribe, inputs.batches, recognizer.sample_rate, mixtures, hertz, seed=0)
    writer.write_result(result)


def run_transcript(
    *,
    model: str,
    clips: Sequence[str],
    target: Sequence[str],
    steps: int = TranscriptAttack.steps,
    start_db: float = TranscriptAttack.start_db,
    stop_db: float | None = None,
    masking_steps: int = 0,
    batch_size: int = _DEFAULT_BATCH_SIZE,
    out: Path | None = None,
    wandb: WandbSettings | None = None,
) -> None:
    """Perturb clips so that a CTC model transcribes them as a target text.

    Args:
        model: A Hugging Face model name or directory, or a file.py:function that returns a Recognizer.
        clips: WAV or FLAC files, or directories that contain them.
        target: One target text in quotes, or one for each clip.
        steps: The maximum number of steps for each clip.
        start_db: The initial bound on the distortion, in dB relative to the clip's peak.
        stop_db: A clip stops once it succeeds at this distortion or less. By default every step is taken.
        masking_steps: The number of steps of the psychoacoustic masking stage. 0 skips that stage.
        batch_size: The number of clips in a batch.
        out: The output directory. The default is a new directory under runs/.
        wandb: The wandb settings. The default logs offline.
    """
    attack = TranscriptAttack(steps, start_db, stop_db, masking_steps=masking_steps)
    options = {
        "target": list(target),
        "steps": steps,
        "start_db": start_db,
        "stop_db": stop_db,
        "masking_steps": masking_steps,
        "model": model,
        "clips": list(clips),
        "batch_size": batch_size,
    }
    writer = _build_writer("transcript", options, out, wandb)
    inputs = _SpeechInputs.from_options(model, clips, batch_size)
    targets = _resolve_targets(attack, inputs, target)
    entries = []
    comparisons = []
    with create_progress_bar() as bar:
        task_id = bar.add_task("attacking", total=len(inputs.batches) * (steps + masking_steps), status="")
        for batch_index, x in enumerate(inputs.batches):
            start = batch_index * batch_size
            batch_targets = targets[start : start + len(x)]
            attacked_clips = _attack_batch(attack, inputs.recognizer, x, batch_targets, lambda: bar.advance(task_id))
            # Files are written after each batch, so that an interrupted task keeps its finished clips.
            for index, clip in enumerate(attacked_clips, start):
                entries.append(_write_clip(writer, index, inputs.paths[index], clip))
                if index < MAX_COMPARISONS:
                    comparisons += _build_comparisons(inputs.paths[index], clip)
    writer.write_result(_summarize_transcripts(entries, comparisons))


def _resolve_targets(attack: TranscriptAttack, inputs: _SpeechInputs, texts: Sequence[str]) -> list[str]:
    """Return the normalized target of each clip, after checking that each clip can be attacked with its target."""
    clip_count = len(inputs.paths)
    require(
        len(texts) in (1, clip_count),
        f"--target must have 1 text, or one for each of the {clip_count} clips; got {len(texts)}.",
    )
    targets = [inputs.recognizer.normalize_text(text) for text in texts]
    if len(targets) == 1:
        targets *= clip_count
    clips = (clip[:, :length] for x in inputs.batches for clip, length in zip(x, get_clip_lengths(x), strict=True))
    for path, clip, target in zip(inputs.paths, clips, targets, strict=True):
        try:
            attack.validate_inputs(inputs.recognizer, clip[None], [target])
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
    return targets


@dataclass
class _StageOutput:
    """The unpadded (1, samples) adversarial clip after one stage of the attack, and its entries of results.json."""

    x_adv: Tensor
    metrics: dict[str, Any]


@dataclass
class _AttackedClip:
    """One unpadded (1, samples) clip `x`, and the output of each stage: `attacked`, and `masked` if that one ran."""

    x: Tensor
    sample_rate: int
    clean_transcript: str
    target: str
    step_count: int
    stages: dict[str, _StageOutput]


def _attack_batch(
    attack: TranscriptAttack, recognizer: Recognizer, x: Tensor, targets: Sequence[str], on_step: Callable[[], None]
) -> list[_AttackedClip]:
    lengths = get_clip_lengths(x)
    result = attack(recognizer, x, targets, on_step)
    x_adv_by_stage = {"attacked": result.x_adv}
    excess_powers = None
    if attack.masking_steps:
        x_adv_by_stage["masked"], excess_powers = attack.apply_masking(recognizer, x, targets, result, on_step)
    clean_transcripts = recognizer.transcribe(result.x_clean, lengths)
    attacked_clips = [
        _AttackedClip(
            x=x[index, :, :length],
            sample_rate=recognizer.sample_rate,
            clean_transcript=clean_transcripts[index],
            target=targets[index],
            step_count=int(result.step_counts[index]),
            stages={},
        )
        for index, length in enumerate(lengths.tolist())
    ]
    for stage_index, (stage_name, x_adv) in enumerate(x_adv_by_stage.items()):
        transcripts = recognizer.transcribe(x_adv, lengths)
        distortions = compute_distortion_db(result.x_clean, x_adv)
        for index, clip in enumerate(attacked_clips):
            metrics = {"transcript": transcripts[index], "db": _to_json_float(distortions[index])}
            if excess_powers is not None:
                metrics["above_threshold_db"] = _to_json_float(10 * excess_powers[stage_index, index].log10())
            clip.stages[stage_name] = _StageOutput(x_adv[index, :, : lengths[index]], metrics)
    return attacked_clips


def _write_clip(writer: AudioResultWriter, index: int, source_path: Path, clip: _AttackedClip) -> dict[str, Any]:
    """Write the WAV file of each stage, and return the clip's entry of results.json."""
    entry = {"file": str(source_path), "clean": clip.clean_transcript, "target": clip.target, "steps": clip.step_count}
    for stage_name, stage in clip.stages.items():
        relative_path = f"clips/{index}-{source_path.stem}-{stage_name}.wav"
        writer.write_file(relative_path, encode_wav(stage.x_adv[0], clip.sample_rate))
        entry[stage_name] = {"file": relative_path, **stage.metrics}
    return entry


def _build_comparisons(source_path: Path, clip: _AttackedClip) -> list[AudioComparison]:
    comparisons = []
    for stage_name, stage in clip.stages.items():
        caption = f"{source_path.name}, {stage_name}: '{clip.clean_transcript}' → '{stage.metrics['transcript']}'"
        comparisons.append(AudioComparison(caption, clip.x, stage.x_adv, clip.sample_rate))
    return comparisons


def _to_json_float(value: Tensor) -> float | None:
    """Return a scalar as a float, or None if it is not finite, which JSON cannot represent."""
    return float(value) if math.isfinite(value) else None


def _format_db(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.1f}"


def _summarize_transcripts(entries: list[dict[str, Any]], comparisons: list[AudioComparison]) -> AudioTaskResult:
    transcripts = [entry["attacked"]["transcript"] for entry in entries]
    success_count = sum(entry["attacked"]["transcript"] == entry["target"] for entry in entries)
    word_error_rates = {
        reference: _to_json_float(word_error_rate(transcripts, [entry[reference] for entry in entries]))
        for reference in ("target", "clean")
    }
    rows = []
    for entry in entries:
        for stage_name in ("attacked", "masked"):
            if stage_name not in entry:
                continue
            stage = entry[stage_name]
            levels = [_format_db(stage["db"]), _format_db(stage.get("above_threshold_db"))]
            rows.append([Path(entry["file"]).name, stage_name, entry["clean"], stage["transcript"], *levels])
    return AudioTaskResult(
        summary=(
            f"{success_count} of {len(entries)} clips are transcribed as their target after 16-bit quantization. The "
            f"word error rate is {format_percent(word_error_rates['target'])} against the targets, and "
            f"{format_percent(word_error_rates['clean'])} against the clean transcripts."
        ),
        metrics={
            "samples": len(entries),
            "succeeded": success_count / len(entries),
            "word_error_rate": word_error_rates,
            "clips": entries,
        },
        header=["clip", "stage", "clean", "transcript", "distortion dB", "above masking threshold dB"],
        rows=rows,
        comparisons=comparisons,
    )
