"""The `sweep` command: a grid or Optuna search on validation data. Only its best trial sees the test split."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from certlight.errors import require
from certlight.trainers.config.identity import ConfigDict
from certlight.trainers.config.parser import parse_config
from certlight.trainers.config.yaml_io import format_yaml
from certlight.trainers.reporting.comparison import write_comparison
from certlight.trainers.reporting.comparison_rows import load_comparison_rows
from certlight.trainers.reporting.console import console
from certlight.trainers.runtime.run_directory import CONFIG, create_run_directory, lock_directory, read_config
from certlight.trainers.sweeps import launcher
from certlight.trainers.sweeps.scoring import TrialScorer
from certlight.trainers.sweeps.search import propose_values
from certlight.trainers.sweeps.settings import SweepSettings
from certlight.trainers.sweeps.state import SweepState, Trial
from certlight.utils.atomic_io import write_text

# At most this many values of each parameter are validated before the first trial.
_MAX_VALIDATED_VALUES = 50


def run_sweep(file: Path, *, out: Path | None = None, overrides: Sequence[str] = ()) -> None:
    """Search hyperparameters on validation data, and evaluate the best trial on the test split.

    Args:
        file: The sweep file, such as examples/sweep.yaml.
        out: The output directory. Repeating it resumes the sweep. The default is a new one under runs/.
        overrides: The --section.key VALUE arguments that every trial gets.
    """
    sweep = SweepSettings.from_file(file)
    base_arguments = [*(f"--config={recipe}" for recipe in sweep.recipes), *overrides]
    first_config = _validate_parameters(sweep, base_arguments)
    directory = out or create_run_directory(Path("runs"), "sweep")
    with lock_directory(directory):
        state = SweepState.from_directory(directory, sweep, first_config)
        runner = _TrialRunner(sweep.seeds, [*base_arguments, *_get_split_arguments(directory)], directory)
        runner.validate_finished_trials(state.trials)
        scorer = TrialScorer(directory, sweep.metric)
        scorer.update_scores(state.trials)
        state.write_file()
        for number in range(len(state.trials) + 1, sweep.trial_count + 1):
            values = propose_values(sweep, state.trials)
            console.print(f"\nTrial {number} of {sweep.trial_count}: {_format_values(values)}", soft_wrap=True)
            state.trials.append(runner.run_trial(number, values))
            scorer.update_scores(state.trials)
            state.write_file()
        best_trial = _report_trials(state.trials, scorer.metric, directory)
        runner.evaluate_on_test_split(best_trial)


def _validate_parameters(sweep: SweepSettings, base_arguments: Sequence[str]) -> ConfigDict:
    """Parse each parameter's values before any training, and return the config with the first value of each."""
    candidates = {
        key: space[:_MAX_VALIDATED_VALUES] if isinstance(space, list) else [space["min"], space["max"]]
        for key, space in sweep.parameters.items()
    }
    first_values = {key: values[0] for key, values in candidates.items()}
    for key, values in candidates.items():
        for value in values[1:]:
            parse_config([*base_arguments, *_to_arguments({**first_values, key: value})])
    return parse_config([*base_arguments, *_to_arguments(first_values)]).config_dict


def _get_split_arguments(sweep_directory: Path) -> list[str]:
    """Return the arguments that give new trials the validation split of those in `sweep_directory`."""
    config_path = min(sweep_directory.glob(f"trial-*/{CONFIG}"), default=None)
    if config_path is None:
        return []
    return [f"--data.split_version={read_config(config_path.parent)['data']['split_version'] or 1}"]


def _report_trials(trials: Sequence[Trial], metric: str, sweep_directory: Path) -> Trial:
    """Compare the trials that did not diverge, write the values of the best to best.yaml, and return it."""
    scored_trials = [trial for trial in trials if trial["score"] is not None]
    require(scored_trials, "Every trial of the sweep diverged.")
    run_directories = [sweep_directory / run_name for trial in scored_trials for run_name in trial["runs"]]
    console.print()
    write_comparison(load_comparison_rows(run_directories), sweep_directory)
    best_trial = max(scored_trials, key=lambda trial: trial["score"] or 0.0)
    write_text(sweep_directory / "best.yaml", format_yaml(best_trial["values"]))
    console.print(
        f"\nBest {metric} accuracy on validation data: {_format_values(best_trial['values'])}", soft_wrap=True
    )
    return best_trial


@dataclass
class _TrialRunner:
    """Launches the commands of a trial, one for each seed, with their output in `sweep_directory`."""

    seeds: Sequence[int]
    base_arguments: Sequence[str]
    sweep_directory: Path

    def run_trial(self, number: int, values: ConfigDict) -> Trial:
        """Train with `values`. The trial's score is None if it diverged, and is otherwise left to `TrialScorer`."""
        run_names = [f"trial-{number:03}-seed-{seed}" for seed in self.seeds]
        for seed, run_name in zip(self.seeds, run_names, strict=True):
            arguments = self._build_arguments(values, seed, "validation", self.sweep_directory / run_name)
            if not launcher.launch_command(arguments, self.sweep_directory):
                return Trial(runs=run_names, score=None, values=values)
        return Trial(runs=run_names, score=0.0, values=values)

    def validate_finished_trials(self, trials: Sequence[Trial]) -> None:
        """Repeat the command of one finished trial, which trains nothing, and fails if the data has changed."""
        for number, trial in enumerate(trials, 1):
            if trial["score"] is not None:
                self.run_trial(number, trial["values"])
                return

    def evaluate_on_test_split(self, trial: Trial) -> None:
        for seed, run_name in zip(self.seeds, trial["runs"], strict=True):
            run_directory = self.sweep_directory / run_name
            arguments = self._build_arguments(trial["values"], seed, "test", run_directory / "test")
            launcher.launch_command(["evaluate", str(run_directory), *arguments], self.sweep_directory)

    def _build_arguments(self, values: ConfigDict, seed: int, split: str, output_directory: Path) -> list[str]:
        reserved_values = {"seed": seed, "evaluation.split": split, "out": str(output_directory)}
        return [*self.base_arguments, *_to_arguments(values | reserved_values)]


def _to_arguments(values: ConfigDict) -> list[str]:
    return [f"--{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in values.items()]


def _format_values(values: ConfigDict) -> str:
    return " ".join(_to_arguments(values))
