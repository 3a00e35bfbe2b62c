"""The exceptions that the command line prints without a traceback, and helpers that format their messages."""

import sys
from collections.abc import Iterable
from difflib import SequenceMatcher
from pathlib import Path

# The lowest similarity at which a name is suggested. Two transposed letters in a name of three give 0.67.
_MIN_SIMILARITY = 0.65
# The most valid names that an error message lists.
_MAX_CHOICES = 40
_MAX_CHOICES_WITH_SUGGESTION = 12


class CertlightError(Exception):
    """An error whose message names the cause.

    Attributes:
        status: The command line's exit status.
        on_every_rank: Whether all ranks of a job raise this error, so that only one needs to print it.
        reported: Whether the message has been printed.
    """

    status = 1
    on_every_rank = False
    reported = False

    def report(self) -> None:
        """Print the message to standard error, unless it has already been printed."""
        if not self.reported:
            print(f"certlight: {self}", file=sys.stderr, flush=True)
        self.reported = True


class InputError(CertlightError, ValueError):
    """A setting, file or tensor that cannot be used."""

    status = 2


class UnsupportedNetwork(CertlightError):
    """The bound engine has no rule for some part of this network."""


class UnsoundCertificate(CertlightError):
    """An attack found an adversarial example for a certified sample. `path` is its file, if it was saved."""

    def __init__(self, message: str, path: Path | None = None) -> None:
        super().__init__(message)
        self.path = path


class TrainingDivergedError(CertlightError):
    """The loss or the weights became NaN or infinite."""

    status = 3
    on_every_rank = True  # all ranks share the loss and the weights


def _compute_similarity(name: str, valid_name: str) -> float:
    """Return the similarity of two names, from 0 to 1. A shared config section or `.yaml` suffix does not count."""
    section, _, key = name.lower().removesuffix(".yaml").rpartition(".")
    valid_section, _, valid_key = valid_name.lower().removesuffix(".yaml").rpartition(".")
    key_similarity = SequenceMatcher(None, key, valid_key).ratio()
    if section == valid_section:
        return key_similarity
    section_similarity = SequenceMatcher(None, section, valid_section).ratio()
    if key == valid_key:
        # The right key in the wrong section is always plausible.
        return _MIN_SIMILARITY + (1 - _MIN_SIMILARITY) * section_similarity
    return key_similarity * section_similarity


def find_closest_name(name: object, valid_names: Iterable[str]) -> str | None:
    """Return the valid name of which `name` is a plausible misspelling, or None if there is no single such name."""
    similarities = {valid_name: _compute_similarity(str(name), valid_name) for valid_name in valid_names}
    max_similarity = max(similarities.values(), default=0.0)
    closest_names = [valid_name for valid_name, similarity in similarities.items() if similarity == max_similarity]
    if max_similarity < _MIN_SIMILARITY or len(closest_names) > 1:
        return None
    return closest_names[0]


def format_suggestion(name: object, valid_names: Iterable[str]) -> str:
    """Return " Did you mean 'x'?", with its leading space, or an empty string if no valid name is plausible."""
    closest_name = find_closest_name(name, valid_names)
    return "" if closest_name is None else f" Did you mean '{closest_name}'?"


def make_unknown_name_error(description: str, name: object, valid_names: Iterable[str]) -> InputError:
    """Return the error for a `name` that is not in `valid_names`, with a suggestion or the choices.

    `description` says what the name refers to, such as "attack".
    """
    valid_names = list(valid_names)
    suggestion = format_suggestion(name, valid_names)
    max_choice_count = _MAX_CHOICES_WITH_SUGGESTION if suggestion else _MAX_CHOICES
    choices = f" The choices are {', '.join(valid_names)}." if 0 < len(valid_names) <= max_choice_count else ""
    return InputError(f"Unknown {description} '{name}'.{suggestion}{choices}")


def require(condition: object, message: str) -> None:
    """Raise `InputError` unless `condition` holds. Phrase conditions so that NaN fails them."""
    if not condition:
        raise InputError(message)
