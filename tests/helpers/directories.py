"""Builds data directories of empty files, which is all that a listing reads."""

import re

from certlight.datamodules import DataSettings
from certlight.datamodules.sources.directory_layouts import list_directory


def expand_braces(pattern):
    """Return the paths of a shell-style pattern such as {train,test}/{cat,dog}."""
    match = re.search(r"\{(.*?)\}", pattern)
    if match is None:
        return [pattern]
    variants = [pattern[: match.start()] + choice + pattern[match.end() :] for choice in match[1].split(",")]
    return [path for variant in variants for path in expand_braces(variant)]


def write_files(root, patterns, tables=None):
    """Create the files of `patterns`, separated by semicolons, and `tables` by path. A directory gets two images."""
    paths = [path for pattern in patterns.split("; ") for path in expand_braces(pattern)]
    contents = {}
    for path in paths:
        is_file = "." in path.rpartition("/")[2]
        contents |= dict.fromkeys([path] if is_file else [f"{path}/0.png", f"{path}/1.png"], b"")
    for path, content in (contents | (tables or {})).items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(content.encode() if isinstance(content, str) else content)


def read_listing(root, **settings):
    return list_directory(root, DataSettings(**settings))
