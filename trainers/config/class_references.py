"""Finds the values of a config that select a class, by a built-in name or by an import path."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from certlight.trainers.config.identity import ConfigDict

# The keys whose value is one name.
NAME_KEYS = ("data.source", "network.name", "network.defense", "threat.kind", "objective.name")
# The keys whose value is a list. An entry is a name, or a mapping that has the name under this key.
NAME_LIST_KEYS = {
    "evaluation.threats": "kind",
    "evaluation.attacks": "name",
    "evaluation.certifiers": "name",
    "trainer.callbacks": "class_path",
    "trainer.logger": "class_path",
}


class ClassReference(NamedTuple):
    """The location `container[item]` of a name, in the value of the dotted config `key`."""

    key: str
    container: Any
    item: str | int

    @property
    def name(self) -> str:
        return self.container[self.item]


def get_setting(config: ConfigDict, key: str, default: Any = None) -> Any:
    """Return the value of `section.name` in a config that may be incomplete or invalid."""
    section, _, name = key.partition(".")
    contents = config.get(section)
    return contents.get(name, default) if isinstance(contents, dict) else default


def find_class_references(config: ConfigDict) -> Iterator[ClassReference]:
    """Yield each name in `config`. Values of an invalid type are skipped, and are left for the parser to reject."""
    for key in NAME_KEYS:
        if isinstance(get_setting(config, key), str):
            section, _, name = key.partition(".")
            yield ClassReference(key, config[section], name)
    for key, name_key in NAME_LIST_KEYS.items():
        entries = get_setting(config, key)
        if not isinstance(entries, list):
            continue
        for index, entry in enumerate(entries):
            if isinstance(entry, str):
                yield ClassReference(key, entries, index)
            elif isinstance(entry, dict) and isinstance(entry.get(name_key), str):
                yield ClassReference(key, entry, name_key)
