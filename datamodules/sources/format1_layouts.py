"""The directory layouts of run format 1. A stored format 1 run keeps its split only if these rules stay fixed."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from certlight.datamodules.sources.directory_tree import (
    Directory,
    DirectoryTree,
    get_parent,
    get_stem,
    get_suffix,
    normalize_unicode,
    scan_directory,
)
from certlight.datamodules.sources.label_csv import DELIMITERS, read_table_text, split_rows
from certlight.datamodules.sources.listing import IMAGES, UNSPLIT, Entry, FileKind, Listing
from certlight.errors import InputError, require

_SPLITS = {"train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val"}
_SPLITS |= {"test": "test", "testing": "test"}
# The file, label and split columns, each in order of preference.
_COLUMN_NAMES = (
    ("file", "filename", "filepath", "path", "image", "imagepath", "imagename", "img", "imageid", "id", "name"),
    ("label", "labels", "class", "classname", "category", "target"),
    ("split",),
)
_MAX_HEADER_ROW = 20


def list_format1_directory(root: Path, kind: FileKind = IMAGES) -> Listing:
    """List the samples of `root` with the labels and splits that a format 1 run read from it."""
    tree = scan_directory(root, kind)
    entries = _list_entries(tree)
    origins = {entry.split: "the directory, as read in run format 1" for entry in entries}
    label_origin = "a label table" if any(entry.from_table for entry in entries) else "class directories"
    unread_names = sorted(set(tree.top.list_samples()).difference(entry.name for entry in entries))
    return Listing(entries, origins, label_origin, {"not read in run format 1": unread_names} if unread_names else {})


def _list_entries(tree: DirectoryTree) -> list[Entry]:
    annotations = tree.root / "val" / "val_annotations.txt"
    if annotations.is_file():  # TinyImageNet, whose test images have no labels
        rows = [line.split() for line in read_table_text(annotations).splitlines()]
        entries = [Entry(f"val/images/{cells[0]}", cells[1], "val") for cells in rows if len(cells) >= 2]
        directories = [child for child in tree.top.children if child.name == "train"]
    else:
        entries = []
        directories = [child for child in tree.top.children if child.name.lower() in _SPLITS]
        if not directories or (tree.root / "labels.csv").is_file():
            return _list_split(tree, tree.top, UNSPLIT)
    return [entry for child in directories for entry in _list_split(tree, child, _SPLITS[child.name.lower()])] + entries


def _list_split(tree: DirectoryTree, directory: Directory, split: str) -> list[Entry]:
    tables = [path for path in tree.other_files if get_suffix(path) == ".csv" and get_parent(path) == directory.path]
    for table in tables:
        if table.rpartition("/")[2].lower() == "labels.csv":
            return _list_table(tree, directory, table, split)
    classes = {normalize_unicode(child.name): child for child in directory.children}
    if len(tables) == 1 and classes.keys() <= {f"{tree.kind.noun}s"}:
        return _list_table(tree, directory, tables[0], split)
    require(classes, f"{tree.root / directory.path} has no class directories and no labels.csv.")
    return [Entry(name, label, split) for label, child in classes.items() for name in child.list_samples()]


def _list_table(tree: DirectoryTree, directory: Directory, table: str, default_split: str) -> list[Entry]:
    index = _Format1FileIndex(directory.list_samples(), directory.path, tree.kind)
    entries: dict[str, Entry] = {}
    for line_number, (reference, label, split) in _read_rows(tree.root / table):
        matches = index.find_files(reference)
        if len(matches) != 1:
            raise InputError(
                f"{tree.root / table}, line {line_number}: '{reference}' must name one file; got {matches[:3]}."
            )
        directory_split = _SPLITS.get(matches[0].partition("/")[0].lower(), default_split)
        split = _SPLITS.get(split.lower(), directory_split)
        entries.setdefault(matches[0], Entry(matches[0], normalize_unicode(label), split, from_table=True))
    return list(entries.values())


def _read_rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number, and the file, label and split cells, of each row below the header."""
    text = read_table_text(path)
    for delimiter in DELIMITERS:
        rows = split_rows(text, delimiter)
        for header_index, (_, header) in enumerate(rows[:_MAX_HEADER_ROW]):
            keys = [re.sub(r"[\s_-]", "", cell).lower() for cell in header]
            columns = [next((keys.index(name) for name in names if name in keys), None) for names in _COLUMN_NAMES]
            if None in columns[:2]:
                continue
            for line_number, cells in rows[header_index + 1 :]:
                if any(cells) and cells != header:
                    yield (
                        line_number,
                        ["" if index is None or index >= len(cells) else cells[index] for index in columns],
                    )
            return
    raise InputError(f"{path} needs a header row with a 'file' column and a 'label' column.")


class _Format1FileIndex:
    """Finds sample files by their path below `directory` or their bare name, with or without the extension."""

    def __init__(self, names: Iterable[str], directory: str, kind: FileKind) -> None:
        self._kind = kind
        self._by_path: dict[str, list[str]] = {}
        self._by_stem: dict[str, list[str]] = {}
        self._by_bare_stem: dict[str, list[str]] = {}
        prefix = f"{directory}/" if directory else ""
        for name in names:
            path = normalize_unicode(name.removeprefix(prefix))
            stem = get_stem(path, self._kind)
            self._by_path.setdefault(path, []).append(name)
            self._by_stem.setdefault(stem, []).append(name)
            self._by_bare_stem.setdefault(stem.rpartition("/")[2], []).append(name)

    def find_files(self, reference: str) -> list[str]:
        """Return the files that `reference` could name, by the most exact spelling that matches any."""
        path = normalize_unicode(reference.replace("\\", "/").removeprefix("./"))
        if path in self._by_path:
            return self._by_path[path]
        stem = get_stem(path, self._kind)
        return self._by_stem.get(stem) or self._by_bare_stem.get(stem, [])
