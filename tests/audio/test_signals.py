"""Clips, the waveform threat, the front end, psychoacoustic masking and the hidden-voice transforms."""

import math

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from certlight import Waveform, evaluate, margin_bounds
from certlight.attacks import MIFGSM, PGD, AutoAttack, DeepFool, Square
from certlight.audio import HiddenVoice, search_severity_levels
from certlight.audio.clips import (
    compute_distortion_db,
    encode_wav,
    get_clip_lengths,
    padded,
    quantize_clips,
    read_clip,
)
from certlight.audio.hidden_voice import SEVERITY_LEVELS, add_tone, randomize_phase, reverse_windows, scale_time
from certlight.audio.networks import LogMel, waveform_cnn
from certlight.audio.psychoacoustics import MaskingThreshold
from certlight.classifier import compute_margins
from certlight.datamodules import DataModule, DataSettings
from certlight.errors import InputError
from tests.helpers.networks import randomize_weights, search_min_margins


def make_sine(hertz, seconds=0.5, sample_rate=8000, amplitude=0.3):
    indices = torch.arange(round(seconds * sample_rate), dtype=torch.float64)
    return amplitude * torch.sin(2 * math.pi * hertz * indices / sample_rate)


@st.composite
def generate_clips(draw):
    torch.manual_seed(draw(st.integers(0, 2**31)))
    lengths = draw(st.lists(st.integers(40, 200), min_size=1, max_size=3))
    return padded([torch.rand(length).double() - 0.5 for length in lengths], 200)


@given(generate_clips(), st.integers(2, 40))
def test_reverse_windows_flips_each_window_and_is_an_involution(x, window_size):
    x_reversed = reverse_windows(x, window_size)
    assert torch.equal(x_reversed[..., :window_size], x[..., :window_size].flip(2))
    assert torch.equal(reverse_windows(x_reversed, window_size), x)


@given(generate_clips(), st.integers(3, 40), st.sampled_from([reverse_windows, randomize_phase]))
def test_window_transform_preserves_magnitude_spectrum(x, window_size, transform):
    def compute_magnitudes(clips):
        return torch.fft.rfft(clips.unfold(2, window_size, window_size)).abs()

    x_transformed = transform(x, window_size)
    torch.testing.assert_close(compute_magnitudes(x_transformed), compute_magnitudes(x))
    assert not torch.allclose(x_transformed, x)


@given(generate_clips(), st.sets(st.sampled_from(list(SEVERITY_LEVELS)), min_size=1), st.integers(1, 10))
def test_hidden_voice_preserves_padding_and_valid_range(x, transforms, level):
    x_adv = HiddenVoice.from_level(transforms, level)(x, 8000)
    assert (get_clip_lengths(x_adv) <= get_clip_lengths(x)).all()
    assert x_adv.abs().max() <= 1


def test_add_tone_has_requested_level_and_frequency():
    x = padded([make_sine(500)], 8000)
    x_adv = add_tone(x, 3900, -12, 8000)
    assert compute_distortion_db(x, x_adv).item() == pytest.approx(-12, abs=0.05)
    assert torch.fft.rfft(x_adv - x).abs().argmax() == 3900


def test_scale_time_raises_pitch_and_shortens_clip():
    x_adv = scale_time(padded([make_sine(500)], 8000), 2)
    assert torch.fft.rfft(x_adv).abs().argmax() == 1000
    assert get_clip_lengths(x_adv) == 2000


def test_search_severity_levels_continues_after_failed_level():
    x = padded([make_sine(500)])
    failing_levels_db = (-18, 0, 6)

    def predict(clips):
        distortions = compute_distortion_db(x, clips).clamp(min=-99).tolist()
        return [round(distortion) in failing_levels_db for distortion in distortions]

    is_success, strongest_clips = search_severity_levels(predict, x, 8000, ["tone"])
    assert is_success[0].tolist() == [level_db not in failing_levels_db for level_db in SEVERITY_LEVELS["tone"]]
    assert compute_distortion_db(x, strongest_clips).item() == pytest.approx(-3, abs=0.05)


@pytest.mark.parametrize(
    ("mixture", "x", "message"),
    [
        (HiddenVoice(tone=-10, hertz=8000), torch.rand(1, 1, 99), "below the Nyquist frequency, 4000 Hz; got 8000"),
        (HiddenVoice(speed=2), torch.zeros(1, 1, 99), "silent"),
        (HiddenVoice(speed=2), torch.zeros(1, 1, 0), "empty"),
        (HiddenVoice(speed=2), torch.full((1, 1, 9), math.nan), "peak of nan"),
        (HiddenVoice(inversion=0.01), torch.rand(1, 1, 99), "window_size must be >= 2 samples; got 0"),
    ],
)
def test_hidden_voice_rejects_invalid_input(mixture, x, message):
    with pytest.raises(InputError, match=message):
        mixture(x, 8000)


@pytest.mark.parametrize(
    "attack",
    [PGD(3), MIFGSM(3), Square(8), DeepFool(3), AutoAttack(steps=2, queries=2)],
    ids=lambda attack: attack.name,
)
def test_attack_preserves_padding(attack):
    x = padded([torch.rand(10) - 0.5, torch.tensor([0.3, 0, 0.2, 0, 0])], 16)
    network = nn.Sequential(nn.Flatten(), nn.Linear(16, 4))
    x_adv = attack(network, x, network(x).argmax(1), Waveform(0.5))
    assert (x_adv != x).any()
    assert not x_adv[0, 0, 10:].any()
    assert not x_adv[1, 0, 5:].any()


def test_waveform_threat_excludes_padding_but_not_trailing_silence():
    x = padded([torch.rand(10) - 0.5, torch.tensor([0.3, 0, 0.2, 0, 0])], 16)
    assert get_clip_lengths(x).tolist() == [10, 5]
    assert not Waveform(0.5).contains(x, x + 0.1).any()


def test_waveform_cnn_bounds_are_sound():
    network = randomize_weights(waveform_cnn((1, 400), 3, 2000, 4)).double()
    x = padded([make_sine(300, 0.03)], 400)
    y = torch.tensor([0])
    threat = Waveform(0.01)
    assert (margin_bounds(network, x, y, threat, "crown") <= search_min_margins(network, x, y, threat) + 1e-9).all()


def test_waveform_bounds_exclude_padding():
    network = nn.Sequential(nn.Flatten(), nn.Linear(400, 2)).double()
    x = padded([make_sine(300, 0.03)], 400)
    y = torch.tensor([0])
    max_margin_decrease = 0.01 * network[1].weight.diff(dim=0)[0, :240].abs().sum()
    expected = compute_margins(network(x), y)[0, 1] - max_margin_decrease
    torch.testing.assert_close(margin_bounds(network, x, y, Waveform(0.01))[0, 1], expected)
    assert evaluate(network, [(x, network(x).argmax(1))], Waveform(1e-5)).certified == 1


def test_log_mel_matches_stft():
    log_mel = LogMel(8000)
    x = torch.randn(2, 1, 1000) / 10
    power = torch.stft(x[:, 0], 256, 128, window=torch.hann_window(256), center=False, return_complex=True).abs() ** 2
    torch.testing.assert_close(log_mel(x), (log_mel.filterbank @ power + 1e-4).log(), atol=1e-4, rtol=1e-4)


def test_log_mel_peaks_in_band_of_tone():
    mel_fraction = math.log10(1 + 1000 / 700) / math.log10(1 + 3600 / 700)
    band_levels = LogMel(8000)(make_sine(1000).float().view(1, 1, -1)).mean(2)
    assert band_levels.argmax() == round(41 * mel_fraction) - 1


def test_masking_threshold_covers_only_nearby_frequencies():
    masking = MaskingThreshold.from_clip(make_sine(1000, 1, 16000), 16000)
    # The peak bin at 96 dB plus its two neighbors at 90 dB, minus 6.025, minus 0.275 for each of 8.51 Bark.
    expected_db = 96 + 10 * math.log10(1.5) - 6.025 - 0.275 * 8.51
    assert 10 * masking.threshold[15, 128].log10().item() == pytest.approx(expected_db, abs=0.05)
    envelope = torch.hann_window(16000)
    assert masking.compute_excess_power(envelope * make_sine(1080, 1, 16000, 0.003)) == 0
    assert masking.compute_excess_power(envelope * make_sine(300, 1, 16000, 0.003)) > 0


def test_audio_directory_unifies_rates_depths_channels_and_lengths(tmp_path):
    formats = [
        ("a.wav", 8000, "PCM_16", 1),
        ("b.WAV", 8000, "PCM_U8", 1),
        ("c.flac", 44100, "PCM_24", 2),
        ("d é.wav", 16000, "FLOAT", 6),
    ]
    for label, seconds in (("long", 0.5), ("short", 0.25)):
        (tmp_path / label).mkdir()
        (tmp_path / label / "._a.wav").write_text("AppleDouble metadata")
        for name, sample_rate, subtype, channel_count in formats:
            channels = np.tile(make_sine(440, seconds, sample_rate)[:, None], channel_count)
            soundfile.write(tmp_path / label / name, channels, sample_rate, subtype)
    data = DataModule(DataSettings(str(tmp_path), audio=True, test_fraction=1.0))
    data.setup()
    x, y = data.draw_samples("test", 8)
    assert data.splits.sample_rate == 8000
    assert data.splits.classes == ["long", "short"]
    assert x.shape == (8, 1, 4000)
    assert torch.equal(get_clip_lengths(x), 4000 - 2000 * y)
    assert (x[:, 0, 20:1980] - make_sine(440)[20:1980]).abs().max() < 0.01


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([], "empty"),
        ([0, 0], "silent"),
        ([0.1, math.nan], "not finite"),
        ([9000], "full scale"),
        ([0.1] * 61_000, "at most 60"),
        (None, "Cannot read"),
    ],
)
def test_read_clip_names_invalid_file(samples, message, tmp_path):
    path = tmp_path / "invalid.wav"
    if samples is None:
        path.write_text("text")
    else:
        soundfile.write(path, np.array(samples, float), 1000, "FLOAT")
    with pytest.raises(InputError, match=message) as error:
        read_clip(path, 1000)
    assert "invalid.wav" in str(error.value)


def test_encode_wav_round_trips_quantized_clip(tmp_path):
    clip = torch.cat([2 * torch.rand(99) - 1, torch.tensor([1.0, -1])])
    (tmp_path / "clip.wav").write_bytes(encode_wav(clip, 8000))
    assert torch.equal(read_clip(tmp_path / "clip.wav", 8000), quantize_clips(clip))
