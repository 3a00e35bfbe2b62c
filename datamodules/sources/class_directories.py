"""Reads labels from the names of directories, and rejects directories that could be classes or something else."""

import posixpath
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from certlight.datamodules.settings import DataSettings, to_list
from certlight.datamodules.sources.directory_tree import (
    Directory,
    format_names,
    get_parent,
    normalize_unicode,
    select_paths,
)
from certlight.datamodules.sources.split_directories import SPLIT_KEYS_HINT, has_configured_splits, has_one_label_each
from certlight.datamodules.sources.split_names import (
    get_split_role,
    has_partition_word,
    is_generic_name,
    is_split_name,
    remove_split_affix,
    tokenize_name,
)
from certlight.datamodules.sources.table_annotations import Annotations
from certlight.errors import InputError

# Split names that are also ordinary class names: a vehicle, and the opposite of `invalid`.
_COMMON_CLASS_NAMES = {"train", "valid"}
_NON_CLASS_NAMES = {"images", "imgs", "unlabeled", "unlabelled"}
_MAX_SPLIT_COUNT = 3
_SHARD_WORDS = {"part", "shard", "batch", "chunk", "images"}


def read_configured_labels(top: Directory, settings: DataSettings) -> dict[str, str]:
    """Return the label of each file below a directory that data.class_directory matches."""
    directories = {directory.path: directory for directory in top.walk() if directory.path}
    paths = select_paths(directories, to_list(settings.class_directory), "class_directory", "directory with samples")
    return _label_samples([directories[path] for path in sorted(paths)])


def infer_labels(groups: Sequence[Directory], splits: Mapping[str, str], settings: DataSettings) -> dict[str, str]:
    """Return the label of each file in `groups`, which are the split directories, or else the root alone."""
    class_depth = _find_class_depth(splits)
    if class_depth is not None:
        has_branches = [bool(group.skip_wrappers().children) for group in groups]
        if not any(has_branches) and all(group.path.count("/") >= class_depth for group in groups):
            class_names = {group: _get_class_name(group, class_depth) for group in groups}
            _reject_non_class_names(list(class_names.values()), "", settings)
            return {name: label for group, label in class_names.items() for name in group.list_samples()}
        if not (has_configured_splits(settings) and all(has_branches)):
            raise InputError(
                f"the classes could be above or below the split directories {format_names(splits)}. Set "
                "data.class_directory to a pattern that matches the class directories, or list some in data.ignore."
            )
    known_names = {child.name for group in groups for child in group.skip_wrappers().children}
    labels: dict[str, str] = {}
    for group in groups:
        labels |= _label_samples(_find_class_directories(group, known_names, bool(splits), settings))
    return labels


def reject_unexplained_directories(group: Directory, annotations: Annotations) -> None:
    """Raise if the subdirectories of `group`, whose files a table labels, could be splits or other classes."""
    labels = annotations.labels
    label_origin = format_names(annotations.describe_labels())
    directories = group.skip_wrappers().children
    names = [directory.name for directory in directories]
    if len(names) < 2:
        return
    label_values = set(labels.values())
    if label_values.issuperset(names):
        for name, directory_label in _label_samples(directories).items():
            if labels[name] != directory_label:
                raise InputError(
                    f"{name} is labeled '{labels[name]}' by {label_origin}, but '{directory_label}' by its directory. "
                    "Set data.class_directory to none to use the table, or data.label_column to none to use the "
                    "directories."
                )
        return
    is_declared = not any(item.is_label_inferred for item in annotations.tables)
    has_splits = all(name in annotations.splits for name in group.list_samples())
    is_explained = _are_shards(names) or (is_declared and (has_splits or _is_numbered_series(directories)))
    if not is_explained and not has_one_label_each(directories, labels):
        raise InputError(
            f"the directories {format_names(directory.path for directory in directories)} could be splits or classes, "
            f"but the labels come from {label_origin}. If they are splits, assign them with {SPLIT_KEYS_HINT}. If they "
            "are classes, set data.label_column to none. If they mean nothing, set data.class_directory to none."
        )


def _get_class_name(split_directory: Directory, class_depth: int) -> str:
    """Return the class of a split directory such as cat/train or cat_train."""
    components = split_directory.path.split("/")
    name = components[class_depth]
    if class_depth == len(components) - 1:
        name = remove_split_affix(name) or name
    return normalize_unicode(name)


def _are_shards(names: Sequence[str]) -> bool:
    """Return whether all `names` are a word for a shard and a number or letter, such as part_1 or batch_a."""
    word_sets = {frozenset(word for word in tokenize_name(name) if len(word) > 1) for name in names}
    return len(word_sets) == 1 and not _SHARD_WORDS.isdisjoint(word_sets.pop())


def _is_numbered_series(directories: Sequence[Directory]) -> bool:
    """Return whether `directories` are shards or identifiers, such as part_1 and part_2."""
    names = [directory.name for directory in directories]
    if any(map(has_partition_word, names)) or not all(any(map(str.isdigit, name)) for name in names):
        return False
    if len(names) > _MAX_SPLIT_COUNT:
        return True
    has_common_stem = len({tuple(tokenize_name(name)) for name in names}) == 1
    return has_common_stem and not any(directory.skip_wrappers().children for directory in directories)


def _label_samples(class_directories: Sequence[Directory]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for directory in class_directories:
        labels |= dict.fromkeys(directory.list_samples(), normalize_unicode(directory.name))
    return labels


def _find_class_depth(splits: Mapping[str, str]) -> int | None:
    """Return the path component in which the directories of one split differ, as cat/train and dog/train do."""
    for split in dict.fromkeys(splits.values()):
        paths = [path.split("/") for path, path_split in splits.items() if path_split == split]
        for depth, components in enumerate(zip(*paths, strict=False)):
            if len(set(components)) > 1:
                return depth
    return None


def _find_class_directories(
    group: Directory, known_names: Collection[str], is_split: bool, settings: DataSettings
) -> list[Directory]:
    """Return the class directories of `group`. `known_names` are those of all splits, of which it may have one."""
    parent = group.skip_wrappers()
    wrappers = [directory for directory in group.walk() if len(group.path) < len(directory.path) <= len(parent.path)]
    if not parent.children:
        named_wrappers = [directory for directory in wrappers if not is_generic_name(directory.name)]
        known_wrappers = [directory for directory in wrappers if directory.name in known_names]
        class_directories = known_wrappers if known_names else named_wrappers
        if not class_directories:
            _raise_unlabeled(group, is_split)
        return class_directories[-1:]
    if parent.samples:
        pattern = posixpath.join(parent.path, f"*{posixpath.splitext(parent.samples[0])[1]}")
        raise InputError(
            f"the files {format_names(parent.samples)} lie beside the directories "
            f"{format_names(child.path for child in parent.children)}, and have no label. Move them into a class "
            f"directory, or list them in data.ignore, as in ['{pattern}']."
        )
    if not {child.name for child in parent.children} <= set(settings.class_names or ()):
        _reject_non_class_names([child.name for child in parent.children], parent.path, settings)
        _reject_nested_classes(parent)
    return parent.children


def _raise_unlabeled(group: Directory, is_split: bool) -> None:
    message = (
        f"the files in '{group.path or '.'}' have no labels: it has no class directories, and no table labels them."
    )
    if is_split:
        raise InputError(
            f"{message} List '{group.path}' in data.ignore to skip it; or, if it is itself a class, set "
            f"data.class_directory to '{posixpath.join(get_parent(group.path), '*')}'."
        )
    raise InputError(
        f"{message} Add a subdirectory for each class, or a labels.csv with a header row of 'file' and 'label'; or "
        "name a table and its column with data.label_table and data.label_column."
    )


def _reject_non_class_names(names: Sequence[str], parent: str, settings: DataSettings) -> None:
    suspects = [name for name in dict.fromkeys(names) if is_split_name(name) or name.casefold() in _NON_CLASS_NAMES]
    suspects += _find_split_variants(names)
    suspects = [name for name in suspects if name not in (settings.class_names or ())]
    if len(suspects) > 1 or (suspects and suspects[0].casefold() not in _COMMON_CLASS_NAMES):
        raise InputError(
            f"{format_names(posixpath.join(parent, name) for name in suspects)} may not be classes like the other "
            f"directories in {format_names(names)}. If they are, set data.class_directory to "
            f"'{_get_pattern(parent, 1)}'; otherwise assign them with {SPLIT_KEYS_HINT}, or list them in data.ignore."
        )


def _find_split_variants(names: Sequence[str]) -> list[str]:
    """Return the `names` that differ from another only by a split word, as cat_test does from cat and cat_train."""
    names_by_stem: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        names_by_stem.setdefault(remove_split_affix(name), []).append(name)
    variants = []
    for stem, group in names_by_stem.items():
        affixed_names = [name for name in group if name != stem]
        # `oval` beside `o` is not a split: a single affix must be a word of its own.
        if stem and len(group) > 1 and (len(affixed_names) > 1 or get_split_role(affixed_names[0])):
            variants += affixed_names
    return variants


def _reject_nested_classes(parent: Directory) -> None:
    """Raise if the directories below the children of `parent` could be the classes, or splits."""
    inner_names = {
        child: {directory.name for directory in child.walk() if directory is not child} - {child.name}
        for child in parent.children
    }
    name_counts = Counter(name for names in inner_names.values() for name in names)
    sibling_names = {child.name for child in parent.children}
    branching = [child for child in parent.children if child.skip_wrappers().children]
    shared_names = {name for child in branching for name in inner_names[child] if name_counts[name] > 1}
    suspects = {name for name in shared_names if not is_generic_name(name)}
    suspects |= {name for name in name_counts if name in sibling_names or is_split_name(name)}
    roles = [set(map(get_split_role, names)) - {None} for names in inner_names.values()]
    has_common_role = len(roles) > 1 and bool(set.intersection(*roles))
    for names, child_roles in zip(inner_names.values(), roles, strict=True):
        if has_common_role or len(child_roles) > 1:
            suspects |= set(filter(get_split_role, names))
    # One directory of classes beside a few other pictures, as in PetImages/cat, PetImages/dog and docs.
    containers = [child for child in branching if not child.samples]
    nested_count = sum(len(child.list_samples()) for child in containers)
    is_dominant = len(parent.children) <= _MAX_SPLIT_COUNT or 2 * nested_count > len(parent.list_samples())
    # A few directories with different classes, as in seen/cat and unseen/bus. Numbered ones are recordings or subjects.
    is_numbered = any(character.isdigit() for name in name_counts for character in name)
    could_be_splits = len(parent.children) <= _MAX_SPLIT_COUNT and not is_numbered
    if could_be_splits or (len(containers) < len(parent.children) and is_dominant):
        suspects |= {name for child in containers for name in inner_names[child] if not is_generic_name(name)}
    if suspects:
        holders = [child.path for child in parent.children if not suspects.isdisjoint(inner_names[child])]
        raise InputError(
            f"{format_names(holders)} hold the subdirectories {format_names(sorted(suspects))}, so either level could "
            f"be the classes or the splits. Assign the splits with {SPLIT_KEYS_HINT}; or set data.class_directory to "
            f"'{_get_pattern(parent.path, 1)}' or '{_get_pattern(parent.path, 2)}'; or list directories in data.ignore."
        )


def _get_pattern(parent: str, depth: int) -> str:
    """Return the pattern of all directories `depth` levels below `parent` and below the other splits."""
    parent_depth = len(parent.split("/")) if parent else 0
    return "/".join("*" for _ in range(parent_depth + depth))
