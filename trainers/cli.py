"""The command line. A command is imported when it runs, so that `list`, `--help` and `--version` need no torch."""

import atexit
import gc
import inspect
import sys
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from certlight import __version__
from certlight.errors import CertlightError, make_unknown_name_error

USAGE = """\
certlight trains robust classifiers, and bounds their robust accuracy with attacks and certificates.
In a clone, `python train.py` is the same program as `certlight`.

  certlight --config ibp.yaml [--out DIRECTORY] [--section.key VALUE ...]
                                 train, evaluate and report; the same --out resumes
  certlight evaluate RUN [...]   evaluate a run again, or under other threats and attacks
  certlight evaluate --network.weights FILE [...]
                                 evaluate a network that was trained elsewhere
  certlight compare RUN RUN ...  write one table and one plot of several runs
  certlight sweep FILE --out DIRECTORY
                                 search hyperparameters on validation data; the same --out resumes
  certlight patch RUN [...]      fit a universal patch, save it and evaluate the run under it
  certlight audio TASK [...]     run an audio attack: speakers, wake-word, hidden-voice or transcript
  certlight export RUN           write plain weights, ONNX and VNN-LIB
  certlight list                 list the recipes

--config takes a path or the name of a recipe, and may be repeated. Its sections are data, network, threat, objective,
optimizer, evaluation, trainer, wandb and memory. The command line overrides them, as in --threat.eps 8/255.
Your own network, data, objective, threat, attack, certifier or defense is named as file.py:Class.

  certlight --config ibp.yaml --print_config   print every setting with its value
  certlight --config ibp.yaml --help           explain every setting
  certlight COMMAND --help                     explain a command's options
"""

# For each command, its module in `commands` and its function. A function whose only parameter is `arguments` parses
# them itself. For any other, `function_parser` derives the options from the signature.
COMMANDS = {
    "train": ("train", "train"),
    "evaluate": ("evaluate", "evaluate"),
    "compare": ("compare", "compare_runs"),
    "sweep": ("sweep", "run_sweep"),
    "patch": ("fit_patch", "fit_patch"),
    "audio": ("audio.parser", "run_audio_task"),
    "export": ("export", "export_run"),
    "list": ("list_recipes", "list_recipes"),
}
_INTERRUPTED_STATUS = 130


def run_command(arguments: Sequence[str]) -> None:
    """Run the command that `arguments` name. It is `train` if they start with an option."""
    if not arguments or arguments[0] in ("-h", "--help"):
        print(USAGE, end="")
        return
    if arguments[0] == "--version":
        print(f"certlight {__version__}")
        return
    command, *command_arguments = ["train", *arguments] if arguments[0].startswith("-") else arguments
    if command not in COMMANDS:
        raise make_unknown_name_error("command", command, COMMANDS)
    module_name, function_name = COMMANDS[command]
    function = getattr(_import_command_module(module_name), function_name)
    parameter_names = list(inspect.signature(function).parameters)
    if parameter_names == ["arguments"]:
        function(command_arguments)
    elif not parameter_names and not command_arguments:
        function()
    else:
        from certlight.trainers.commands.function_parser import run_function  # jsonargparse is slow to import

        run_function(function, command, command_arguments)


def _import_command_module(module_name: str) -> ModuleType:
    """Import a command. If that loads torch, keep the garbage collector away from the objects that it creates.

    torch and Lightning create many permanent objects, and scanning them again and again takes seconds.
    """
    qualified_name = f"certlight.trainers.commands.{module_name}"
    if "torch" in sys.modules or not gc.isenabled():
        return import_module(qualified_name)
    gc.disable()
    try:
        return import_module(qualified_name)
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # or Triton would report its uncollected objects as leaks


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command line, by default the process's. An expected error is printed on one line, without a traceback."""
    try:
        run_command(sys.argv[1:] if arguments is None else arguments)
    except CertlightError as error:
        error.report()
        sys.exit(error.status)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED_STATUS)
