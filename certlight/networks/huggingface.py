"""Networks named `hf/<repository>`: the image classifiers of transformers. No code of the repository is run."""

from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from certlight.errors import InputError, require
from certlight.networks.class_names import ClassNames, add_imagenet_names
from certlight.networks.library_model import LibraryModel, Normalization
from certlight.networks.preprocessing import ImageResize
from certlight.utils.importing import import_extra

HUGGING_FACE = "hf/"
# Other arguments of `from_pretrained`, such as `trust_remote_code` and `attn_implementation`, can download code.
_VALID_ARGS = ("revision", "subfolder")
# Between them, these (height, width) exercise both orientations and the rounding of odd crop offsets.
_PROBE_SIZES = ((97, 150), (173, 101), (110, 147))
# In units of the [0, 1] range: above float32 rounding, and below one 8-bit level.
_PROBE_TOLERANCE = 1e-3


class HuggingFaceModel(LibraryModel):
    """An `AutoModelForImageClassification`, from the hub or from a directory that `save_pretrained` wrote."""

    @property
    def implies_pretrained(self) -> bool:
        return True

    def build(self, channels: int, class_count: int, pretrained: bool) -> nn.Module:
        config = self._load_config()
        keeps_head = class_count == len(self._get_labels(config))
        if not keeps_head:
            config.num_labels = class_count
        # The attention implementation is explicit because config.json could name a kernel on the hub.
        options = {"attn_implementation": "eager", "dtype": torch.float32}
        if not pretrained:
            auto_class = _import_transformers().AutoModelForImageClassification
            return auto_class.from_config(config, trust_remote_code=False, **options)
        network, report = self._load_pretrained(
            "AutoModelForImageClassification",
            config=config,
            weights_only=True,
            output_loading_info=True,
            ignore_mismatched_sizes=not keeps_head,
            **options,
        )
        missing_keys = sorted(report["missing_keys"])
        require(
            not (keeps_head and missing_keys),
            f"The weights of '{self.name}' lack {', '.join(missing_keys[:5])}, which would be random.",
        )
        return network.train()

    def get_class_names(self) -> ClassNames:
        return add_imagenet_names(self._get_labels(self._load_config()))

    def get_image_resize(self) -> ImageResize:
        """Return the resize that reproduces the repository's image processor on probe images.

        Processors interpret the same settings in different ways, so each reading is tested and none is assumed.
        """
        processor = self._load_pretrained("AutoImageProcessor")
        mean, std = (torch.tensor(values).view(-1, 1, 1) for values in _measure_normalization(processor))
        generator = np.random.default_rng(0)
        probes = [Image.fromarray(generator.integers(0, 256, (*size, 3), np.uint8)) for size in _PROBE_SIZES]
        expected = [_run_processor(processor, probe) * std + mean for probe in probes]
        for resize in _generate_candidates(processor, (expected[0].shape[1], expected[0].shape[2])):
            if all(_is_close(resize.resize_image(probe), x) for probe, x in zip(probes, expected, strict=True)):
                return resize
        raise InputError(
            f"The image processor of '{self.name}' ({type(processor).__name__}) does more than resize, crop and "
            "normalize. Wrap the model and its preprocessing in your own class, or set network.resize, network.mean "
            "and network.std."
        )

    def get_normalization(self) -> Normalization:
        return _measure_normalization(self._load_pretrained("AutoImageProcessor"))

    def _load_config(self) -> Any:
        config = self._load_pretrained("AutoConfig")
        require(
            config.model_type != "timm_wrapper",
            f"'{self.name}' is a timm model. Name it timm/<model>, with network.pretrained true.",
        )
        require(
            getattr(config, "quantization_config", None) is None,
            f"'{self.name}' is quantized, and attacks need floating-point weights.",
        )
        return config

    def _load_pretrained(self, auto_class_name: str, **options: Any) -> Any:
        for key in self.args:
            require(
                key in _VALID_ARGS, f"network.args of '{self.name}' may be {' and '.join(_VALID_ARGS)}; got '{key}'."
            )
        auto_class = getattr(_import_transformers(), auto_class_name)
        repository = self.name.removeprefix(HUGGING_FACE)
        try:
            return auto_class.from_pretrained(repository, trust_remote_code=False, **self.args, **options)
        except Exception as error:  # the hub, safetensors and pickle each have their own exception types
            reason = " ".join(str(error).split())[:400]
            if "trust_remote_code" in str(error):
                reason = "it needs the repository's own code, which is never run. Load it in your own function."
            raise InputError(f"Cannot load '{self.name}' as an image classifier: {reason}") from error

    @staticmethod
    def _get_labels(config: Any) -> list[str]:
        """Return the label of each class. A model without a classification head has none."""
        if not any("ForImageClassification" in name for name in config.architectures or ["ForImageClassification"]):
            return []
        if config.num_labels == 1:  # one binary logit
            return ["0", "1"]
        return [str(config.id2label.get(index, index)) for index in range(config.num_labels)]


def _import_transformers() -> Any:
    return import_extra("transformers", "huggingface")


def _run_processor(processor: Any, image: Image.Image) -> Tensor:
    """Return the (channels, height, width) input that `processor` computes for `image`."""
    return processor(images=image, return_tensors="pt")["pixel_values"][0].double()


def _measure_normalization(processor: Any) -> Normalization:
    """Return the mean and standard deviation that equal all of the rescaling and normalization of `processor`."""
    center_pixels = []
    for color in ("black", "white"):
        x = _run_processor(processor, Image.new("RGB", (64, 64), color))
        center_pixels.append(x[:, x.shape[1] // 2, x.shape[2] // 2])
    black, white = center_pixels
    std = 1 / (white - black)
    mean = -black * std
    # Six significant digits remove the float32 rounding of the processor.
    return [float(f"{value:.6g}") for value in mean.tolist()], [float(f"{value:.6g}") for value in std.tolist()]


def _generate_candidates(processor: Any, size: tuple[int, int]) -> Iterator[ImageResize]:
    """Yield the readings of the settings of `processor`, whose output has the (height, width) `size`."""
    resample = getattr(processor, "resample", None)
    interpolation = Image.Resampling(resample).name.lower() if isinstance(resample, int) else "bilinear"
    settings = dict(getattr(processor, "size", None) or {})
    height = settings.get("height") or settings.get("shortest_edge") or size[0]
    width = settings.get("width") or settings.get("shortest_edge") or size[1]
    crop_fraction = getattr(processor, "crop_pct", None) or 224 / 256
    modes: tuple[Literal["cover", "stretch"], ...] = ("cover", "stretch")
    backends: tuple[Literal["transformers", "pillow"], ...] = ("transformers", "pillow")
    for scaled_size in ((height, width), (int(height / crop_fraction), int(width / crop_fraction))):
        for mode in modes:
            for backend in backends:
                yield ImageResize(size, scaled_size, mode, interpolation, backend)


def _is_close(image: Image.Image, expected: Tensor) -> bool:
    x = torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255
    return x.shape == expected.shape and bool((x - expected).abs().max() <= _PROBE_TOLERANCE)
