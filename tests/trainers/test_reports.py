"""report.html, and the escaping of users' text in every output format."""

import re
from pathlib import Path

import numpy as np
import pytest

from certlight.trainers.reporting import sections
from tests.helpers.cli import read_first_result, run_cli
from tests.helpers.stored_results import read_csv_rows

pytestmark = pytest.mark.renders_plots


@pytest.fixture(scope="module")
def page(finished_run):
    return (finished_run / "report.html").read_text("utf-8")


def test_report_embeds_all_its_resources(page):
    urls = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert len(urls) > 2
    assert all(url.startswith("data:image/") for url in urls)


def test_report_shows_accuracies_with_confidence_intervals(page, finished_run):
    assert f"{100 * read_first_result(finished_run)['certified']:.2f}%" in page
    assert "95% interval" in page


def test_report_omits_sections_that_do_not_apply(page):
    assert re.findall(r"<h2>(.*)</h2>", page) == [
        "linf 0.03, on 101 test samples",
        "Accuracy against radius",
        "Training",
        "Adversarial examples",
        "By class",
        "Settings",
    ]


def test_report_states_that_certificates_cover_rounding(page):
    assert "as it runs in its floating-point dtype" in page


def test_sections_list_every_template():
    template_names = {path.name for path in Path(sections.__file__).parent.glob("*.html")}
    assert template_names == set(sections.SECTIONS)


def test_outputs_escape_class_and_run_names(quick, small_data, tmp_path):
    class_names = [f"<script>{label}</script>" for label in range(10)]
    np.savez(tmp_path / "named.npz", **{**np.load(small_data), "classes": class_names})
    run_directory = run_cli(*quick, f"--data.source={tmp_path / 'named.npz'}", out=tmp_path / "=1+1 $a_{b|c%")
    assert "<script>" not in (run_directory / "report.html").read_text("utf-8")
    run_cli("compare", run_directory, out=tmp_path)
    assert read_csv_rows(tmp_path / "comparison.csv")[0]["runs"].startswith("'=1+1")
    assert r"\$a\_\{b\textbar{}c\%" in (tmp_path / "comparison.tex").read_text("utf-8")
    assert r"\$a\_{b\|c%" in (tmp_path / "comparison.md").read_text("utf-8")
