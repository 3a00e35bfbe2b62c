"""Compares a clip before and after a perturbation, as playable audio and as spectrograms."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor

from certlight.audio.clips import encode_wav, get_clip_lengths, quantize_clips
from certlight.evaluation import AdversarialExample
from certlight.trainers.reporting import plots
from certlight.trainers.reporting.images import format_example_caption, to_data_uri

# The number of clips that a report shows.
MAX_COMPARISONS = 4


class AudioComparison(NamedTuple):
    """A clean clip and its perturbed version. `before` and `after` have shape (1, samples), and may be padded."""

    caption: str
    before: Tensor
    after: Tensor
    sample_rate: int

    def get_unpadded_clips(self) -> dict[str, Tensor]:
        """Return both clips by name as (samples,) CPU tensors, truncated to the length of the clean one."""
        length = int(get_clip_lengths(self.before[None]))
        return {"before": self.before[0, :length].float().cpu(), "after": self.after[0, :length].float().cpu()}

    def plot_spectrograms(self) -> Figure:
        """Plot both clips and their difference on one scale, in dB relative to the clean spectrogram's peak."""
        clips = self.get_unpadded_clips()
        clips["difference"] = clips["after"] - clips["before"]
        window_size = 2 * round(0.016 * self.sample_rate)
        magnitudes = torch.stft(
            torch.stack(list(clips.values())),
            window_size,
            hop_length=window_size // 4,
            window=torch.hann_window(window_size),
            pad_mode="constant",
            return_complex=True,
        ).abs()
        spectrograms_db = 20 * (magnitudes / magnitudes[0].max()).clamp(min=1e-6).log10()
        seconds = len(clips["before"]) / self.sample_rate
        nyquist_kilohertz = self.sample_rate / 2000
        extent = (0, seconds, 0, nyquist_kilohertz)
        figure = Figure((7.5, 2), layout="constrained")
        for axes, name, spectrogram in zip(figure.subplots(1, 3, sharey=True), clips, spectrograms_db, strict=True):
            image = axes.imshow(
                spectrogram.numpy(), cmap="magma", origin="lower", aspect="auto", extent=extent, vmin=-90, vmax=0
            )
            axes.set_title(name, fontsize=9)
            axes.set(xlabel="seconds", ylabel="kHz" if name == "before" else "")
        figure.colorbar(image, label="dB")
        return figure

    def to_template_values(self) -> dict[str, Any]:
        """Return the values that templates/clips.html shows, with the audio and the plot as data URIs."""
        sounds = {
            name: to_data_uri(encode_wav(clip, self.sample_rate), "audio/wav")
            for name, clip in self.get_unpadded_clips().items()
        }
        image = to_data_uri(plots.encode_figure(self.plot_spectrograms(), "png"), "image/png")
        return {"caption": self.caption, "sounds": sounds, "image": image}


def build_audio_comparisons(
    examples: Sequence[AdversarialExample], classes: Sequence[str], sample_rate: int
) -> list[AudioComparison]:
    """Build a comparison for each of the first `MAX_COMPARISONS` adversarial examples."""
    return [
        AudioComparison(format_example_caption(example, classes), example.clean, example.adversarial, sample_rate)
        for example in examples[:MAX_COMPARISONS]
    ]


def to_wandb_media(comparisons: Sequence[AudioComparison]) -> dict[str, Any]:
    """Convert `comparisons` to wandb audio and images, keyed by the name under which they are logged."""
    import wandb  # slow to import

    if not comparisons:
        return {}
    clips = [
        wandb.Audio(quantize_clips(clip).numpy(), comparison.sample_rate, f"{comparison.caption} ({name})")
        for comparison in comparisons
        for name, clip in comparison.get_unpadded_clips().items()
    ]
    spectrograms = [
        wandb.Image(plots.to_image(comparison.plot_spectrograms()), caption=comparison.caption)
        for comparison in comparisons
    ]
    return {"clips": clips, "spectrograms": spectrograms}
