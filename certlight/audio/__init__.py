"""Robustness of audio models. Clips are (batch, 1, samples) waveforms in [-1, 1], padded at the end with zeros."""

from certlight.audio.hidden_voice import HiddenVoice, search_severity_levels
from certlight.audio.recognizers import HuggingFaceRecognizer, Recognizer
from certlight.audio.speaker_verification import SpeakerVerifier
from certlight.audio.transcript_attack import TranscriptAttack
from certlight.audio.wake_word import WakeWordDetector

__all__ = [
    "HiddenVoice",
    "HuggingFaceRecognizer",
    "Recognizer",
    "SpeakerVerifier",
    "TranscriptAttack",
    "WakeWordDetector",
    "search_severity_levels",
]
