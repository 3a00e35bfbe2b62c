"""What all plots share: colors, axes, heat maps and encoding. Without pyplot, there is no display or global state."""

import io
from collections.abc import Sequence
from typing import Literal

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from PIL import Image

from certlight.trainers.reporting.images import to_data_uri

ACCURACY_COLORS = {"clean": "#555555", "attacked": "#d55e00", "certified": "#0072b2"}
NEUTRAL_COLOR = "#999999"
# Above this accuracy a cell of a heat map is dark enough to need white text.
_DARK_CELL_ACCURACY = 0.55


def create_panels(count: int, width: float, height: float) -> tuple[Figure, list[Axes]]:
    """Create a figure with a row of `count` axes, each `width` by `height` inches."""
    figure = Figure((width * count, height), layout="constrained")
    panels = list(figure.subplots(1, count, squeeze=False)[0])
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    return figure, panels


def draw_heat_map(
    axes: Axes, accuracies: Sequence[Sequence[float]], origin: Literal["upper", "lower"] = "upper", digits: int = 1
) -> AxesImage:
    """Draw (rows, columns) `accuracies` in [0, 1], each labeled in percent with `digits` decimals."""
    for row_index, row in enumerate(accuracies):
        for column_index, accuracy in enumerate(row):
            color = "white" if accuracy > _DARK_CELL_ACCURACY else "black"
            axes.text(column_index, row_index, f"{100 * accuracy:.{digits}f}", ha="center", va="center", color=color)
    return axes.imshow(accuracies, cmap="Blues", vmin=0, vmax=1, aspect="auto", origin=origin)


def encode_figure(figure: Figure, file_format: str) -> bytes:
    """Encode `figure` in `file_format`, such as png, svg or pdf."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format=file_format, dpi=150)
    return buffer.getvalue()


def to_image(figure: Figure) -> Image.Image:
    return Image.open(io.BytesIO(encode_figure(figure, "png")))


def to_svg_uri(figure: Figure) -> str:
    return to_data_uri(encode_figure(figure, "svg"), "image/svg+xml")
