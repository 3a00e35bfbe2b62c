"""Lists the samples of a directory, with their labels and splits.

Every directory, table and column that could define a split or a label is accounted for. If something is left over,
or two readings fit, the error names it and the key of `DataSettings` that resolves it.
"""

import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from certlight.datamodules.settings import IGNORED_SPLIT, NONE, DataSettings, to_list
from certlight.datamodules.sources.class_directories import (
    infer_labels,
    read_configured_labels,
    reject_unexplained_directories,
)
from certlight.datamodules.sources.directory_tree import (
    IGNORED,
    UNREADABLE,
    Directory,
    DirectoryTree,
    build_directory,
    compile_patterns,
    format_names,
    scan_directory,
)
from certlight.datamodules.sources.file_name_splits import find_file_name_splits
from certlight.datamodules.sources.listing import IMAGES, UNSPLIT, Entry, FileKind, Listing
from certlight.datamodules.sources.split_directories import (
    find_split_directories,
    group_samples,
    has_configured_splits,
)
from certlight.datamodules.sources.table_annotations import (
    Annotations,
    find_class_order,
    read_annotations,
    reject_partial_tables,
    reject_possible_split_columns,
)
from certlight.errors import InputError

_TINY_IMAGENET_TABLE = "val/val_annotations.txt"
_MIN_PLACEHOLDER_COUNT = 8


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Keep the time of a listing linear: it builds no cycles, yet its objects trigger scans of the whole heap."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_pause_garbage_collection()
def list_directory(root: Path, settings: DataSettings, kind: FileKind = IMAGES) -> Listing:
    """List the samples of `root`, sorted by path. Either all of them have a split, or none has."""
    patterns = to_list(settings.ignore)
    tree = scan_directory(root, kind, compile_patterns(patterns).fullmatch if patterns else None)
    try:
        _check_scan(tree, patterns)
        return _read_layout(tree, _apply_tiny_imagenet_defaults(tree, settings))
    except InputError as error:
        raise InputError(f"In {root}: {error}") from error


def _check_scan(tree: DirectoryTree, ignore_patterns: list[str]) -> None:
    unreadable_paths = [path for path in tree.skipped.get(UNREADABLE, []) if path != "lost+found/"]
    if unreadable_paths:
        raise InputError(f"cannot read the directories {format_names(unreadable_paths)}. List them in data.ignore.")
    ignored_paths = [path.removesuffix("/") for path in tree.skipped.get(IGNORED, [])]
    for pattern in ignore_patterns:
        if not any(map(compile_patterns([pattern]).fullmatch, ignored_paths)):
            raise InputError(f"data.ignore '{pattern}' matches nothing. Give a path relative to this directory.")
    if not tree.top.children and not tree.top.samples:
        raise InputError(f"there are no {tree.kind.noun}s with a suffix in {sorted(tree.kind.suffixes)}.")


def _apply_tiny_imagenet_defaults(tree: DirectoryTree, settings: DataSettings) -> DataSettings:
    """If `tree` is TinyImageNet, drop its unlabeled test directory and return the settings that read its table."""
    parent = tree.top.skip_wrappers()
    table = f"{parent.path}/{_TINY_IMAGENET_TABLE}".removeprefix("/")
    if settings.label_table or table not in tree.other_files:
        return settings
    for child in list(parent.children):
        if child.name == "test" and not child.skip_wrappers().children:
            parent.children.remove(child)
            tree.skip("no labels", f"{child.path}/")
    return replace(settings, label_table=table, label_column=settings.label_column or "2", split_column=NONE)


def _read_layout(tree: DirectoryTree, settings: DataSettings) -> Listing:
    annotations = read_annotations(tree, settings)
    top = _drop_skipped_samples(tree, annotations, settings)
    names = top.list_samples()
    labels = _read_declared_labels(top, annotations, settings)
    directory_splits = find_split_directories(top, labels, settings)
    # Tables that assign every file to a split leave nothing for directories to decide.
    has_complete_splits = all(name in annotations.splits for name in names) and not has_configured_splits(settings)
    if directory_splits and has_complete_splits:
        groups = group_samples(top, {"": UNSPLIT} | directory_splits)
    else:
        groups = group_samples(top, directory_splits or {"": UNSPLIT})
    directories = [build_directory(path, group_names) for path, group_names in groups.items()]
    labels |= _read_remaining_labels(directories, directory_splits, labels, annotations, settings)
    splits, origins = _merge_splits(groups, directory_splits, annotations, settings)
    if not splits:
        reject_partial_tables(annotations, names, settings)
    if origins.keys() <= {UNSPLIT, "train"}:
        reject_possible_split_columns(annotations, settings)
        file_name_splits = find_file_name_splits(names, labels, settings)
        if file_name_splits:
            splits = file_name_splits
            origins = {split: f"files whose names say {split}" for split in sorted(set(splits.values()))}
    elif settings.file_name_splits:
        raise InputError("data.file_name_splits is true, but directories or tables give the splits. Remove it.")
    _reject_aliases(tree, top)
    class_names = find_class_order(annotations, set(labels.values()))
    if class_names:
        labels = {name: class_names.get(label, label) for name, label in labels.items()}
    entries = [
        Entry(name, labels[name], splits.get(name, UNSPLIT), name in annotations.labels) for name in sorted(names)
    ]
    if settings.class_directory is None:
        _reject_disjoint_classes(entries, origins)
    if not settings.label_table:
        _reject_placeholder_labels(entries, origins)
    label_origins = annotations.describe_labels()
    if not all(entry.from_table for entry in entries):
        label_origins.append("class directories")
    used_paths = set(annotations.list_used_paths())
    for path in tree.other_files:
        if path not in used_paths:
            tree.skip(f"neither {tree.kind.noun} nor label table", path)
    return Listing(entries, origins, _join_phrases(label_origins), tree.skipped, list(class_names.values()))


def _drop_skipped_samples(tree: DirectoryTree, annotations: Annotations, settings: DataSettings) -> Directory:
    """Return the tree without the files that data.skip_unlisted and data.split_values exclude."""
    if not settings.skip_unlisted and IGNORED_SPLIT not in annotations.origins:
        return tree.top
    listed_names = annotations.labels or annotations.splits
    names = []
    for name in tree.top.list_samples():
        if annotations.splits.get(name) == IGNORED_SPLIT:
            tree.skip("ignored by data.split_values", name)
        elif settings.skip_unlisted and name not in listed_names:
            tree.skip("not listed in a table", name)
        else:
            names.append(name)
    if not names:
        raise InputError(f"data.skip_unlisted and data.split_values leave no {tree.kind.noun}s.")
    return build_directory("", names)


def _read_declared_labels(top: Directory, annotations: Annotations, settings: DataSettings) -> dict[str, str]:
    """Return the labels that the tables and data.class_directory give."""
    if settings.class_directory in (None, NONE):
        return dict(annotations.labels)
    labels = read_configured_labels(top, settings)
    for name, label in annotations.labels.items():
        if labels.setdefault(name, label) != label:
            raise InputError(
                f"{name} is labeled '{label}' by a table, but '{labels[name]}' by data.class_directory. Remove that "
                "key, or set data.label_column to none."
            )
    return labels


def _read_remaining_labels(
    directories: list[Directory],
    directory_splits: Mapping[str, str],
    labels: Mapping[str, str],
    annotations: Annotations,
    settings: DataSettings,
) -> dict[str, str]:
    """Return the labels of the `directories` in which no file has one yet, and check the other directories."""
    table_paths = format_names(annotations.list_used_paths())
    unlabeled_directories = []
    for directory in directories:
        names = directory.list_samples()
        unlabeled_names = [name for name in names if name not in labels]
        if len(unlabeled_names) == len(names) and settings.class_directory is None:
            unlabeled_directories.append(directory)
        elif unlabeled_names and annotations.labels:
            raise InputError(
                f"{format_names(unlabeled_names)} have no label in {table_paths}. Set data.skip_unlisted to skip "
                "them, list them in data.ignore, or select other tables (or none) with data.label_table."
            )
        elif unlabeled_names:
            raise InputError(
                f"{format_names(unlabeled_names)} are in no directory that data.class_directory matches; got "
                f"{settings.class_directory}. Correct it, or list them in data.ignore."
            )
        elif settings.class_directory is None:
            reject_unexplained_directories(directory, annotations)
    return infer_labels(unlabeled_directories, directory_splits, settings) if unlabeled_directories else {}


def _merge_splits(
    groups: Mapping[str, list[str]],
    directory_splits: Mapping[str, str],
    annotations: Annotations,
    settings: DataSettings,
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the split of each file, or of none, and the origin of each split."""
    if not directory_splits and not annotations.splits:
        return {}, {UNSPLIT: "the whole directory"}
    prefers_tables = settings.split_column not in (None, NONE) or bool(settings.split_values)
    splits = {}
    paths_by_split: dict[str, dict[str, None]] = {}
    table_splits = set()
    unassigned_names = []
    for path, names in groups.items():
        directory_split = directory_splits.get(path, UNSPLIT)
        for name in names:
            table_split = annotations.splits.get(name, UNSPLIT)
            # A table may hold out files of the training directory, but must not move files out of another split.
            is_conflict = directory_split in ("val", "test") and table_split not in (UNSPLIT, directory_split)
            if is_conflict and has_configured_splits(settings):
                table_split = UNSPLIT
            elif is_conflict and not prefers_tables:
                raise InputError(
                    f"{name} is in the {directory_split} directory, but a table assigns it to {table_split}. Set "
                    "data.split_column or data.split_values to use the table, or data.test_directory or "
                    "data.validation_directory to use the directories."
                )
            splits[name] = table_split or directory_split
            if table_split:
                table_splits.add(table_split)
            elif directory_split:
                paths_by_split.setdefault(directory_split, {})[path or "."] = None
            else:
                unassigned_names.append(name)
    phrases = {split: list(annotations.origins[split]) for split in sorted(table_splits)}
    for split, paths in paths_by_split.items():
        phrase = f"directory {next(iter(paths))}" if len(paths) == 1 else f"directories {format_names(paths)}"
        phrases.setdefault(split, []).append(phrase)
    if unassigned_names:
        _check_remainder_is_training(unassigned_names, annotations)
        splits |= dict.fromkeys(unassigned_names, "train")
        phrases["train"] = [f"files not listed in {_join_phrases(list(annotations.table_splits))}"]
    return splits, {split: _join_phrases(split_phrases) for split, split_phrases in phrases.items()}


def _check_remainder_is_training(names: list[str], annotations: Annotations) -> None:
    """Raise unless the tables are lists of held-out files only, as those of Speech Commands are."""
    has_split_column = any(item.split_column for item in annotations.tables)
    unassigned_tables = [item for item in annotations.tables if item.table.path not in annotations.table_splits]
    has_unassigned_list = any(not item.other_columns and not item.label_column for item in unassigned_tables)
    label_table_count = sum(item.label_column is not None for item in unassigned_tables)
    if has_split_column or has_unassigned_list or label_table_count > 1 or "train" in annotations.origins:
        raise InputError(
            f"{format_names(names)} are in no split of {format_names(item.table.path for item in annotations.tables)}. "
            "Assign their table in data.split_values, set data.skip_unlisted to skip them, or list them in data.ignore."
        )


def _reject_aliases(tree: DirectoryTree, top: Directory) -> None:
    paths = {directory.path for directory in top.walk()}
    for aliases in sorted(tree.aliases):
        used_aliases = [path for path in aliases if path in paths]
        if len(used_aliases) > 1:
            raise InputError(
                f"{format_names(used_aliases)} are the same directory, through a symbolic link. List all but one in "
                "data.ignore."
            )


def _reject_disjoint_classes(entries: list[Entry], origins: Mapping[str, str]) -> None:
    """Raise if a split shares no class with the training split, as when its subdirectory is not a class."""
    classes: dict[str, set[str]] = {}
    for entry in entries:
        classes.setdefault(entry.split, set()).add(entry.label)
    if "train" not in classes or all(entry.from_table for entry in entries):
        return
    for split, labels in classes.items():
        if set(map(str.casefold, labels)).isdisjoint(map(str.casefold, classes["train"])):
            raise InputError(
                f"the classes {format_names(sorted(labels))} of {origins[split]} include none of the training classes "
                f"{format_names(sorted(classes['train']))}. List it in data.ignore, or set data.class_directory."
            )


def _reject_placeholder_labels(entries: list[Entry], origins: Mapping[str, str]) -> None:
    """Raise if a table gives every test file the same label, as a competition does whose test labels are secret."""
    labels = [entry.label for entry in entries if entry.split == "test" and entry.from_table]
    if "train" in origins and len(labels) >= _MIN_PLACEHOLDER_COUNT and len(set(labels)) == 1:
        raise InputError(
            f"every test file ({origins['test']}) has the label '{labels[0]}', which may be a placeholder. If it is, "
            "list those files in data.ignore; if it is not, name the tables in data.label_table."
        )


def _join_phrases(phrases: list[str]) -> str:
    return " and ".join(phrases) if len(phrases) <= 3 else f"{phrases[0]} and {len(phrases) - 1:,} more"
