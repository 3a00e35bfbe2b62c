"""Finds the tables of a directory that list its samples, and rejects those that might but cannot be read."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from certlight.datamodules.settings import NONE, DataSettings, to_list
from certlight.datamodules.sources.directory_tree import IGNORED, DirectoryTree, get_stem, get_suffix, select_paths
from certlight.datamodules.sources.file_index import FileIndex
from certlight.datamodules.sources.label_csv import TABLE_SUFFIXES, Table, read_table
from certlight.datamodules.sources.split_names import is_split_name, tokenize_name
from certlight.datamodules.sources.table_columns import find_file_column, has_split_values
from certlight.errors import InputError

_UNSUPPORTED_SUFFIXES = {".xlsx", ".xls", ".ods", ".parquet", ".feather", ".arrow", ".mat", ".npy", ".pkl", ".xml"}
# Files of these types are often about something else, so that only a name that suggests splits counts.
_UNSUPPORTED_SPLIT_SUFFIXES = {"", ".yaml", ".yml", ".npz"}
# A sample submission and a model's predictions list the test files, with labels that are not the true ones.
_PREDICTION_WORDS = {"submission", "predictions", "preds"}
_SPLIT_FILE_WORDS = {"split", "splits", "fold", "folds", "partition", "setid"}
_LABEL_FILE_WORDS = {"label", "labels", "imagelabels", "metadata", "annotations"}
_DOCUMENT_WORDS = {"readme", "license", "licence", "notice", "changelog"}


@dataclass
class SampleTable:
    """A table whose rows name sample files.

    Attributes:
        matches: For each row, the files that its `file_column` cell could name.
        label_column: The column that holds the labels, once it is decided.
        split_column: The column that holds the splits, once it is decided.
        is_label_inferred: Whether `label_column` was chosen by its values, and not by its header or a setting.
        other_columns: The columns that have no role yet.
    """

    table: Table
    index: FileIndex
    file_column: str
    matches: list[list[str]]
    label_column: str | None = None
    split_column: str | None = None
    is_label_inferred: bool = False
    other_columns: list[str] = field(default_factory=list)


def find_sample_tables(tree: DirectoryTree, settings: DataSettings) -> list[SampleTable]:
    """Return the tables that data.label_table selects, or else all whose values name sample files."""
    if settings.label_table == NONE:
        return []
    if settings.label_table:
        paths = select_paths(tree.other_files, to_list(settings.label_table), "label_table", "file")
    else:
        paths = _list_candidate_paths(tree)
    if not paths:
        return []
    index = FileIndex(tree.top.list_samples(), _list_ignored_samples(tree), tree.kind)
    sample_tables = []
    unmatched_tables = []
    for path in paths:
        table = _read_candidate(tree, path, index, is_required=bool(settings.label_table))
        file_column = find_file_column(table, index, settings)
        if file_column is None:
            if settings.label_table or _may_hold_annotations(table):
                unmatched_tables.append(table)
            continue
        sample_table = _match_rows(table, file_column, index)
        if sample_table.matches:
            sample_tables.append(sample_table)
    joined_tables = [_join_table(table, sample_tables, tree, settings) for table in unmatched_tables]
    return sample_tables + joined_tables


def _list_candidate_paths(tree: DirectoryTree) -> list[str]:
    suffixes = TABLE_SUFFIXES | _UNSUPPORTED_SUFFIXES | _UNSUPPORTED_SPLIT_SUFFIXES
    paths = [path for path in tree.other_files if get_suffix(path) in suffixes]
    if not paths:
        return []
    sample_stems = {get_stem(name.rpartition("/")[2], tree.kind) for name in tree.top.list_samples()}
    candidates = []
    for path in paths:
        stem = os.path.splitext(path.rpartition("/")[2])[0]
        if stem.lower() in sample_stems and not _suggests_annotations(stem):
            continue  # the caption or the bounding boxes of one sample
        words = set(tokenize_name(stem))
        if words & _PREDICTION_WORDS or words & _DOCUMENT_WORDS:
            continue
        if get_suffix(path) in TABLE_SUFFIXES:
            candidates.append(path)
        elif _suggests_splits(stem) or (_suggests_annotations(stem) and get_suffix(path) in _UNSUPPORTED_SUFFIXES):
            raise InputError(
                f"{path} may hold labels or splits, but its file type is not read. Export it as a CSV "
                "file if it does, and list it in data.ignore."
            )
    return candidates


def _suggests_splits(stem: str) -> bool:
    return is_split_name(stem) or not _SPLIT_FILE_WORDS.isdisjoint(tokenize_name(stem))


def _suggests_annotations(stem: str) -> bool:
    return _suggests_splits(stem) or not _LABEL_FILE_WORDS.isdisjoint(tokenize_name(stem))


def _list_ignored_samples(tree: DirectoryTree) -> set[str]:
    """Return the sample files that data.ignore excludes."""
    names = set()
    for path in tree.skipped.get(IGNORED, []):
        names.add(path)
        for directory, _, file_names in os.walk(tree.root / path):
            prefix = Path(directory).relative_to(tree.root).as_posix()
            names.update(f"{prefix}/{file_name}" for file_name in file_names)
    return {name for name in names if get_suffix(name) in tree.kind.suffixes}


def _read_candidate(tree: DirectoryTree, path: str, index: FileIndex, is_required: bool) -> Table:
    """Parse a table. A text file in another encoding is taken for prose unless its name suggests otherwise."""
    try:
        return read_table(tree.root, path, index)
    except InputError:
        if is_required or get_suffix(path) != ".txt" or _suggests_annotations(Path(path).stem):
            raise
        return Table(path, {}, [])


def _may_hold_annotations(table: Table) -> bool:
    """Return whether `table`, in which no column names files, appears to hold splits or labels."""
    has_splits = _suggests_splits(table.stem) or any(has_split_values(set(cells)) for cells in table.columns.values())
    # A list of class names is also often called labels.txt, but has no column of repeated values.
    has_repeats = any(1 < len(set(cells)) <= len(cells) / 2 for cells in table.columns.values())
    has_labels = has_repeats and _suggests_annotations(table.stem) and get_suffix(table.path) != ".json"
    return bool(table.line_numbers) and (has_splits or has_labels)


def _join_table(
    table: Table, sample_tables: list[SampleTable], tree: DirectoryTree, settings: DataSettings
) -> SampleTable:
    """Find the files of `table` by the sample identifiers in its first column, as CUB-200's tables need.

    One of `sample_tables` must start with a column of the same name, with exactly the same identifiers.
    """
    for item in sample_tables:
        key_column, keys = next(iter(item.table.columns.items()))
        references = dict(zip(keys, item.table.columns[item.file_column], strict=True))
        if key_column == item.file_column or len(references) != len(keys):
            continue
        # Only the identifiers show whether the first row is a header.
        keyed_table = read_table(tree.root, table.path, FileIndex(keys, set(), tree.kind))
        row_keys = keyed_table.columns.get(key_column, [])
        if len(row_keys) == len(keys) and set(row_keys) == references.keys():
            keyed_table.columns[key_column] = [references[key] for key in row_keys]
            item.other_columns = [column for column in item.other_columns if column != key_column]
            return _match_rows(keyed_table, key_column, item.index)
    if settings.label_table:
        raise InputError(f"no column of data.label_table {table.path} names {tree.kind.noun}s. Set data.file_column.")
    raise InputError(
        f"{table.path} may hold labels or splits, but none of its columns names {tree.kind.noun}s. "
        "Add a column of file names, or list it in data.ignore."
    )


def _match_rows(table: Table, file_column: str, index: FileIndex) -> SampleTable:
    """Look up the file of each row, and drop the rows of ignored files."""
    matches = [index.find_files(cell, table.directory) for cell in table.columns[file_column]]
    if index.ignored_names:
        rows = [row for row, names in enumerate(matches) if not names or not index.ignored_names.issuperset(names)]
        matches = [matches[row] for row in rows]
        columns = {column: [cells[row] for row in rows] for column, cells in table.columns.items()}
        table = replace(table, columns=columns, line_numbers=[table.line_numbers[row] for row in rows])
    other_columns = [column for column in table.columns if column != file_column]
    return SampleTable(table, index, file_column, matches, other_columns=other_columns)
