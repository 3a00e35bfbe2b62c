"""One scan of a directory tree, and operations on its relative paths."""

import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from certlight.datamodules.sources.listing import FileKind
from certlight.errors import InputError

IGNORED = "matched by data.ignore"
UNREADABLE = "unreadable"
LINK_LOOP = "symbolic link to a parent directory"
_HIDDEN_PREFIXES = (".", "__MACOSX", "@eaDir")
# Symbolic links between sibling directories multiply the paths factorially.
_MAX_PATHS_PER_DIRECTORY = 8
_MAX_LISTED_NAMES = 6

type _DirectoryId = tuple[int, int]


@dataclass(eq=False)
class Directory:
    """A scanned directory. Every path is a POSIX path relative to the root, whose own path is "".

    Attributes:
        children: The subdirectories that contain samples at any depth, sorted by name.
        samples: The paths of the sample files directly inside it, sorted.
    """

    path: str
    children: list["Directory"] = field(default_factory=list)
    samples: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    def walk(self) -> Iterator["Directory"]:
        """Yield this directory and its descendants, parents first."""
        stack = [self]
        while stack:
            directory = stack.pop()
            yield directory
            stack.extend(reversed(directory.children))

    def skip_wrappers(self) -> "Directory":
        """Return the first directory, from this one down, that holds samples or several subdirectories."""
        directory = self
        while len(directory.children) == 1 and not directory.samples:
            directory = directory.children[0]
        return directory

    def list_samples(self) -> list[str]:
        """Return the paths of the sample files at any depth."""
        return [name for directory in self.walk() for name in directory.samples]


@dataclass
class DirectoryTree:
    """The contents of `root`, without hidden files.

    Attributes:
        top: The node of `root` itself.
        other_files: The paths of the files that are not samples, sorted.
        aliases: Groups of paths that lead to the same directory, through symbolic links.
        skipped: The paths that were not scanned, by reason.
    """

    root: Path
    kind: FileKind
    top: Directory = field(default_factory=lambda: Directory(""))
    other_files: list[str] = field(default_factory=list)
    aliases: list[list[str]] = field(default_factory=list)
    skipped: dict[str, list[str]] = field(default_factory=dict)

    def skip(self, reason: str, path: str) -> None:
        self.skipped.setdefault(reason, []).append(path)


def scan_directory(root: Path, kind: FileKind, is_ignored: Callable[[str], object] | None = None) -> DirectoryTree:
    """Scan `root` once, following symbolic links except those that lead to a parent directory."""
    tree = DirectoryTree(root, kind)
    paths_by_id: dict[_DirectoryId, list[str]] = defaultdict(list)
    stack = [(tree.top, frozenset(map(_get_directory_id, root.resolve().parents)))]
    scanned = []
    while stack:
        directory, parent_ids = stack.pop()
        try:
            directory_id = _get_directory_id(root / directory.path)
            if directory_id in parent_ids:
                tree.skip(LINK_LOOP, f"{directory.path}/")
                continue
            _scan_entries(tree, directory, is_ignored)
        except OSError:
            tree.skip(UNREADABLE, f"{directory.path}/")
            continue
        paths = paths_by_id[directory_id]
        paths.append(directory.path)
        if len(paths) > _MAX_PATHS_PER_DIRECTORY:
            raise InputError(
                f"{root}: symbolic links lead to one directory by more than {_MAX_PATHS_PER_DIRECTORY} paths, such "
                f"as {sorted(paths, key=len)[:3]}. List the links in data.ignore."
            )
        scanned.append(directory)
        ancestor_ids = parent_ids | {directory_id}
        stack.extend((child, ancestor_ids) for child in directory.children)
    for directory in reversed(scanned):
        directory.children = [child for child in directory.children if child.children or child.samples]
    tree.other_files.sort()
    tree.aliases = [sorted(paths) for paths in paths_by_id.values() if len(paths) > 1]
    return tree


def _get_directory_id(path: Path) -> _DirectoryId:
    status = path.stat()
    # Some network file systems report inode 0 for everything.
    return status.st_dev, status.st_ino or hash(path.resolve())


def _scan_entries(tree: DirectoryTree, directory: Directory, is_ignored: Callable[[str], object] | None) -> None:
    prefix = f"{directory.path}/" if directory.path else ""
    with os.scandir(tree.root / directory.path) as iterator:
        entries = sorted(iterator, key=lambda entry: entry.name)
    for entry in entries:
        if entry.name.startswith(_HIDDEN_PREFIXES):
            continue
        path = prefix + entry.name
        # `DirEntry.is_dir` raises for a link that points to itself.
        is_directory = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
        if is_ignored is not None and is_ignored(path):
            tree.skip(IGNORED, f"{path}/" if is_directory else path)
        elif is_directory:
            directory.children.append(Directory(path))
        elif get_suffix(entry.name) in tree.kind.suffixes:
            directory.samples.append(path)
        else:
            tree.other_files.append(path)


def get_suffix(path: str) -> str:
    """Return the extension of `path` in lower case, with its dot, or "" if it has none."""
    return os.path.splitext(path)[1].lower()


def get_parent(path: str) -> str:
    return path.rpartition("/")[0]


def normalize_unicode(text: str) -> str:
    """Compose accented characters: macOS stores file names with combining marks, and a table does not."""
    return unicodedata.normalize("NFC", text)


def get_stem(path: str, kind: FileKind) -> str:
    """Return `path` in lower case, without its extension if that is a suffix of `kind`."""
    path = path.lower()
    stem, dot, extension = path.rpartition(".")
    return stem if dot + extension in kind.suffixes else path


def build_directory(path: str, names: Iterable[str]) -> Directory:
    """Build the tree of the directory `path` that holds only the sample files `names`."""
    directories = {path: Directory(path)}
    for name in names:
        parent = get_parent(name)
        if parent not in directories:
            _add_directory(directories, parent)
        directories[parent].samples.append(name)
    return directories[path]


def _add_directory(directories: dict[str, Directory], path: str) -> None:
    parent = get_parent(path)
    if parent not in directories:
        _add_directory(directories, parent)
    directories[path] = Directory(path)
    directories[parent].children.append(directories[path])


def compile_patterns(patterns: Iterable[str]) -> re.Pattern[str]:
    """Compile glob patterns for `fullmatch` against relative paths. Only `**/` matches across a slash."""
    expressions = []
    for pattern in patterns:
        path = posixpath.normpath(pattern.replace("\\", "/"))
        # The file system may store either Unicode form.
        for form in ("NFC", "NFD"):
            expression = "" if path == "." else re.escape(unicodedata.normalize(form, path))  # type: ignore[arg-type]
            expressions.append(re.sub(r"\\\*\\\*/|(?:\\\*)+|\\\?|\\.", _translate_wildcard, expression))
    return re.compile("|".join(expressions))


def _translate_wildcard(match: re.Match[str]) -> str:
    if match[0] == r"\*\*/":
        return "(?:.*/)?"
    if match[0].startswith(r"\*"):
        return "[^/]*"
    return "[^/]" if match[0] == r"\?" else match[0]


def select_paths(paths: Collection[str], patterns: Iterable[str], key: str, noun: str) -> list[str]:
    """Return the `paths` that match the `patterns` of the setting `key`, each of which must match one."""
    selected_paths: list[str] = []
    for pattern in patterns:
        matches = list(filter(compile_patterns([pattern]).fullmatch, paths))
        if not matches:
            raise InputError(f"data.{key} '{pattern}' matches no {noun}. There are {format_names(paths)}.")
        selected_paths += matches
    return list(dict.fromkeys(selected_paths))


def format_names(names: Iterable[str]) -> str:
    """Return the first few distinct `names` as a list for a message. The root is written as a dot."""
    distinct_names = list(dict.fromkeys(names))
    omitted_count = len(distinct_names) - _MAX_LISTED_NAMES
    text = ", ".join(name or "." for name in distinct_names[:_MAX_LISTED_NAMES])
    return f"[{text}] and {omitted_count:,} more" if omitted_count > 0 else f"[{text}]"
