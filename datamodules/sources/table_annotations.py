"""Merges the tables of a directory into one label and one split for each file that they list."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from certlight.datamodules.class_labels import parse_integers
from certlight.datamodules.settings import NONE, TABLE_KEYS, DataSettings
from certlight.datamodules.sources.directory_tree import DirectoryTree, format_names, get_parent, normalize_unicode
from certlight.datamodules.sources.listing import UNSPLIT
from certlight.datamodules.sources.split_names import assign_splits, get_split_role, is_split_name
from certlight.datamodules.sources.table_columns import (
    find_class_names,
    find_named_label_column,
    find_possible_split_columns,
    find_split_column,
    get_configured_column,
    get_splits_by_cell,
    infer_label_column,
    is_continuous,
    is_function_of,
    merge_one_hot_columns,
)
from certlight.datamodules.sources.table_discovery import SampleTable, find_sample_tables
from certlight.errors import InputError

# How data frames and spreadsheets write an empty cell.
_MISSING_VALUES = {"NaN", "nan", "NA", "N/A", "n/a", "#N/A", "<NA>", "NULL"}


@dataclass
class Annotations:
    """What the tables of a directory say about its files.

    Attributes:
        tables: The tables that were read.
        labels: The label of each file that has one, by path.
        splits: The split of each file that has one, by path.
        origins: For each split, the tables or rows that define it.
        table_splits: The split of each table whose file name gives one, by path.
    """

    tables: list[SampleTable]
    labels: dict[str, str] = field(default_factory=dict)
    splits: dict[str, str] = field(default_factory=dict)
    origins: dict[str, list[str]] = field(default_factory=dict)
    table_splits: dict[str, str] = field(default_factory=dict)

    def describe_labels(self) -> list[str]:
        return [f"column '{item.label_column}' of {item.table.path}" for item in self.tables if item.label_column]

    def list_used_paths(self) -> list[str]:
        """Return the paths of the tables that give labels or splits."""
        return [
            item.table.path
            for item in self.tables
            if item.label_column or item.split_column or item.table.path in self.table_splits
        ]


def read_annotations(tree: DirectoryTree, settings: DataSettings) -> Annotations:
    """Read every table of `tree` that lists samples."""
    annotations = Annotations(find_sample_tables(tree, settings))
    _assign_column_roles(annotations.tables, settings)
    annotations.table_splits = _assign_table_splits(annotations.tables, settings)
    _check_settings_apply(annotations, settings)
    used_paths = set(annotations.list_used_paths())
    for item in annotations.tables:
        if item.table.path in used_paths:
            _merge_rows(annotations, item, tree, settings)
    return annotations


def find_class_order(annotations: Annotations, labels: set[str]) -> dict[str, str]:
    """Return the name of each class by its index, in order, if the tables give both for the classes `labels`."""
    pairs = set()
    for item in annotations.tables:
        if item.label_column is not None:
            pairs |= find_class_names(item.table, item.label_column, item.other_columns)
    names = {index: normalize_unicode(name) for index, name in pairs}
    is_one_to_one = len(pairs) == len(names) == len(set(names.values()))
    indices = parse_integers(names) or []
    is_consecutive = sorted(indices) in (list(range(len(names))), list(range(1, len(names) + 1)))
    if not (is_one_to_one and is_consecutive and {names.get(label, label) for label in labels} == set(names.values())):
        return {}
    return {index: names[index] for _, index in sorted(zip(indices, names, strict=True))}


def reject_partial_tables(annotations: Annotations, names: list[str], settings: DataSettings) -> None:
    """Raise if the tables could divide the samples `names`, for which no split was found."""
    partial_tables = []
    for item in annotations.tables:
        listed_names = {matches[0] for matches in item.matches if matches}
        is_list = item.label_column is not None or not item.other_columns
        if is_list and not listed_names.issuperset(names):
            partial_tables.append(item)
    partial_paths = [item.table.path for item in partial_tables]
    # One table in each class directory divides the samples no further than the directories do.
    has_own_directories = len(set(map(get_parent, partial_paths))) == len(partial_paths) > 1
    has_own_directories = has_own_directories and all(map(_lists_own_directory, partial_tables))
    if partial_paths and not has_own_directories and not settings.label_table:
        raise InputError(
            f"the tables {format_names(partial_paths)} list only some of the files, and could define splits. Set "
            "data.split_values, as in {train: first.csv, test: second.csv}; or list the tables to read as one in "
            "data.label_table, or the others in data.ignore."
        )


def _lists_own_directory(item: SampleTable) -> bool:
    """Return whether the files that a table lists are below the directory in which it is stored."""
    prefix = f"{item.table.directory}/".removeprefix("/")
    return all(any(name.startswith(prefix) for name in matches) for matches in item.matches if matches)


def reject_possible_split_columns(annotations: Annotations, settings: DataSettings) -> None:
    """Raise if a column without a role could hold out samples, when nothing else does."""
    if settings.split_column is not None:
        return
    for item in annotations.tables:
        first_matches = [matches[0] if matches else "" for matches in item.matches]
        labels = [annotations.labels.get(name) or get_parent(name) for name in first_matches]
        columns = find_possible_split_columns(item.table, item.other_columns, labels)
        if columns:
            values = [value or "''" for value in sorted(set(item.table.columns[columns[0]]))]
            raise InputError(
                f"{item.table.path}: the column '{columns[0]}' has only the values {format_names(values)}, and could "
                "hold the splits. Set data.split_column to it, with data.split_values, or to none."
            )


def _assign_column_roles(tables: list[SampleTable], settings: DataSettings) -> None:
    for item in tables:
        item.split_column = find_split_column(item.table, item.other_columns, settings)
        item.other_columns = [column for column in item.other_columns if column != item.split_column]
        item.label_column = find_named_label_column(item.table, item.other_columns, settings)
    labeled_names = {name for item in tables if item.label_column for matches in item.matches for name in matches[:1]}
    has_class_directories = settings.class_directory not in (None, NONE)
    for item in tables:
        is_labeled = labeled_names.issuperset(matches[0] for matches in item.matches if matches)
        can_infer = settings.label_column is None and not has_class_directories
        if item.label_column is None and can_infer and not (labeled_names and is_labeled):
            one_hot_columns = merge_one_hot_columns(item.table, item.other_columns)
            item.label_column = "/".join(one_hot_columns) or _infer_label_column(item)
            item.is_label_inferred = item.label_column is not None
            item.other_columns = [column for column in item.other_columns if column not in one_hot_columns]
        item.other_columns = [column for column in item.other_columns if column != item.label_column]


def _infer_label_column(item: SampleTable) -> str | None:
    """Return the column that could hold labels, unless the files' directories are the better candidate."""
    directories = [get_parent(matches[0]).rpartition("/")[2] if matches else "" for matches in item.matches]
    is_in_directories = len(set(directories) - {""}) > 1
    for column in item.other_columns:
        cells = item.table.columns[column]
        if is_in_directories and is_function_of(cells, directories) and is_function_of(directories, cells):
            return None  # the column repeats the class directories
    return infer_label_column(item.table, item.other_columns)


def _assign_table_splits(tables: list[SampleTable], settings: DataSettings) -> dict[str, str]:
    """Return the split that the file name or the directory of each table without a split column gives."""
    configured = settings.get_splits_by_value()
    splits = {}
    stems = {}
    for item in tables:
        if item.split_column is not None:
            continue
        keys = [key for key in _list_table_keys(item.table.path) if key in configured]
        if keys:
            splits[item.table.path] = configured[keys[0]]
        elif get_split_role(item.table.stem) is not None:
            stems[item.table.path] = item.table.stem
        elif is_split_name(Path(item.table.directory).name) and not _lists_own_directory(item):
            stems[item.table.path] = Path(item.table.directory).name
    splits_by_stem = assign_splits(stems.values())
    undecided_paths = [path for path, stem in stems.items() if stem not in splits_by_stem]
    if undecided_paths:
        raise InputError(
            f"the tables {format_names(undecided_paths)} claim the same split. Assign them in data.split_values, as "
            f"in {{test: {undecided_paths[0]}}}, or list some in data.ignore."
        )
    return splits | {path: splits_by_stem[stem] for path, stem in stems.items()}


def _list_table_keys(path: str) -> list[str]:
    """Return the spellings by which data.split_values may name the table at `path`."""
    return [key.casefold() for key in (path, Path(path).name, Path(path).stem)]


def _check_settings_apply(annotations: Annotations, settings: DataSettings) -> None:
    tables = annotations.tables
    for key in (*TABLE_KEYS, "split_values"):
        value = getattr(settings, key)
        if value and value != NONE and not tables:
            raise InputError(f"data.{key} is set to {value}, but no table lists the samples. Remove it.")
    for key in ("file_column", "label_column", "split_column"):
        value = getattr(settings, key)
        if value not in (None, NONE) and not any(get_configured_column(item.table, value) for item in tables):
            columns = [column for item in tables for column in item.table.columns]
            raise InputError(f"data.{key} must be one of the columns {format_names(columns)}; got '{value}'.")
    valid_values: set[str] = set()
    for item in tables:
        cells = item.table.columns[item.split_column] if item.split_column else _list_table_keys(item.table.path)
        valid_values.update(cell.casefold() for cell in set(cells))
    unused_values = sorted(settings.get_splits_by_value().keys() - valid_values)
    if unused_values:
        raise InputError(
            f"data.split_values has {format_names(unused_values)}, which are neither values of a split column nor "
            f"table names; those are {format_names(sorted(valid_values))}. Correct it, or set data.split_column."
        )


def _merge_rows(annotations: Annotations, item: SampleTable, tree: DirectoryTree, settings: DataSettings) -> None:
    table = item.table
    if table.overlong_line is not None:
        raise InputError(f"{table.path}, line {table.overlong_line} has more cells than the header.")
    splits = _read_row_splits(annotations, item, settings.get_splits_by_value())
    labels = _read_row_labels(item, settings)
    references = table.columns[item.file_column]
    for line_number, reference, matches, label, split in zip(
        table.line_numbers, references, item.matches, labels, splits, strict=True
    ):
        location = f"{table.path}, line {line_number}"
        if not matches:
            if not settings.skip_missing:
                raise InputError(
                    f"{location}: there is no {tree.kind.noun} '{reference}'. Set data.skip_missing to skip such rows."
                )
            tree.skip("listed in a table but missing", reference)
            continue
        if item.label_column and not label and not settings.skip_unlisted:
            raise InputError(
                f"{location} has no label. Set data.skip_unlisted to skip such files; or, if a value such as NA is a "
                "class, list the classes in data.classes."
            )
        if split is None:
            raise InputError(
                f"{location} has no split. Assign the empty value in data.split_values, as in {{train: ''}}."
            )
        name = matches[0] if len(matches) == 1 else _select_match(item, reference, label, split, location)
        if name in item.index.ignored_names:
            continue
        _record_annotation(
            annotations.labels, name, normalize_unicode(label), f"{location}: '{reference}' has another label"
        )
        _record_annotation(annotations.splits, name, split, f"{location}: '{reference}' has another split")


def _read_row_labels(item: SampleTable, settings: DataSettings) -> list[str]:
    """Return the label of each row, or an empty string where it has none."""
    if item.label_column is None:
        return [""] * len(item.matches)
    cells = item.table.columns[item.label_column]
    if is_continuous(cells) and settings.classes is None:
        raise InputError(
            f"{item.table.path}: the column '{item.label_column}' holds measurements such as {format_names(cells)}, "
            "not classes. Set data.label_column to another column, or list the values in data.classes."
        )
    missing_values = _MISSING_VALUES.difference(settings.class_names or ())
    return ["" if cell in missing_values else cell for cell in cells]


def _read_row_splits(annotations: Annotations, item: SampleTable, configured: Mapping[str, str]) -> list[str | None]:
    """Return the split of each row, or None for an empty cell, and record the origins."""
    table = item.table
    if item.split_column is None:
        split = annotations.table_splits.get(table.path, UNSPLIT)
        annotations.origins.setdefault(split, []).append(f"rows of {table.path}")
        return [split] * len(item.matches)
    splits_by_cell = get_splits_by_cell(table, item.split_column, configured)
    for split in dict.fromkeys(splits_by_cell.values()):
        values = ", ".join(cell for cell, cell_split in splits_by_cell.items() if cell_split == split)
        annotations.origins.setdefault(split, []).append(f"rows of {table.path} with {item.split_column} = {values}")
    return [splits_by_cell.get(cell) for cell in table.columns[item.split_column]]


def _select_match(item: SampleTable, reference: str, label: str, split: str, location: str) -> str:
    """Return the one of several equally named files that lies in the row's class and split, and below the table."""
    directory = item.table.directory
    matches = item.index.find_files(reference, directory)
    if label:
        matches = item.index.find_files(f"{label}/{reference}", directory) or matches
    matches = [name for name in matches if name.startswith(f"{directory}/")] or matches
    matches = [name for name in matches if split in assign_splits(name.split("/")[:-1]).values()] or matches
    matches = [name for name in matches if name not in item.index.ignored_names] or matches[:1]
    if len(matches) > 1:
        raise InputError(
            f"{location} could name any of {format_names(matches)}. Write the path in the table, or list the other "
            "files in data.ignore."
        )
    return matches[0]


def _record_annotation(values: dict[str, str], name: str, value: str, conflict: str) -> None:
    if value and values.setdefault(name, value) != value:
        raise InputError(
            f"{conflict} in an earlier row or table: '{values[name]}', not '{value}'. Correct the row, or select the "
            "tables with data.label_table."
        )
