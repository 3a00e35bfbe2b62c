"""Formats tables as CSV, Markdown and LaTeX, escaping users' text for each format."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from certlight.utils.atomic_io import write_text

TableRows = Iterable[Sequence[Any]]

_NUMBER = re.compile(r"-?(\d+\.?\d*(e[-+]?\d+)?|inf)")
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
_MARKDOWN_SPECIAL_CHARACTER = re.compile(r"([\\`*_\[\]<>|&$~])")
_LATEX_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "±": r"$\pm$",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",
        "*": "{*}",
        "\n": " ",
    }
)


def write_csv(path: Path, header: Sequence[str], rows: TableRows) -> None:
    """Write a CSV file atomically."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(map(_escape_formula, header))
    writer.writerows(map(_escape_formula, row) for row in rows)
    write_text(path, buffer.getvalue())


def _escape_formula(cell: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    is_formula = isinstance(cell, str) and cell.startswith(_FORMULA_PREFIXES) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell


def format_markdown(header: Sequence[str], rows: TableRows) -> str:
    """Return a GitHub-flavored Markdown table."""
    separator = "|---" * len(header) + "|\n"
    return _format_markdown_row(header) + separator + "".join(map(_format_markdown_row, rows))


def _format_markdown_row(cells: Sequence[Any]) -> str:
    single_line_cells = [" ".join(str(cell).split()) for cell in cells]
    escaped_cells = [_MARKDOWN_SPECIAL_CHARACTER.sub(r"\\\1", cell) for cell in single_line_cells]
    return f"| {' | '.join(escaped_cells)} |\n"


def format_latex(header: Sequence[str], rows: TableRows) -> str:
    """Return a `tabular` environment, which needs the booktabs package."""
    body = "".join(map(_format_latex_row, rows))
    contents = f"\\toprule\n{_format_latex_row(header)}\\midrule\n{body}\\bottomrule\n"
    return f"\\begin{{tabular}}{{{'l' * len(header)}}}\n{contents}\\end{{tabular}}\n"


def _format_latex_row(cells: Sequence[Any]) -> str:
    return " & ".join(str(cell).translate(_LATEX_ESCAPES) for cell in cells) + " \\\\\n"
