"""Finds splits that only the names of the files give, as in train_001.png and test_001.png."""

import re
from collections.abc import Mapping, Sequence
from functools import cache

from certlight.datamodules.settings import DataSettings
from certlight.datamodules.sources.directory_tree import format_names
from certlight.datamodules.sources.split_names import assign_splits, get_split_role
from certlight.errors import InputError

_DIGITS = re.compile(r"\d+")
# Random identifiers spell a word such as `val` by chance, but less often than this.
_MIN_HELD_OUT_FRACTION = 0.02


def find_file_name_splits(names: Sequence[str], labels: Mapping[str, str], settings: DataSettings) -> dict[str, str]:
    """Return the split of each of the files `names`, or nothing if their names do not divide them."""
    if settings.file_name_splits is False:
        return {}
    get_role = cache(get_split_role)
    roles = {name: get_role(_DIGITS.sub("0", name.rpartition("/")[2])) for name in names}
    held_out_names = [name for name, role in roles.items() if role not in (None, "train")]
    distinct_roles = set(roles.values())
    # A split word that is the same in all the files of a class belongs to the class's name, as in test_tube_1.png.
    divides_classes = len({(labels[name], roles[name]) for name in names}) > len({labels[name] for name in names})
    if settings.file_name_splits is None:
        if not divides_classes or len(held_out_names) < max(2, _MIN_HELD_OUT_FRACTION * len(names)):
            return {}
        if None in distinct_roles:
            raise InputError(
                f"the names of {format_names(held_out_names)} could define a split. Set data.file_name_splits to true "
                "to use them, with the other files as training data, or to false to split by content."
            )
    splits_by_role = assign_splits({role or "train" for role in distinct_roles})
    splits = {name: splits_by_role.get(role or "train", "") for name, role in roles.items()}
    if not held_out_names or not all(splits.values()):
        raise InputError(
            f"the split words {format_names(sorted(filter(None, distinct_roles)))} of the file names do not give one "
            "validation or test split each. Set data.file_name_splits to false, or list some files in data.ignore."
        )
    return splits
