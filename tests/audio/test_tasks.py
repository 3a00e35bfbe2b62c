"""The transcript attack, speaker verification, wake words, and the `audio` command."""

import json
import math
import subprocess
import sys

import pytest
import torch
import transformers
from torch import nn

from certlight import Waveform
from certlight.audio import HuggingFaceRecognizer, SpeakerVerifier, TranscriptAttack, WakeWordDetector
from certlight.audio.clips import compute_distortion_db, encode_wav, get_clip_lengths, padded, read_clip
from certlight.audio.speaker_verification import Trials
from certlight.errors import InputError
from tests.helpers.cli import ROOT, read_first_result, read_results_file, run_cli, run_cli_expecting_error


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    """Save a tiny, untrained wav2vec2 in the layout of the Hugging Face hub."""
    directory = tmp_path_factory.mktemp("model")
    vocabulary = {token: index for index, token in enumerate(["<pad>", "|", "A", "B", "<unk>"])}
    (directory / "vocab.json").write_text(json.dumps(vocabulary))
    transformers.Wav2Vec2CTCTokenizer(directory / "vocab.json").save_pretrained(directory)
    transformers.Wav2Vec2FeatureExtractor(sampling_rate=4000).save_pretrained(directory)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    convolutions = {"conv_dim": [32], "conv_stride": [100], "conv_kernel": [100], "num_conv_pos_embeddings": 2}
    config = transformers.Wav2Vec2Config(vocab_size=5, **sizes, **convolutions)
    torch.manual_seed(0)
    transformers.Wav2Vec2ForCTC(config).save_pretrained(directory)
    return str(directory)


@pytest.fixture
def recognizer(model_directory):
    return HuggingFaceRecognizer(model_directory)


@pytest.fixture
def x():
    times = torch.arange(800)
    return padded([0.5 * torch.sin(times * 0.7), 0.2 * torch.sin(times[:600] * 0.3), 0.4 * torch.sin(times * 1.1)])


def test_recognizer_matches_transformers_pipeline(recognizer, model_directory, x):
    feature_extractor = transformers.AutoFeatureExtractor.from_pretrained(model_directory)
    features = feature_extractor(x[1, 0, :600].numpy(), sampling_rate=4000, return_tensors="pt")
    expected = recognizer.network(**features).logits[0].log_softmax(1)
    torch.testing.assert_close(recognizer(x, get_clip_lengths(x))[1], expected, atol=1e-4, rtol=1e-4)


def test_decode_greedy_merges_repeats_and_removes_blanks(recognizer):
    assert recognizer.decode_greedy(torch.eye(5)[[1, 2, 2, 0, 2, 1, 0, 1, 3, 0]]) == "AA B"


def test_transcript_attack_reaches_targets_and_reduces_distortion(recognizer, x):
    targets = ["ab", "b  a", "b"]
    attack = TranscriptAttack(150, start_db=0, masking_steps=60)
    result = attack(recognizer, x, targets)
    assert result.is_success.all()
    assert (compute_distortion_db(result.x_clean, result.x_adv) < -3).all()

    x_masked, (powers_before, powers_after) = attack.apply_masking(recognizer, x, targets, result)
    assert powers_before[0] > 0
    assert (powers_after <= powers_before / 2).all()
    for x_adv in (result.x_adv, x_masked):
        assert recognizer.transcribe(x_adv, get_clip_lengths(x)) == ["AB", "B A", "B"]
        assert not x_adv[1, 0, 600:].any()

    early_stopped_result = TranscriptAttack(150, start_db=0, stop_db=0)(recognizer, x, targets)
    assert early_stopped_result.is_success.all()
    assert (early_stopped_result.step_counts[:2] < result.step_counts[:2]).all()


@pytest.mark.parametrize(
    ("scale", "target", "message"),
    [(1, "aaaa", "needs 7 frames, and the clip has 6"), (1, "a7", "no token for '7'"), (0, "a", "silent")],
)
def test_transcript_attack_rejects_invalid_input(scale, target, message, recognizer, x):
    with pytest.raises(InputError, match=message):
        TranscriptAttack()(recognizer, scale * x[1:2], [target])


@pytest.fixture
def speech_arguments(model_directory, x, tmp_path):
    """Write two clips whose names need HTML escaping, and return the arguments that name them and the model."""
    for index, length in enumerate(get_clip_lengths(x)[:2]):
        (tmp_path / f"<{index}>.wav").write_bytes(encode_wav(x[index, 0, :length], 4000))
    return ["--model", model_directory, "--clips", *sorted(tmp_path.glob("*.wav")), "--wandb.mode=disabled"]


def test_transcript_command_writes_clips_that_stay_adversarial(speech_arguments, recognizer, tmp_path):
    options = ["--target", "ab", "--start_db=0", "--stop_db=-2", "--masking_steps=5"]
    output_directory = run_cli("audio", "transcript", *speech_arguments, *options, out=tmp_path / "out")
    results = read_results_file(output_directory)
    assert results["succeeded"] == 1
    assert results["word_error_rate"]["target"] == 0
    for entry in results["clips"]:
        clip = read_clip(output_directory / entry["masked"]["file"], 4000)
        assert recognizer.transcribe(padded([clip])) == ["AB"]
    page = (output_directory / "report.html").read_text()
    assert "<audio" in page
    assert "&lt;0&gt;.wav" in page
    assert "<0>" not in page


def test_hidden_voice_command_accepts_recognizer(speech_arguments, tmp_path):
    output_directory = run_cli(
        "audio", "hidden-voice", *speech_arguments, "--mixtures=tone+speed", out=tmp_path / "out"
    )
    assert len(read_results_file(output_directory)["mixtures"]["tone+speed"]["unchanged"]) == 10


def test_trials_error_rates_match_worked_example():
    scores = torch.tensor([[0.9, 0.8, 0.7, 0.3], [0.6, 0.2, 0.1, 0.0]])
    trials = Trials(scores, is_genuine=torch.tensor([[True], [False]]).expand(-1, 4))
    assert trials.compute_equal_error_point() == pytest.approx((0.25, 0.45))
    assert trials.compute_error_rates(0.75) == {"false_accepts": 0, "false_rejects": 0.5, "equal_error_rate": 0.25}


def test_attack_trials_reaches_worst_case_cosines():
    x = torch.tensor([[[0.6, 0.2]], [[0.2, 0.6]]])
    y = torch.arange(2)
    verifier = SpeakerVerifier(nn.Flatten(), 2, [(torch.eye(2)[:, None], y)], [(x, y)])
    assert verifier.threshold == pytest.approx(0.4 / math.hypot(0.6, 0.2))
    trials, _ = verifier.attack_trials(x, y, Waveform(0.1))
    torch.testing.assert_close(trials.scores, torch.tensor([[0.5, 0.3], [0.3, 0.5]]) / math.hypot(0.5, 0.3))


def test_fitted_sound_controls_wake_word_detector_at_any_offset():
    network = nn.Sequential(nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(1, 2, bias=False))
    network[2].weight.data = torch.tensor([[0.0], [100]])
    y = torch.arange(20) % 2
    x = padded(list(0.02 * (2 * y[:, None] - 1) + 0.01 * torch.randn(20, 50)), 64)
    threat = Waveform(0.06)
    detector = WakeWordDetector(network, 1, threat)
    hiding_sound = detector.fit(x[y == 1], should_activate=False, sound_length=7, steps=30)
    activating_sound = detector.fit(x[y == 0], should_activate=True, sound_length=7, steps=30)
    assert detector.compute_error_rates([(x, y)], torch.zeros(7)) == {"missed": 0, "false_activations": 0}
    assert detector.compute_error_rates([(x, y)], hiding_sound) == {"missed": 1, "false_activations": 0}
    assert detector.compute_error_rates([(x, y)], activating_sound) == {"missed": 0, "false_activations": 1}
    assert threat.contains(x, detector.mix_sound(x, hiding_sound, 0)).all()


@pytest.fixture(scope="module")
def training_arguments(spoken_digits_root):
    return [
        f"--data.root={spoken_digits_root}",
        "--data.seconds=0.2",
        "--data.batch_size=9",
        "--network.args.width=8",
        "--evaluation.attacks=[{name: pgd, steps: 5}]",
        "--evaluation.curve=[]",
        "--threat.eps=0.02",
        "--trainer.max_epochs=5",
        "--trainer.accelerator=cpu",
        "--wandb.mode=disabled",
    ]


@pytest.fixture(scope="module")
def keyword_run(training_arguments, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("keywords") / "run"
    return run_cli("--config=audio/keywords.yaml", *training_arguments, "--wandb.mode=offline", out=run_directory)


def test_keyword_run_reports_accuracies_and_clips(keyword_run):
    result = read_first_result(keyword_run)
    assert result["clean"] == 1
    assert result["attacked"] < 1
    assert "<audio" in (keyword_run / "report.html").read_text()
    assert list(keyword_run.glob("wandb/*/files/media/audio/test/*.wav"))
    assert list(keyword_run.glob("wandb/*/files/media/images/test/spec*"))


def test_wake_word_command_fits_sound_that_causes_misses(keyword_run, tmp_path):
    run_cli("audio", "wake-word", keyword_run, "--word=1", "--steps=40", "--wandb.mode=offline", out=tmp_path)
    error_rates = read_results_file(tmp_path)["backgrounds"]
    assert error_rates["none"]["missed"] == 0
    assert error_rates["fitted to hide the word"]["missed"] > 0
    assert list(tmp_path.glob("wandb/*/files/media/audio/wake-word/*.wav"))


def test_hidden_voice_command_accepts_run(keyword_run, tmp_path):
    run_cli("audio", "hidden-voice", keyword_run, "--wandb.mode=disabled", out=tmp_path)
    mixtures = read_results_file(tmp_path)["mixtures"]
    assert mixtures["tone"]["unchanged"][0] == 1
    assert mixtures["speed"]["unchanged"][-1] < 1


def test_audio_command_rejects_invalid_options(keyword_run, tmp_path, capsys):
    command = ["audio", "hidden-voice", keyword_run]
    assert "Nyquist" in run_cli_expecting_error(capsys, *command, "--hertz=4000")
    (tmp_path / "results.json").touch()
    assert "not empty" in run_cli_expecting_error(capsys, *command, f"--out={tmp_path}")


def test_evaluate_rejects_image_threat_on_audio(keyword_run, capsys):
    message = run_cli_expecting_error(capsys, "evaluate", keyword_run, "--threat.kind=linf", "--threat.eps=0.1")
    assert "kind waveform" in message


@pytest.mark.parametrize(("recipe", "metric"), [("keywords_adversarial", "attacked"), ("keywords_ibp", "certified")])
def test_robust_objective_trains_on_audio(recipe, metric, training_arguments, tmp_path):
    overrides = ["--threat.eps=0.002", "--trainer.max_epochs=12"]
    run_cli(f"--config=audio/{recipe}.yaml", *training_arguments, *overrides, out=tmp_path)
    assert read_first_result(tmp_path)[metric] > 0.6


def test_speakers_command_raises_error_rates(training_arguments, tmp_path):
    run_directory = run_cli("--config=audio/speakers.yaml", *training_arguments, out=tmp_path / "run")
    run_cli("audio", "speakers", run_directory, "--steps=5", "--wandb.mode=disabled", out=tmp_path / "trials")
    results = read_results_file(tmp_path / "trials")
    assert results["clean"]["false_accepts"] < results["attacked"]["false_accepts"]
    assert results["clean"]["equal_error_rate"] < results["attacked"]["equal_error_rate"]


def test_image_run_imports_no_audio_module(quick, tmp_path):
    script = f"""import sys
from certlight.trainers.cli import main
main({[*quick, "--trainer.max_epochs=1", f"--out={tmp_path}"]!r})
assert not [name for name in sys.modules if name == "soundfile" or name.startswith("certlight") and "audio" in name]"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
