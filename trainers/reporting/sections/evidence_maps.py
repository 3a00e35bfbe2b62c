"""The local class evidence of a defense that aggregates it, on a few evaluated images."""

from collections.abc import Sequence

import torch
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from torch import Tensor

from certlight.defenses import Defense
from certlight.trainers.reporting import plots
from certlight.trainers.reporting.images import to_data_uri
from certlight.trainers.reporting.sections.inputs import ReportInputs, TemplateValues

_IMAGE_COUNT = 6
_MAX_TITLE_LENGTH = 20


@torch.no_grad()
def build_values(inputs: ReportInputs) -> TemplateValues | None:
    context = inputs.context
    defense = context.classifier
    if not (isinstance(defense, Defense) and defense.has_evidence_maps):
        return None
    x, y = context.data.draw_samples(inputs.config.evaluation.split, _IMAGE_COUNT)
    evidence = defense.compute_evidence_maps(x.to(next(defense.parameters()))).cpu()
    figure = plot_evidence_maps(x, evidence, y.tolist(), context.model_config.classes)
    return {"plot": to_data_uri(plots.encode_figure(figure, "png"), "image/png")}


def plot_evidence_maps(images: Tensor, evidence: Tensor, labels: Sequence[int], classes: Sequence[str]) -> Figure:
    """Plot each image above the evidence for its label and for the other class with the most evidence.

    Args:
        images: (batch, channels, height, width), on the CPU.
        evidence: (batch, classes, rows, columns), on the CPU.
    """
    figure = Figure((1.6 * len(images) + 1, 5.2), layout="constrained")
    panels = figure.subplots(3, len(images), squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    color_scale = Normalize(float(evidence.min()), float(evidence.max()))
    for column, image, class_maps, label in zip(panels.T, images.numpy(), evidence.numpy(), labels, strict=True):
        column[0].imshow(image.transpose(1, 2, 0) if len(image) == 3 else image.mean(0), cmap="gray")
        other_classes = [index for index in range(len(class_maps)) if index != label]
        top_other_class = other_classes[class_maps[other_classes].sum((1, 2)).argmax()]
        for axes, class_index in zip(column[1:], (label, top_other_class), strict=True):
            heat_map = axes.imshow(class_maps[class_index], cmap="viridis", norm=color_scale)
            axes.set_title(classes[class_index][:_MAX_TITLE_LENGTH], fontsize=9, parse_math=False)
    for axes, row_label in zip(panels[:, 0], ("image", "true class", "top other class"), strict=True):
        axes.set_ylabel(row_label)
    figure.colorbar(heat_map, ax=panels[1:], label="evidence")
    return figure
