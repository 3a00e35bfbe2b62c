"""Finds sample files by the names that a table uses for them."""

import posixpath
from collections.abc import Sequence

from certlight.datamodules.sources.directory_tree import get_stem, get_suffix, normalize_unicode
from certlight.datamodules.sources.listing import FileKind


class FileIndex:
    """Maps every trailing part of a file's path, without case or extension, to the file.

    The `ignored_names` are indexed too, after the others, so that their rows do not count as missing files.
    """

    def __init__(self, names: Sequence[str], ignored_names: set[str], kind: FileKind) -> None:
        self.kind = kind
        self.file_count = len(names)
        self.ignored_names = ignored_names
        self._by_path: dict[str, list[str]] = {}
        self._by_tail: dict[str, list[str]] = {}
        for name in [*names, *sorted(ignored_names)]:
            tail = get_stem(normalize_unicode(name), kind)
            self._by_path.setdefault(tail, []).append(name)
            while tail:
                self._by_tail.setdefault(tail, []).append(name)
                tail = tail.partition("/")[2]

    def has_sample_suffix(self, reference: str) -> bool:
        return get_suffix(reference) in self.kind.suffixes

    def find_files(self, reference: str, directory: str) -> list[str]:
        """Return the files that `reference` could name in a table that is stored in `directory`.

        The reference may be relative to `directory`, to the root, or to a directory above or below the root.
        """
        path = posixpath.normpath(normalize_unicode(reference).replace("\\", "/"))
        tail = get_stem(path, self.kind)
        prefix = f"{normalize_unicode(directory).lower()}/" if directory else ""
        matches = self._by_path.get(prefix + tail) or self._by_path.get(tail) or self._by_tail.get(tail)
        while not matches and "/" in tail:
            tail = tail.partition("/")[2]
            matches = self._by_path.get(tail) or self._by_path.get(prefix + tail)
        if matches and len(matches) == 2:
            # Two files may differ only in case or in their extension.
            return [name for name in matches if f"/{normalize_unicode(name)}".endswith(f"/{path}")] or matches
        return matches or []
