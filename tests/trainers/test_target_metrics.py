"""`compare` and `sweep` rank runs by the metric that they were trained for."""

from pathlib import Path

import pytest

from certlight.trainers.commands import sweep
from certlight.trainers.config.yaml_io import read_yaml
from certlight.trainers.evaluation.target_metrics import get_target_metric
from certlight.trainers.reporting.comparison_rows import load_comparison_rows
from certlight.trainers.reporting.trade_off_plot import build_panels, plot_trade_off
from certlight.trainers.sweeps import launcher
from certlight.trainers.sweeps.scoring import TrialScorer
from tests.helpers.cli import run_cli
from tests.helpers.stored_results import write_run

# The objective, and clean, attacked and certified accuracy. The ratios of the outside objectives' accuracies suggest
# the other metric than the one that they declare.
RUNS = {
    "weak": ({"name": "adversarial"}, 0.90, 0.45, 0.0),
    "strong": ({"name": "adversarial"}, 0.85, 0.70, 0.0),
    "ibp": ({"name": "ibp"}, 0.80, 0.66, 0.60),
    "uncertified": ({"name": "ibp"}, 0.80, 0.50, 0.0),
    "outside-certified": ({"name": "absent.py:Bounds", "target_metric": "certified"}, 0.80, 0.70, 0.10),
    "outside-attacked": ({"name": "absent.py:MART", "target_metric": "attacked"}, 0.80, 0.70, 0.60),
}


def write_named_run(run_directory, name):
    objective, clean, attacked, certified = RUNS[name]
    return write_run(run_directory, {"objective": objective}, clean=clean, attacked=attacked, certified=certified)


@pytest.mark.parametrize(
    ("names", "expected_fronts"),
    [
        (["weak", "strong"], {"attacked accuracy": [0.70, 0.45]}),
        (["ibp", "uncertified"], {"certified accuracy": [0.60]}),
        (["weak", "strong", "ibp"], {"certified accuracy": [0.60], "attacked accuracy": [0.70, 0.45]}),
        (["uncertified"], {"attacked accuracy": [0.50]}),
        (["outside-certified"], {"certified accuracy": [0.10]}),
        (["outside-attacked"], {"attacked accuracy": [0.70]}),
    ],
    ids=["adversarial", "certified", "mixed", "nothing-certified", "outside-certified", "outside-attacked"],
)
def test_compare_draws_front_for_each_target_metric(names, expected_fronts, tmp_path):
    rows = load_comparison_rows([write_named_run(tmp_path / name, name) for name in names])
    figure = plot_trade_off(build_panels(rows))
    fronts = {axes.get_ylabel(): list(axes.lines[-1].get_ydata()) for axes in figure.axes}
    assert fronts == expected_fronts


@pytest.mark.parametrize(
    ("settings", "entry", "expected"),
    [
        ({"network.weights": "weights.pt"}, {"certified": 0.5}, "certified"),
        ({"network.weights": "weights.pt"}, {"certified": 0.01}, "attacked"),
        ({}, {"certified": 0.1, "defense": {"name": "patchcleanser"}}, "certified"),
        ({}, {"certified": None, "defense": {"name": "lgs"}}, "attacked"),
        ({}, {"certified": 0.1, "defense": {"name": "absent.py:Defense"}}, "certified"),
    ],
)
def test_get_target_metric_covers_imported_weights_and_defenses(settings, entry, expected):
    assert get_target_metric({"objective.name": "standard", **settings}, {"attacked": 0.6, **entry}) == expected


@pytest.mark.parametrize(("name", "expected_score"), [("outside-certified", 0.10), ("outside-attacked", 0.70)])
def test_trial_scorer_uses_stored_metric_of_outside_objective(name, expected_score, tmp_path):
    write_named_run(tmp_path / name, name)
    trial = {"runs": [name], "score": 0.0, "values": {}}
    TrialScorer(tmp_path, metric=None).update_scores([trial])
    assert trial["score"] == expected_score


def test_sweep_ranks_adversarial_trials_by_attacked_accuracy_when_resumed(tmp_path, monkeypatch):
    def write_trial(arguments, sweep_directory):
        if arguments[0] != "evaluate":
            name = "weak" if "--optimizer.lr=1" in arguments else "strong"
            write_named_run(Path(arguments[-1].removeprefix("--out=")), name)
        return True

    monkeypatch.setattr(launcher, "launch_command", write_trial)
    monkeypatch.setattr(sweep, "write_comparison", lambda *_: None)
    sweep_file = tmp_path / "sweep.yaml"
    contents = "config: adversarial.yaml\nparameters:\n  optimizer.lr: [1, 2]\n"
    for metric_line, expected_lr in (("metric: certified", 1), ("", 2)):
        sweep_file.write_text(contents + metric_line)
        sweep_directory = run_cli("sweep", sweep_file, out=tmp_path / "sweep")
        assert read_yaml(sweep_directory / "best.yaml") == {"optimizer.lr": expected_lr}
