"""Fits the head of a timm, torchvision or Hugging Face model, and its loaded weights, to the data's classes."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from certlight.datamodules import DataModule
from certlight.errors import InputError, require
from certlight.networks.class_names import ClassNames, find_logit_indices, merge_class_names
from certlight.networks.library_model import LibraryModel
from certlight.trainers.reporting.console import console
from certlight.trainers.runtime.data_setup import match_class_names, match_logit_count


def print_notice(data: DataModule, message: str) -> None:
    """Print `message` on rank zero of the job that `data` belongs to."""
    if data.trainer is None or data.trainer.is_global_zero:
        console.print(message, soft_wrap=True)


def match_published_classes(model: LibraryModel, data: DataModule, training: bool) -> list[str]:
    """Return the classes to build the pretrained `model` with, and make the labels of `data` index them.

    Evaluation keeps the published head, since every figure of a random head would be noise. Fine-tuning keeps it only
    if the data has as many classes.
    """
    classes = data.splits.classes or []
    published_names = model.get_class_names()
    published_count = len(published_names)
    if training and len(classes) != published_count:
        return classes
    if not training:
        require(published_count, f"'{model.name}' is published without a classification head. Fine-tune it first.")
        class_count = model.args.get("num_classes")
        require(
            class_count in (None, published_count),
            f"network.args.num_classes {class_count} would replace the {published_count}-class head of "
            f"'{model.name}' with a random one. Remove it, or fine-tune the network first.",
        )

    indices = find_published_indices(classes, published_names)
    is_in_order = indices == list(range(len(classes)))
    if _are_numerals(classes):
        is_ambiguous = indices is not None and indices != [int(name) for name in classes]
        if is_ambiguous and not training and not isinstance(data.settings.classes, list):
            raise InputError(
                f"The data's labels {classes[:5]} could be logit indices or names: the logits of '{model.name}' are "
                f"named {[names[0] for names in published_names[:5]]}. List the labels in data.classes, in the order "
                "of the logits."
            )
        return match_logit_count(data, published_count)
    if indices is not None:
        if not is_in_order:
            print_notice(data, f"Matched {len(classes)} classes by name to the {published_count} of {model.name}.")
        return match_class_names(data, merge_class_names(classes, indices, published_names))
    if training or isinstance(data.settings.classes, list):
        return match_logit_count(data, published_count)
    matches = find_logit_indices(classes, published_names)
    unmatched = [
        name for name, index in zip(classes, matches, strict=True) if index is None or matches.count(index) > 1
    ]
    raise InputError(
        f"The data's classes {unmatched[:5]} do not each name one of the {published_count} classes of '{model.name}' "
        f"({[names[0] for names in published_names[:3]]}, ...). Use the publisher's names or logit indices as labels, "
        "or list all the classes in data.classes, in the order of the logits."
    )


def find_published_indices(classes: Sequence[str], published_names: ClassNames) -> list[int] | None:
    """Return the logit index of each of `classes`, or None unless each one names a different logit."""
    indices = [index for index in find_logit_indices(classes, published_names) if index is not None]
    return indices if len(set(indices)) == len(classes) else None


def find_resized_head_keys(backbone: nn.Module, state: Mapping[str, Tensor], class_count: int) -> list[str]:
    """Return the keys of `state` that differ from `backbone`, which has `class_count` logits, only in that count."""
    return [
        key
        for key, tensor in backbone.state_dict().items()
        if isinstance(state.get(key), Tensor)
        and state[key].shape != tensor.shape
        and state[key].dim() == tensor.dim()
        and state[key].shape[1:] == tensor.shape[1:]
        and len(tensor) == class_count
    ]


def _are_numerals(classes: Sequence[str]) -> bool:
    return all(name.isdecimal() for name in classes)
