"""Measures the fraction of each audio attack's time that is spent in the model's forward and backward passes."""

import argparse
import time
from pathlib import Path

import torch
from torch import nn

from benchmarks.helpers.timing import measure_seconds
from certlight import Waveform
from certlight.attacks import PGD
from certlight.audio import (
    HuggingFaceRecognizer,
    SpeakerVerifier,
    TranscriptAttack,
    WakeWordDetector,
    search_severity_levels,
)
from certlight.audio.clips import padded, read_clip
from certlight.audio.hidden_voice import SEVERITY_LEVELS
from certlight.audio.networks import keyword_cnn, speaker_net
from certlight.audio.speaker_verification import EmbeddingExtractor
from certlight.trainers.runtime.performance import tune_process

THREAT = Waveform(0.002)
TRANSFORMS = list(SEVERITY_LEVELS)


class ModelTimer:
    """Times a module's passes with hooks. A backward pass lasts from the output's gradient to the input's."""

    def __init__(self, model: nn.Module):
        self.reset_counters()
        model.register_forward_pre_hook(self.on_forward_start)
        model.register_forward_hook(self.on_forward_end)

    def reset_counters(self):
        self.model_seconds = 0.0
        self.pass_count = 0
        self.clip_count = 0

    def start_timer(self, *_):
        self.start_time = time.perf_counter()

    def stop_timer(self, *_):
        self.model_seconds += time.perf_counter() - self.start_time

    def on_forward_start(self, module, inputs):
        x = inputs[0].view_as(inputs[0])
        self.pass_count += 1
        self.clip_count += len(x)
        if x.requires_grad:
            x.register_hook(self.stop_timer)
        self.start_timer()
        return x

    def on_forward_end(self, module, inputs, output):
        self.stop_timer()
        logits = getattr(output, "logits", output)
        if logits.requires_grad:
            logits.register_hook(self.start_timer)

    def measure_workload(self, name, workload):
        """Run `workload`, and print its duration and the fraction of it that the model took."""
        self.reset_counters()
        total_seconds = measure_seconds(workload)
        print(
            f"{name:34}{total_seconds:7.2f} s  {100 * self.model_seconds / total_seconds:5.1f}% in the model  "
            f"{self.clip_count / self.pass_count:5.0f} clips per pass",
            flush=True,
        )


def benchmark_classifiers(batch_size):
    x = padded([0.1 * torch.randn(length) for length in torch.randint(2000, 6400, (batch_size,))], 6400)
    y = torch.arange(batch_size) % 6
    keyword_network = keyword_cnn((1, 6400), 6, 8000).eval()
    speaker_network = speaker_net((1, 6400), 6, 8000).eval()
    timer = ModelTimer(keyword_network)
    detector = WakeWordDetector(keyword_network, 0, THREAT)
    verifier = SpeakerVerifier(EmbeddingExtractor(speaker_network), 6, [(x, y)], [(x, y)])

    def predict_labels(clips):
        return keyword_network(clips).argmax(1).tolist()

    # Warm up: the first calls prepare kernels and load libraries.
    PGD(2)(keyword_network, x, y, THREAT)
    detector.fit(x, True, 2000, 2)
    timer.measure_workload("keywords, PGD", lambda: PGD(20, early_stop=False)(keyword_network, x, y, THREAT))
    timer.measure_workload("wake word, fitting a sound", lambda: detector.fit(x, True, 2000, 100))
    timer.measure_workload(
        "hidden voice, keywords", lambda: search_severity_levels(predict_labels, x, 8000, TRANSFORMS)
    )
    ModelTimer(verifier.embed).measure_workload("speakers", lambda: verifier.attack_trials(x, y, THREAT, 10))


def benchmark_recognizer(model_name, clip_directory):
    recognizer = HuggingFaceRecognizer(model_name)
    attack = TranscriptAttack(5, masking_steps=5)
    x = padded([read_clip(path, recognizer.sample_rate) for path in sorted(clip_directory.glob("*.wav"))])
    targets = ["go"] * len(x)
    timer = ModelTimer(recognizer.network)
    results = []
    timer.measure_workload("transcript", lambda: results.append(attack(recognizer, x, targets)))
    # The masking stage skips failures, so every clip is marked as a success.
    result = results[0]._replace(is_success=torch.ones(len(x), dtype=torch.bool))
    timer.measure_workload("masking", lambda: attack.apply_masking(recognizer, x, targets, result))
    timer.measure_workload(
        "hidden voice, recognizer",
        lambda: search_severity_levels(recognizer.transcribe, x, recognizer.sample_rate, TRANSFORMS),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clips", type=Path, help="A directory of WAV files for the recognizer.")
    parser.add_argument("--model", default="facebook/wav2vec2-base-960h")
    options = parser.parse_args()
    tune_process()
    benchmark_classifiers(300)
    if options.clips:
        benchmark_recognizer(options.model, options.clips)
