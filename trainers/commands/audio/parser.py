"""The `audio` command, which selects an attack on speaker verification, wake-word detection or speech recognition."""

import inspect
from collections.abc import Callable, Sequence

from certlight.errors import make_unknown_name_error
from certlight.trainers.commands.audio.classifier_tasks import run_classifier_hidden_voice, run_speakers, run_wake_word
from certlight.trainers.commands.audio.speech_tasks import run_recognizer_hidden_voice, run_transcript
from certlight.trainers.commands.function_parser import run_function

_RUN_USAGE = "RUN [options] [--section.key VALUE ...]"
_MODEL_USAGE = "--model MODEL --clips CLIP ..."
_USAGES = {
    "speakers": _RUN_USAGE,
    "wake-word": _RUN_USAGE,
    "hidden-voice": f"{_RUN_USAGE} | {_MODEL_USAGE}",
    "transcript": f"{_MODEL_USAGE} --target TEXT [options]",
}


def run_audio_task(arguments: Sequence[str]) -> None:
    """Run the audio task that the first of `arguments` names."""
    tasks = _select_tasks(arguments)
    if not arguments or arguments[0] in ("-h", "--help"):
        print("usage: certlight audio TASK [...]\n")
        for name, task in tasks.items():
            summary = (inspect.getdoc(task) or "").partition("\n")[0]
            print(f"  {name:14}{summary}")
        return
    task_name, *task_arguments = arguments
    if task_name not in tasks:
        raise make_unknown_name_error("audio task", task_name, tasks)
    run_function(tasks[task_name], f"audio {task_name}", task_arguments, _USAGES[task_name])


def _select_tasks(arguments: Sequence[str]) -> dict[str, Callable[..., None]]:
    """Return the function of each task. `hidden-voice` attacks a recognizer if the arguments name one, else a run."""
    uses_recognizer = any(
        argument.partition("=")[0] in ("--model", "--clips", "--help", "-h") for argument in arguments
    )
    return {
        "speakers": run_speakers,
        "wake-word": run_wake_word,
        "hidden-voice": run_recognizer_hidden_voice if uses_recognizer else run_classifier_hidden_voice,
        "transcript": run_transcript,
    }
