"""Networks named `timm/<model>`."""

import math
from typing import Any, Literal

from torch import nn

from certlight.errors import make_unknown_name_error
from certlight.networks.class_names import ClassNames, get_imagenet_names
from certlight.networks.library_model import LibraryModel, Normalization
from certlight.networks.preprocessing import ImageResize

TIMM = "timm/"
_RESIZE_MODES: dict[str, Literal["stretch", "pad"]] = {"squash": "stretch", "border": "pad"}


class TimmModel(LibraryModel):
    """A model of timm's registry. `args` go to `timm.create_model`."""

    def build(self, channels: int, class_count: int, pretrained: bool) -> nn.Module:
        import timm  # slow to import

        arguments: dict[str, Any] = {"in_chans": channels, "num_classes": class_count, **self.args}
        return timm.create_model(self._get_model_name(), pretrained=pretrained, **arguments)

    def get_class_names(self) -> ClassNames:
        config = self._get_pretrained_config()
        if config.label_names:
            return [[name] for name in config.label_names]
        return get_imagenet_names(config.num_classes) or [[str(index)] for index in range(config.num_classes)]

    def get_image_resize(self) -> ImageResize:
        """Return the transform that `timm.data.create_transform` builds from `resolve_model_data_config`."""
        from timm.data.constants import DEFAULT_CROP_PCT

        config = self._get_pretrained_config()
        size = self.args.get("img_size") or config.input_size[1:]
        height, width = (size, size) if isinstance(size, int) else size
        crop_fraction = config.crop_pct or DEFAULT_CROP_PCT
        mode = _RESIZE_MODES.get(config.crop_mode)
        return ImageResize(
            size=(height, width),
            scaled_size=(math.floor(height / crop_fraction), math.floor(width / crop_fraction)),
            mode=mode or "cover",
            interpolation=config.interpolation,
            fill=tuple(round(255 * value) for value in config.mean) if mode == "pad" else (0, 0, 0),
        )

    def get_normalization(self) -> Normalization:
        config = self._get_pretrained_config()
        return list(config.mean), list(config.std)

    def _get_model_name(self) -> str:
        import timm

        model_name = self.name.removeprefix(TIMM)
        # With a colon, timm would fetch a config from the hub.
        if ":" in model_name or not timm.is_model(model_name):
            raise make_unknown_name_error("timm model", model_name, timm.list_models())
        return model_name

    def _get_pretrained_config(self) -> Any:
        import timm

        return timm.models.resolve_pretrained_cfg(
            self._get_model_name(), self.args.get("pretrained_cfg"), self.args.get("pretrained_cfg_overlay")
        )
