"""Networks named `torchvision.models.<builder>`."""

from typing import Any

from torch import nn

from certlight.errors import make_unknown_name_error
from certlight.networks.class_names import ClassNames, add_imagenet_names
from certlight.networks.library_model import LibraryModel, Normalization
from certlight.networks.preprocessing import ImageResize
from certlight.utils.importing import import_object, is_library_network

# The arguments that these builders set when they are given `weights`.
_PRETRAINED_DEFAULTS = {
    "googlenet": {"transform_input": True, "aux_logits": False, "init_weights": False},
    "inception_v3": {"transform_input": True, "init_weights": False},
}


def is_torchvision_classifier(name: str) -> bool:
    """Return whether `name` is the import path of one of torchvision's image classifier builders."""
    if not name.startswith("torchvision.models.") or not is_library_network(name):
        return False
    from torchvision import models  # slow to import

    builder = import_object(name)
    return any(builder is models.get_model_builder(model_name) for model_name in models.list_models(models))


class TorchvisionModel(LibraryModel):
    """One of torchvision's image classifiers. `args` go to its builder, and `args["weights"]` names its weights."""

    @property
    def implies_pretrained(self) -> bool:
        return bool(self.args.get("weights") or self.args.get("pretrained"))

    @property
    def implies_normalization(self) -> bool:
        return self.implies_pretrained

    def get_pretrained_args(self) -> dict[str, Any]:
        if self.implies_pretrained:
            return self.args
        return self.args | {"weights": self._get_weights().name}

    def build(self, channels: int, class_count: int, pretrained: bool) -> nn.Module:
        builder = import_object(self.name)
        arguments = {key: value for key, value in self.args.items() if key not in ("weights", "pretrained")}
        class_count = arguments.pop("num_classes", class_count)
        if not (pretrained or self.implies_pretrained):
            return builder(num_classes=class_count, **arguments)

        weights = self._get_weights()
        if pretrained and class_count == len(weights.meta["categories"]):
            return builder(weights=weights, **arguments)
        # The architecture of those weights, which needs no download and takes any class count.
        defaults: dict[str, Any] = dict(_PRETRAINED_DEFAULTS.get(builder.__name__, {}))
        if builder.__name__.startswith("vit_"):
            defaults["image_size"] = weights.meta["min_size"][0]
        network = builder(num_classes=class_count, **(defaults | arguments))
        if pretrained:
            state = network.state_dict()
            for key, tensor in builder(weights=weights, **arguments).state_dict().items():
                if tensor.shape == state[key].shape:
                    state[key] = tensor
            network.load_state_dict(state)
        return network

    def get_class_names(self) -> ClassNames:
        return add_imagenet_names(self._get_weights().meta["categories"])

    def get_image_resize(self) -> ImageResize:
        transform = self._get_weights().transforms()
        size = transform.crop_size[0]
        scaled_size = transform.resize_size[0]
        return ImageResize((size, size), (scaled_size, scaled_size), interpolation=transform.interpolation.value)

    def get_normalization(self) -> Normalization:
        transform = self._get_weights().transforms()
        return list(transform.mean), list(transform.std)

    def _get_weights(self) -> Any:
        from torchvision import models

        weights_enum = models.get_model_weights(import_object(self.name))
        # torchvision's deprecated `pretrained=True` selects the first version.
        default_name = "IMAGENET1K_V1" if self.args.get("pretrained") else "DEFAULT"
        weights_name = str(self.args.get("weights") or default_name).removeprefix(f"{weights_enum.__name__}.")
        if weights_name not in weights_enum.__members__:
            raise make_unknown_name_error("network.args.weights", weights_name, weights_enum.__members__)
        return weights_enum[weights_name]
