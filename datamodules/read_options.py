"""What a job, as opposed to its config, decides about reading a source."""

from dataclasses import dataclass

from torch import Tensor

from certlight.networks.preprocessing import ImageResize


@dataclass(frozen=True)
class ReadOptions:
    """The options that follow from the job's network.

    Attributes:
        image_resize: The publisher's resizing and cropping of image files.
        drops_alpha: Whether images lose their alpha channel, as in format 1, instead of being composited.
        used_digests: If set, a source with no test split is divided by these: the samples that the evaluated network
            was trained or selected on stay for training, and all others are the test split.
        needs_training_split: If False, a training split that is expensive to index may be left out.
        has_network_classes: Whether trained weights define the classes, so that the source may lack some.
        optional_keys: The keys of `data` that the job inherits from a run, and which need not apply to this source.
    """

    image_resize: ImageResize | None = None
    drops_alpha: bool = False
    used_digests: Tensor | None = None
    needs_training_split: bool = True
    has_network_classes: bool = False
    optional_keys: frozenset[str] = frozenset()
