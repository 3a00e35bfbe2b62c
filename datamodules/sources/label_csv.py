"""Parses tables that list sample files, as people, spreadsheets and scripts write them."""

import csv
import io
import json
import re
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from certlight.datamodules.sources.directory_tree import get_parent, get_suffix, normalize_unicode
from certlight.datamodules.sources.file_index import FileIndex
from certlight.errors import InputError

DELIMITERS = ",;\t|"
TEXT_SUFFIXES = {".txt", ".lst", ".list"}
JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
TABLE_SUFFIXES = {".csv", ".tsv", *TEXT_SUFFIXES, *JSON_SUFFIXES}
# As `normalize_header` spells them.
FILE_HEADERS = {
    "file",
    "filename",
    "filepath",
    "path",
    "image",
    "imagepath",
    "imagename",
    "img",
    "imageid",
    "id",
    "name",
}
_MAX_HEADER_ROW = 20
_DELIMITER_SAMPLE_LINES = 100

type NumberedRow = tuple[int, list[str]]


@dataclass
class Table:
    """A parsed table.

    Attributes:
        path: Its path relative to the root.
        columns: The stripped cells by column name. A column without a header is named by its number, from 1.
        line_numbers: The line of each row; for a JSON document, the number of its record.
        overlong_line: The first line that has more cells than the header, if any.
    """

    path: str
    columns: dict[str, list[str]]
    line_numbers: list[int]
    overlong_line: int | None = None

    @property
    def directory(self) -> str:
        return get_parent(self.path)

    @property
    def stem(self) -> str:
        return Path(self.path).stem


def read_table(root: Path, path: str, index: FileIndex) -> Table:
    """Parse the table at `root / path`. The cells that name files in `index` identify the delimiter and the header."""
    text = read_table_text(root / path)
    if get_suffix(path) in JSON_SUFFIXES:
        return _parse_json(path, text, index)

    def is_existing_file(cell: str) -> bool:
        return bool(index.find_files(cell, get_parent(path)))

    def is_file_name(cell: str) -> bool:
        return index.has_sample_suffix(cell) or is_existing_file(cell)

    head = "\n".join(text.split("\n", _DELIMITER_SAMPLE_LINES)[:_DELIMITER_SAMPLE_LINES])

    def score_delimiter(delimiter: str) -> tuple[int, int, float]:
        rows = [cells for _, cells in split_rows(head, delimiter) if any(cells)]
        existing_count = sum(any(map(is_existing_file, cells)) for cells in rows)
        named_count = sum(any(map(is_file_name, cells)) for cells in rows)
        width = statistics.median(map(len, rows)) if rows else 0
        # Spaces also occur inside cells, so any other delimiter that splits the rows is preferred.
        return existing_count, named_count, min(width, 1.5) if delimiter == " " else width

    delimiter = max(DELIMITERS + " ", key=score_delimiter)
    rows = [row for row in split_rows(text, delimiter) if any(row[1])]
    if not rows and text.strip() and get_suffix(path) not in TEXT_SUFFIXES:
        rows = split_rows(head, delimiter)
        if any(is_file_name(cell) for _, cells in rows for cell in cells):
            raise InputError(f"{path} is not valid CSV. Check that its quotation marks are closed.")
    return _build_table(path, rows, is_file_name)


def read_table_text(path: Path) -> str:
    """Read `path` as UTF-8, with or without a byte-order mark."""
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8', or list it in data.ignore.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. List it in data.ignore to skip it.") from error


def split_rows(text: str, delimiter: str) -> list[NumberedRow]:
    """Return the line number and the stripped cells of each row, or no rows if `text` is not valid CSV."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        return [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error:
        return []


def normalize_header(header: str) -> str:
    return re.sub(r"[\s_-]", "", header).lower()


def _build_table(path: str, rows: list[NumberedRow], is_file_name: Callable[[str], bool]) -> Table:
    header_index = _find_header(rows, is_file_name)
    header = [] if header_index is None else rows[header_index][1]
    body = rows if header_index is None else rows[header_index + 1 :]
    body = [(number, cells) for number, cells in body if cells != header and not _is_comment(cells, is_file_name)]
    width = len(header) or max((len(cells) for _, cells in body[:_DELIMITER_SAMPLE_LINES]), default=0)
    columns: dict[str, list[str]] = {}
    for position in range(width):
        name = normalize_unicode(header[position]) if header and header[position] else str(position + 1)
        unique_name = f"{name} ({position + 1})" if name in columns else name
        columns[unique_name] = [cells[position] if position < len(cells) else "" for _, cells in body]
    overlong_line = next((number for number, cells in body if any(cells[width:])), None)
    return Table(path, columns, [number for number, _ in body], overlong_line)


def _is_comment(cells: list[str], is_file_name: Callable[[str], bool]) -> bool:
    return cells[0].startswith("#") and not any(map(is_file_name, cells))


def _find_header(rows: list[NumberedRow], is_file_name: Callable[[str], bool]) -> int | None:
    """Return the index of the header among the rows above the first file name, which may include titles."""
    scores = []
    for _, cells in rows[:_MAX_HEADER_ROW]:
        if any(map(is_file_name, cells)):
            break
        has_file_header = any(normalize_header(cell) in FILE_HEADERS for cell in cells)
        scores.append((not cells[0].startswith("#"), has_file_header, sum(map(bool, cells))))
    return scores.index(max(scores)) if scores else None


def _parse_json(path: str, text: str, index: FileIndex) -> Table:
    try:
        if get_suffix(path) == ".json":
            records = dict(enumerate(_get_records(json.loads(text)), 1))
        else:
            records = {number: json.loads(line) for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}. Correct it, or list it in data.ignore.") from error
    records = {number: row if isinstance(row, dict) else {"file": row} for number, row in records.items()}
    names = dict.fromkeys(name for record in list(records.values())[:_DELIMITER_SAMPLE_LINES] for name in record)
    columns = {name: [_format_json_cell(record.get(name)) for record in records.values()] for name in names}
    has_file_column = any(any(map(index.has_sample_suffix, cells)) for cells in columns.values())
    mention_count = sum(text.count(f'{suffix}"') for suffix in index.kind.suffixes)
    if mention_count > 1 and not has_file_column:
        raise InputError(
            f"{path} names {index.kind.noun}s, but is not a list of flat records. Convert it to a CSV file, or list "
            "it in data.ignore."
        )
    return Table(path, columns, list(records))


def _get_records(document: Any) -> list[Any]:
    """Return the rows of a list of records, of {file: value}, of {file: record} or of {value: [file, ...]}."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else []
    records = []
    for key, value in document.items():
        if isinstance(value, list):
            records += [{"key": key, "value": item} for item in value]
        else:
            records.append({"key": key, **value} if isinstance(value, dict) else {"key": key, "value": value})
    return records


def _format_json_cell(value: Any) -> str:
    if value is None:
        return ""
    return value.strip() if isinstance(value, str) else json.dumps(value)
