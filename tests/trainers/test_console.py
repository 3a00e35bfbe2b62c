"""Terminal output: tables, progress lines and the summary of a finished run."""

import io

import pytest
from rich.console import Console

from certlight.trainers.reporting import console as console_module
from certlight.trainers.reporting.console import create_progress_bar, print_table
from certlight.trainers.reporting.result_summary import print_results
from certlight.trainers.reporting.result_tables import format_stage_rows
from tests.helpers.stored_results import STORED_DIRECTORY

HEADER = ["run", *(f"column-number-{index}" for index in range(8))]
ROW = ["first", *(f"value-{index}" for index in range(8))]


class FakeClock:
    def __init__(self):
        self.seconds = 1000.0

    def get_time(self):
        return self.seconds


@pytest.fixture
def clock(monkeypatch):
    clock = FakeClock()
    monkeypatch.setattr(console_module.console, "get_time", clock.get_time)
    return clock


@pytest.fixture
def terminal_output(monkeypatch):
    """The text that is written to a terminal of 50 columns."""
    output = io.StringIO()
    terminal = Console(file=output, force_terminal=True, color_system=None, width=50, markup=False)
    monkeypatch.setattr(console_module, "console", terminal)
    return output


def read_words_by_line(capsys):
    return [line.split() for line in capsys.readouterr().out.splitlines()]


def test_print_table_keeps_full_width_without_terminal(capsys):
    print_table(HEADER, [ROW])
    header, _, row = read_words_by_line(capsys)
    assert header == HEADER
    assert row == ROW


def test_print_table_splits_columns_on_narrow_terminal(terminal_output):
    print_table(HEADER, [ROW])
    lines = terminal_output.getvalue().splitlines()
    assert max(map(len, lines)) <= 50
    assert [word for line in lines if line.startswith("run") for word in line.split()[1:]] == HEADER[1:]
    assert [word for line in lines if line.startswith("first") for word in line.split()[1:]] == ROW[1:]


def test_print_table_repeats_row_number_instead_of_long_key(terminal_output):
    long_name = "directory/" * 4
    print_table(HEADER, [[long_name, *ROW[1:]]])
    lines = terminal_output.getvalue().splitlines()
    assert [word for line in lines if line.startswith("1 ") for word in line.split()[1:]] == [long_name, *ROW[1:]]


def test_progress_bar_shows_status_verbatim_on_terminal(terminal_output):
    with create_progress_bar() as progress:
        progress.add_task("without status")
        progress.add_task("task", status="[/x]")
    assert "[/x]" in terminal_output.getvalue()


def test_progress_bar_prints_one_line_per_interval_without_terminal(clock, capsys):
    with create_progress_bar() as progress:
        task = progress.add_task("evaluating", total=100, status="linf 0.1")
        for _ in range(100):
            clock.seconds += 1
            progress.advance(task)
    assert capsys.readouterr().out.splitlines() == [
        "evaluating (linf 0.1): 30% done, 0:00:30 elapsed, about 0:01:10 remaining",
        "evaluating (linf 0.1): 60% done, 0:01:00 elapsed, about 0:00:40 remaining",
        "evaluating (linf 0.1): 90% done, 0:01:30 elapsed, about 0:00:10 remaining",
    ]


@pytest.mark.parametrize(
    ("is_enabled", "step_seconds", "expected_line_count"), [(True, 20, 2), (True, 5, 0), (False, 20, 0)]
)
def test_progress_bar_tracks_only_long_enabled_stages(is_enabled, step_seconds, expected_line_count, clock, capsys):
    with create_progress_bar(is_enabled) as progress:
        for _ in progress.track(range(5), description="attacking"):
            clock.seconds += step_seconds
    assert len(capsys.readouterr().out.strip().splitlines()) == expected_line_count


def test_print_results_shows_stages_and_accuracies_of_stored_run(capsys):
    print_results(STORED_DIRECTORY / "format-1-release-0.3.0" / "evaluation" / "finished")
    lines = [" ".join(words) for words in read_words_by_line(capsys)]
    assert "ibp 38 32 0 0.0 s" in lines
    assert "first attack: fgsm 6 0 5 0.0 s" in lines
    assert "linf 0.05 40 95.00% 82.50% 80.00%" in lines
    assert any("lies between certified and attacked" in line for line in lines)


def test_print_results_accepts_results_without_stages(capsys):
    print_results(STORED_DIRECTORY / "format-1" / "finished")
    assert ["linf", "0.1", "50", "28.00%", "24.00%", "20.00%"] in read_words_by_line(capsys)


def test_format_stage_rows_skips_imported_examples_for_first_attack():
    stage = {"samples": 1200, "certified": 0, "broken": 7, "seconds": 1.26}
    entry = {"attacks": [{"name": "imported"}, {"name": "pgd", "steps": 20}], "stages": {"first attack": stage}}
    assert format_stage_rows(entry) == [["first attack: pgd-20", "1,200", "0", "7", "1.3 s"]]
