"""The generated pages of the manual."""

import pytest

from docs.generate_reference import DOCS_DIRECTORY, PAGES


@pytest.mark.parametrize("file_name", PAGES)
def test_generated_page_is_current(file_name):
    committed_lines = (DOCS_DIRECTORY / file_name).read_text("utf-8").splitlines()
    assert committed_lines == PAGES[file_name]().splitlines(), "Run `python -m docs.generate_reference`."
