"""Matches a data set's class names to the logits of a published classifier."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

# For each logit, the names by which it is known. The first is for display, and a name may list synonyms with commas.
ClassNames = list[list[str]]

_WORDNET_ID = re.compile(r"n\d{8}")
# Publishers spell a few ImageNet classes differently.
_MIN_IMAGENET_AGREEMENT = 0.9


def get_imagenet_names(class_count: int) -> ClassNames | None:
    """Return the description and WordNet ID of each class of the ImageNet subset of that size, if there is one."""
    from timm.data.imagenet_info import ImageNetInfo, infer_imagenet_subset  # slow to import

    subset = infer_imagenet_subset({"num_classes": class_count})
    if subset is None:
        return None
    info = ImageNetInfo(subset)
    return [[info.index_to_description(index), info.index_to_label_name(index)] for index in range(class_count)]


def add_imagenet_names(labels: Sequence[str]) -> ClassNames:
    """Return the names of each of a publisher's `labels`, with ImageNet's own if those are its classes, in order."""
    imagenet_names = get_imagenet_names(len(labels))
    if imagenet_names is not None:
        indices = find_logit_indices(labels, imagenet_names)
        agreement_count = sum(index == position for position, index in enumerate(indices))
        if agreement_count >= _MIN_IMAGENET_AGREEMENT * len(labels):
            return [[label, *names] for label, names in zip(labels, imagenet_names, strict=True)]
    return [[label] for label in labels]


def find_logit_indices(classes: Sequence[str], published_names: ClassNames) -> list[int | None]:
    """Return the index of the logit that each of `classes` names, or None if it names no logit or several.

    Case and punctuation are ignored. A WordNet ID anywhere in a name decides, and a whole name precedes a synonym.
    """
    by_name: defaultdict[str, set[int]] = defaultdict(set)
    by_synonym: defaultdict[str, set[int]] = defaultdict(set)
    for index, names in enumerate(published_names):
        for name in names:
            by_name[_normalize_name(name)].add(index)
            for synonym in name.split(","):
                by_synonym[_normalize_name(synonym)].add(index)
    indices: list[int | None] = []
    for name in classes:
        key = _normalize_name(name)
        candidates = by_name[key] or by_synonym[key]
        indices.append(next(iter(candidates)) if len(candidates) == 1 else None)
    return indices


def merge_class_names(classes: Sequence[str], indices: Sequence[int], published_names: ClassNames) -> list[str]:
    """Return a distinct name for each logit: `classes[i]` for logit `indices[i]`, and the publisher's for the rest."""
    data_names = dict(zip(indices, classes, strict=True))
    merged = [data_names.get(index, names[0]) for index, names in enumerate(published_names)]
    counts = Counter(merged)
    return [
        name if index in data_names or counts[name] == 1 else f"{name} ({index})" for index, name in enumerate(merged)
    ]


def _normalize_name(name: str) -> str:
    wordnet_id = _WORDNET_ID.search(name)
    if wordnet_id is not None:
        return wordnet_id[0]
    return " ".join(re.findall(r"[^\W_]+", name.casefold())) or name
