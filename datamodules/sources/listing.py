"""The result of reading a directory: its sample files, with their labels and splits."""

from dataclasses import dataclass, field
from typing import NamedTuple

from certlight.datamodules.sources.image_io import IMAGE_SUFFIXES

UNSPLIT = ""


class Entry(NamedTuple):
    """One sample file.

    Attributes:
        name: Its POSIX path, relative to the root.
        split: "train", "val", "test" or `UNSPLIT`.
        from_table: Whether `label` was read from a table, in which an integer may be a class index.
    """

    name: str
    label: str
    split: str
    from_table: bool = False


class FileKind(NamedTuple):
    """The files that count as samples: their noun in messages, and their lower-case suffixes."""

    noun: str
    suffixes: set[str]


IMAGES = FileKind("image", IMAGE_SUFFIXES)


@dataclass
class Listing:
    """The samples of a directory, and where their splits and labels came from.

    Attributes:
        origins: A phrase for each split that has entries, such as "directory training_set".
        label_origin: A phrase such as "class directories".
        skipped: The relative paths that were not read, by reason. The path of a directory ends with a slash.
        class_order: The labels in the order in which the tables number them, if they do.
    """

    entries: list[Entry]
    origins: dict[str, str]
    label_origin: str
    skipped: dict[str, list[str]] = field(default_factory=dict)
    class_order: list[str] = field(default_factory=list)
