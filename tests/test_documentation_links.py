"""The links of the manual, and the repository paths that its pages for contributors name."""

import re

import pytest

from tests.helpers.cli import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def read_prose(page):
    """Return the text of `page` without its fenced code blocks."""
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def list_anchors(page):
    """Return the anchor that GitHub derives from each heading of `page`."""
    headings = re.findall(r"^#+ (.*)$", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_valid_link(page, link):
    file_name, _, anchor = link.partition("#")
    target = page.parent / file_name if file_name else page
    return target.exists() and (not anchor or anchor in list_anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    links = re.findall(r"\]\((?!\w+://)([^)\s]+)\)", read_prose(page))
    assert [link for link in links if not is_valid_link(page, link)] == []


def test_readme_links_to_every_page():
    readme = read_prose(ROOT / "README.md")
    assert [page.name for page in (ROOT / "docs").glob("*.md") if f"(docs/{page.name})" not in readme] == []


@pytest.mark.parametrize("page_name", ["architecture.md", "extending.md"])
def test_named_paths_exist(page_name):
    paths = re.findall(r"`([\w.]+/[\w./]*)`", read_prose(ROOT / "docs" / page_name))
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []
