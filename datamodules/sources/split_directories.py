"""Finds the directories that hold the splits."""

from collections.abc import Mapping, Sequence

from certlight.datamodules.settings import DIRECTORY_KEYS, DataSettings, to_list
from certlight.datamodules.sources.directory_tree import Directory, format_names, get_parent, select_paths
from certlight.datamodules.sources.split_names import assign_splits, get_split_role, is_generic_name, is_split_name
from certlight.errors import InputError

SPLIT_KEYS_HINT = "data.train_directory, data.validation_directory or data.test_directory"


def has_configured_splits(settings: DataSettings) -> bool:
    return any(getattr(settings, key) for key in DIRECTORY_KEYS.values())


def find_split_directories(top: Directory, labels: Mapping[str, str], settings: DataSettings) -> dict[str, str]:
    """Return the split of each split directory, by path. `labels` holds the file labels that are already known."""
    if has_configured_splits(settings):
        return _select_configured_directories(top, settings)
    parent = top.skip_wrappers()
    if _is_split_level(parent.children, labels, settings):
        return _assign_directories(parent.children)
    splits = _find_nested_directories(parent, labels)
    if splits:
        return splits
    # The only directory is itself a split, as in train/cat and train/dog.
    components = parent.path.split("/")
    for depth, component in enumerate(components, 1):
        if is_split_name(component) and component not in labels.values():
            return {"/".join(components[:depth]): assign_splits([component])[component]}
    return {}


def group_samples(top: Directory, splits: Mapping[str, str]) -> dict[str, list[str]]:
    """Return the samples of each directory in `splits`, where the innermost applies. Every sample must have one."""
    split_paths: dict[str, str | None] = {}
    groups: dict[str, list[str]] = {path: [] for path in splits}
    leftovers = []
    for directory in top.walk():
        split_path = directory.path if directory.path in splits else split_paths.get(get_parent(directory.path))
        split_paths[directory.path] = split_path
        if split_path is not None:
            groups[split_path] += directory.samples
        elif directory.samples:
            leftovers.append(directory)
    if leftovers:
        ancestors = {path[:index] for path in splits for index, character in enumerate(path) if character == "/"}
        names = [name for directory in leftovers for name in _name_leftover(directory, ancestors)]
        found_directories = f", beside the split directories {format_names(splits)}" if splits else ""
        raise InputError(
            f"cannot tell which split {format_names(names)} belong to{found_directories}. Assign them with "
            f"{SPLIT_KEYS_HINT}, or list them in data.ignore."
        )
    return {path: names for path, names in groups.items() if names}


def has_one_label_each(directories: Sequence[Directory], labels: Mapping[str, str]) -> bool:
    """Return whether the samples of each directory share a known label, and the directories differ in it."""
    label_sets = [{labels.get(name) for name in directory.list_samples()} for directory in directories]
    is_uniform = all(len(label_set) == 1 and None not in label_set for label_set in label_sets)
    return is_uniform and len(set().union(*label_sets)) > 1


def _name_leftover(directory: Directory, ancestors: set[str]) -> list[str]:
    """Return the outermost path around `directory` that holds no split directory, or else its own files."""
    path = directory.path
    if not path or path in ancestors:
        return directory.samples
    while get_parent(path) and get_parent(path) not in ancestors:
        path = get_parent(path)
    return [path]


def _select_configured_directories(top: Directory, settings: DataSettings) -> dict[str, str]:
    paths = [directory.path for directory in top.walk()]
    splits: dict[str, str] = {}
    for split, key in DIRECTORY_KEYS.items():
        for path in select_paths(paths, to_list(getattr(settings, key)), key, "directory with samples"):
            if splits.setdefault(path, split) != split:
                raise InputError(f"data.{DIRECTORY_KEYS[splits[path]]} and data.{key} both match '{path or '.'}'.")
    # Sibling directories whose names are clear need no key.
    configured_splits = set(splits.values())
    parents = {get_parent(path) for path in splits if path} - splits.keys()
    for directory in top.walk():
        if directory.path in parents:
            configured = {
                child.name.casefold(): splits[child.path] for child in directory.children if child.path in splits
            }
            names = assign_splits([child.name for child in directory.children], configured)
            for child in directory.children:
                if child.name in names and names[child.name] not in configured_splits:
                    splits[child.path] = names[child.name]
    return splits


def _is_split_level(directories: Sequence[Directory], labels: Mapping[str, str], settings: DataSettings) -> bool:
    """Return whether the sibling `directories` are splits, and not classes of which one has a name such as `train`."""
    roles = {directory: get_split_role(directory.name) for directory in directories}
    candidates = [directory for directory in directories if roles[directory] is not None]
    if not candidates or has_one_label_each(directories, labels):
        return False
    if any(name in labels for directory in candidates for name in directory.list_samples()):
        return True
    if any(map(_has_class_subdirectories, candidates)):
        return len(candidates) == len(directories) or not all(map(_holds_only_splits, directories))
    is_listed_in_classes = {directory.name for directory in directories} <= set(settings.class_names or ())
    return len(candidates) == len(directories) and len(set(roles.values())) > 1 and not is_listed_in_classes


def _has_class_subdirectories(directory: Directory) -> bool:
    return any(not is_generic_name(inner.name) for inner in directory.walk() if inner is not directory)


def _holds_only_splits(directory: Directory) -> bool:
    return bool(directory.children) and all(is_split_name(child.name) for child in directory.children)


def _assign_directories(directories: Sequence[Directory]) -> dict[str, str]:
    splits = assign_splits(directory.name for directory in directories)
    undecided_paths = [directory.path for directory in directories if directory.name not in splits]
    if not splits:
        raise InputError(
            f"the directories {format_names(undecided_paths)} claim the same split. Assign them with "
            f"{SPLIT_KEYS_HINT}, or list some in data.ignore."
        )
    return {directory.path: splits[directory.name] for directory in directories if directory.name in splits}


def _find_nested_directories(parent: Directory, labels: Mapping[str, str]) -> dict[str, str]:
    """Return the split directories one level further down, as in cat/train and cat/test."""
    levels = {child: child.skip_wrappers().children or child.children for child in parent.children}
    # A name may repeat the class, as cat/cat_train does.
    names = {
        directory: directory.name.replace(child.name, "") for child, level in levels.items() for directory in level
    }
    names = {directory: name if is_split_name(name) else directory.name for directory, name in names.items()}
    splits_by_name = assign_splits(set(names.values()))
    splits = {directory.path: splits_by_name[name] for directory, name in names.items() if name in splits_by_name}
    has_several_splits = any(
        len({splits.get(directory.path) for directory in level} - {None}) > 1 and not has_one_label_each(level, labels)
        for level in levels.values()
    )
    return splits if has_several_splits else {}
