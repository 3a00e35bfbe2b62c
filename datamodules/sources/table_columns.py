"""Decides which columns of a table hold the files, the labels and the splits."""

import re
from collections.abc import Mapping, Sequence

from certlight.datamodules.class_labels import parse_integers
from certlight.datamodules.settings import NONE, DataSettings
from certlight.datamodules.sources.directory_tree import format_names
from certlight.datamodules.sources.file_index import FileIndex
from certlight.datamodules.sources.label_csv import FILE_HEADERS, Table, normalize_header
from certlight.datamodules.sources.split_names import (
    assign_splits,
    get_split_role,
    has_partition_word,
    is_split_name,
    tokenize_name,
)
from certlight.errors import InputError

# In order of preference, as `normalize_header` spells them.
LABEL_HEADERS = ("label", "labels", "class", "classname", "category", "target")
# Words in the headers of columns that describe a file or its provenance.
_DESCRIPTIVE_WORDS = {
    *("width", "height", "channels", "size", "bytes", "duration", "rate", "format", "date", "time", "timestamp"),
    *("author", "photographer", "license", "licence", "copyright", "url", "title", "confidence", "score"),
    *("caption", "description", "comment", "comments", "note", "notes"),
}
_BOOLEANS = dict.fromkeys(("1", "1.0", "true", "t", "yes", "y"), True)
_BOOLEANS |= dict.fromkeys(("0", "0.0", "false", "f", "no", "n", ""), False)
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+(?:[eE][-+]?\d+)?")
_INTEGER = re.compile(r"[-+]?\d+(?:[.,]0+)?")
_SAMPLED_ROWS = 1000
_MAX_SPLIT_NAMES = 12
_MAX_UNNAMED_SPLITS = 5
_MAX_FOLD_COUNT = 10
_MAX_CATEGORY_WORDS = 3


def get_configured_column(table: Table, name: str | None) -> str | None:
    """Return the column of `table` that the setting value `name` selects, or None if there is none."""
    if name is None or name == NONE:
        return None
    if name in table.columns:
        return name
    return next((column for column in table.columns if normalize_header(column) == normalize_header(name)), None)


def find_file_column(table: Table, index: FileIndex, settings: DataSettings) -> str | None:
    """Return the column whose values name sample files, or None if `table` is about something else."""
    configured_column = get_configured_column(table, settings.file_column)
    if configured_column is not None:
        return configured_column
    step = max(1, len(table.line_numbers) // _SAMPLED_ROWS)
    scores = {}
    matches = {}
    for column, cells in table.columns.items():
        sampled_cells = cells[::step]
        matches[column] = [index.find_files(cell, table.directory)[:1] for cell in sampled_cells]
        file_count = len({names[0] for names in matches[column] if names})
        has_suffixes = 2 * sum(map(index.has_sample_suffix, sampled_cells)) > len(sampled_cells)
        # Integer labels match files such as 3.png too, but they repeat.
        names_most_rows = 2 * file_count > len(sampled_cells)
        has_file_header = normalize_header(column) in FILE_HEADERS
        if has_suffixes or names_most_rows or (has_file_header and file_count > 0):
            scores[column] = (file_count > 0, has_suffixes, names_most_rows, has_file_header or has_suffixes)
    best_columns = [column for column, score in scores.items() if score == max(scores.values())]
    if not best_columns or _is_class_index(table, best_columns[0], index.file_count):
        return None
    if any(matches[column] != matches[best_columns[0]] for column in best_columns):
        raise InputError(
            f"{table.path}: each of the columns {format_names(best_columns)} names {index.kind.noun}s. "
            "Set data.file_column."
        )
    return best_columns[0]


def _is_class_index(table: Table, column: str, file_count: int) -> bool:
    """Return whether `table` numbers the classes, so that `column` matches files such as 3.png only by accident."""
    if get_split_role(table.stem) is not None or not all(map(_INTEGER.fullmatch, table.columns[column])):
        return False
    is_one_to_one = len(table.columns) > 1 and all(len(set(cells)) == len(cells) for cells in table.columns.values())
    return "classes" in tokenize_name(table.stem) or (is_one_to_one and 2 * len(table.line_numbers) <= file_count)


def find_split_column(table: Table, columns: Sequence[str], settings: DataSettings) -> str | None:
    """Return the one of `columns` whose header or values say that it holds splits."""
    if settings.split_column is not None:
        return get_configured_column(table, settings.split_column)
    label_column = get_configured_column(table, settings.label_column)
    candidates = [column for column in columns if column != label_column and _is_split_column(table, column)]
    if len(candidates) > 1 and not _are_equivalent(table, candidates):
        raise InputError(
            f"{table.path}: each of the columns {format_names(candidates)} could hold the splits. "
            "Set data.split_column to one of them, or to none."
        )
    if not candidates and len(columns) == 1 and has_partition_word(table.stem) and not is_split_name(table.stem):
        return None if columns[0] == label_column or _has_label_header(table, columns[0]) else columns[0]
    return max(candidates, key=lambda column: len(assign_splits(set(table.columns[column]))), default=None)


def _is_split_column(table: Table, column: str) -> bool:
    values = set(table.columns[column])
    if has_split_values(values):
        return all(map(is_split_name, values)) or not _has_label_header(table, column)
    is_named_for_splits = has_partition_word(column) or is_split_name(column)
    return is_named_for_splits and len(values) > 1 and not _has_label_header(table, column)


def has_split_values(values: set[str]) -> bool:
    """Return whether the distinct `values` of a column name splits. One class that is called `train` does not."""
    if not 0 < len(values) <= _MAX_SPLIT_NAMES or not all(map(_is_short, values)):
        return False
    roles = set(map(get_split_role, values)) - {None}
    return len(roles) > 1 or all(map(is_split_name, values))


def get_splits_by_cell(table: Table, column: str, configured: Mapping[str, str]) -> dict[str, str]:
    """Return the split that each distinct non-empty value of the split `column` stands for."""
    cells = table.columns[column]
    values = sorted(set(cells))
    is_flag = is_split_name(column) and all(value.lower() in _BOOLEANS for value in values)
    if is_flag and configured.keys().isdisjoint(value.casefold() for value in values):
        flagged_split = assign_splits([column])[column]
        other_split = "test" if flagged_split == "train" else "train"
        flagged_count = sum(_BOOLEANS[cell.lower()] for cell in cells)
        # A column `valid` that is mostly true marks usable rows, not validation rows.
        if flagged_split != "val" or 2 * flagged_count <= len(cells):
            return {value: flagged_split if _BOOLEANS[value.lower()] else other_split for value in values}
    splits = assign_splits(values, configured)
    undecided_values = [value for value in values if value and value not in splits]
    if undecided_values:
        raise InputError(
            f"{table.path}: cannot tell which split the values {format_names(undecided_values)} of the column "
            f"'{column}' stand for. Set data.split_values, as in {{train: [...], validation: [...], test: [...]}}, "
            "or set data.split_column to none."
        )
    return splits


def find_named_label_column(table: Table, columns: Sequence[str], settings: DataSettings) -> str | None:
    """Return the one of `columns` that data.label_column or its own header declares to hold the labels."""
    if settings.label_column is not None:
        return get_configured_column(table, settings.label_column)
    candidates = [column for column in columns if _has_label_header(table, column)]
    preferred_headers = [*LABEL_HEADERS, *map(normalize_header, candidates)]
    candidates.sort(key=lambda column: preferred_headers.index(normalize_header(column)))
    return _select_label_column(table, candidates)


def infer_label_column(table: Table, columns: Sequence[str]) -> str | None:
    """Return the one of `columns` whose values could be labels, for a table whose headers do not say."""
    numeric_columns = [column for column in columns if all(map(_NUMBER.fullmatch, table.columns[column]))]
    # Without headers, four numbers are a bounding box.
    is_box = len(numeric_columns) >= 4 and all(map(str.isdigit, numeric_columns))
    if is_box:
        columns = [column for column in columns if column not in numeric_columns]
    candidates = [column for column in columns if _is_categorical(table, column)]
    if not candidates and len(columns) == 1 and _is_categorical(table, columns[0], must_repeat=False):
        # A small table may have one row for each class, or only one class.
        cells = table.columns[columns[0]]
        is_identifier = len(set(cells)) == len(cells) > _MAX_SPLIT_NAMES
        return columns[0] if all(map(_is_short, cells)) and not is_identifier else None
    return _select_label_column(table, candidates)


def _select_label_column(table: Table, candidates: Sequence[str]) -> str | None:
    if not _are_equivalent(table, candidates):
        raise InputError(
            f"{table.path}: each of the columns {format_names(candidates)} could hold the labels. "
            "Set data.label_column to one of them, or to none."
        )
    return candidates[0] if candidates else None


def find_possible_split_columns(table: Table, columns: Sequence[str], labels: Sequence[str]) -> list[str]:
    """Return the `columns` that divide the rows into a few groups which do not follow from the `labels`."""
    candidates = [column for column in columns if _could_hold_splits(table, column)]
    return [column for column in candidates if not is_function_of(table.columns[column], labels)]


def _could_hold_splits(table: Table, column: str) -> bool:
    """Return whether `column` has a split name, a few short words, fold numbers, or a mark in some of its rows."""
    cells = table.columns[column]
    values = set(cells)
    if not 2 <= len(values) <= min(_MAX_SPLIT_NAMES, len(cells) / 2):
        return False
    if any(is_split_name(value) and get_split_role(value) != "train" for value in values):
        return True
    if not _is_categorical(table, column, must_repeat=False):
        return False
    integers = parse_integers(values - {""})
    if integers is not None:
        return min(integers) >= -1 and max(integers) <= _MAX_FOLD_COUNT
    return len(values) <= _MAX_UNNAMED_SPLITS and all(map(_is_short, values))


def merge_one_hot_columns(table: Table, columns: Sequence[str]) -> list[str]:
    """Return the `columns` of which exactly one is 1 in each row, after adding to `table` a column of their headers.

    The name of the new column is the result joined by slashes. The result is empty if there are no such columns.
    """
    flag_columns = [column for column in columns if set(table.columns[column]) <= {"0", "1", "0.0", "1.0"}]
    if len(flag_columns) < 2 or all(map(str.isdigit, flag_columns)):
        return []
    labels = []
    for row in zip(*(table.columns[column] for column in flag_columns), strict=True):
        set_columns = [column for column, cell in zip(flag_columns, row, strict=True) if _BOOLEANS[cell]]
        if len(set_columns) != 1:
            return []
        labels.append(set_columns[0])
    table.columns["/".join(flag_columns)] = labels
    return flag_columns


def find_class_names(table: Table, label_column: str, columns: Sequence[str]) -> set[tuple[str, str]]:
    """Return the (index, name) pairs of the classes, if `label_column` has one part and one of `columns` the other."""
    for column in columns:
        if not _has_label_header(table, column) or not _are_equivalent(table, [label_column, column]):
            continue
        for index_column, name_column in ((label_column, column), (column, label_column)):
            indices = table.columns[index_column]
            names = table.columns[name_column]
            if parse_integers(set(indices)) is not None and parse_integers(set(names)) is None:
                return set(zip(indices, names, strict=True))
    return set()


def is_continuous(cells: Sequence[str]) -> bool:
    """Return whether `cells` are measurements: numbers with fractions, of which there are too many for classes."""
    values = set(cells) - {""}
    has_many_values = len(values) > max(_MAX_SPLIT_NAMES, len(cells) / 4)
    return has_many_values and all(map(_NUMBER.fullmatch, values)) and parse_integers(values) is None


def is_function_of(values: Sequence[str], keys: Sequence[str]) -> bool:
    """Return whether rows with equal `keys` have equal `values`."""
    return len(set(zip(keys, values, strict=True))) == len(set(keys))


def _are_equivalent(table: Table, columns: Sequence[str]) -> bool:
    """Return whether all `columns` divide the rows into the same groups, as a class name and its index do."""
    cells = [table.columns[column] for column in columns]
    return all(is_function_of(cells[0], other) and is_function_of(other, cells[0]) for other in cells[1:])


def _has_label_header(table: Table, column: str) -> bool:
    if normalize_header(column) in LABEL_HEADERS:
        return True
    return not set(LABEL_HEADERS).isdisjoint(tokenize_name(column)) and _is_categorical(table, column, False)


def _is_categorical(table: Table, column: str, must_repeat: bool = True) -> bool:
    cells = table.columns[column]
    values = set(cells) - {""}
    if not values or not _DESCRIPTIVE_WORDS.isdisjoint(tokenize_name(column)):
        return False
    if must_repeat and not 2 <= len(values) <= len(cells) / 2:
        return False
    return not all(map(_NUMBER.fullmatch, values)) or all(map(_INTEGER.fullmatch, values))


def _is_short(value: str) -> bool:
    return len(value.split()) <= _MAX_CATEGORY_WORDS
