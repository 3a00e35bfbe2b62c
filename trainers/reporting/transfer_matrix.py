"""The transfer matrix as a table and as a heat map."""

from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import PercentFormatter

from certlight.trainers.reporting import plots
from certlight.trainers.reporting.console import console, print_paragraph, print_table
from certlight.trainers.reporting.output_files import OutputTable, write_table_and_plot

# A black-box accuracy that is this far below every white-box accuracy is a sign of gradient masking.
_MASKING_TOLERANCE = 0.01


@dataclass
class TransferRow:
    """The accuracy of each target on the examples that one attack generated on one source.

    Attributes:
        is_white_box: For each target, whether it is the source or a member of it.
    """

    source: str
    attack: str
    accuracies: list[float]
    is_white_box: list[bool]


@dataclass
class TransferMatrix:
    """Accuracies in [0, 1] by source, attack and target. The first of `rows` holds the clean accuracies."""

    targets: list[str]
    rows: list[TransferRow]
    threat_name: str
    split: str
    sample_count: int

    @property
    def title(self) -> str:
        return f"Accuracy under {self.threat_name}, {self.sample_count} {self.split} samples"


def write_transfer_matrix(matrix: TransferMatrix, output_directory: Path) -> None:
    """Print `matrix`, and write it and its heat map as transfer.* in `output_directory`."""
    display_table = _build_display_table(matrix)
    console.print()
    print_table(*display_table, key_column_count=2)
    console.print()
    print_paragraph(f"{matrix.title}, in percent; * marks white-box cells.")
    for warning in find_masking_warnings(matrix):
        print_paragraph(warning)
    write_table_and_plot(output_directory / "transfer", _build_csv_table(matrix), display_table, _plot_matrix(matrix))


def find_masking_warnings(matrix: TransferMatrix) -> list[str]:
    """Return a warning for each target on which transferred examples are stronger than those generated on itself."""
    warnings = []
    attack_rows = matrix.rows[1:]
    for column, target in enumerate(matrix.targets):
        white_box_accuracies = [
            row.accuracies[column] for row in attack_rows if row.source == target and row.is_white_box[column]
        ]
        black_box_cells = [(row.accuracies[column], row.source) for row in attack_rows if not row.is_white_box[column]]
        if not white_box_accuracies or not black_box_cells:
            continue
        black_box_accuracy, source = min(black_box_cells)
        if black_box_accuracy < min(white_box_accuracies) - _MASKING_TOLERANCE:
            warnings.append(
                f"Sign of gradient masking: on {target}, examples from {source} are stronger than those of every "
                "white-box attack here. Evaluate it with that source in evaluation.sources."
            )
    return warnings


def _build_display_table(matrix: TransferMatrix) -> OutputTable:
    rows = []
    for row in matrix.rows:
        cells = [
            f"{100 * accuracy:.1f}{'*' if is_white_box else ''}"
            for accuracy, is_white_box in zip(row.accuracies, row.is_white_box, strict=True)
        ]
        rows.append([row.source, row.attack, *cells])
    return OutputTable(["source", "attack", *matrix.targets], rows)


def _build_csv_table(matrix: TransferMatrix) -> OutputTable:
    rows = [
        [row.source, row.attack, target, accuracy, is_white_box, matrix.threat_name, matrix.split, matrix.sample_count]
        for row in matrix.rows
        for target, accuracy, is_white_box in zip(matrix.targets, row.accuracies, row.is_white_box, strict=True)
    ]
    return OutputTable(["source", "attack", "target", "accuracy", "white_box", "threat", "split", "samples"], rows)


def _plot_matrix(matrix: TransferMatrix) -> Figure:
    """Plot the accuracies as a heat map, with a frame around each white-box cell."""
    figure = Figure((4.5 + 1.1 * len(matrix.targets), 2 + 0.32 * len(matrix.rows)), layout="constrained")
    axes = figure.subplots()
    image = plots.draw_heat_map(axes, [row.accuracies for row in matrix.rows])
    frame_color = plots.ACCURACY_COLORS["attacked"]
    for row_index, row in enumerate(matrix.rows):
        for column_index, is_white_box in enumerate(row.is_white_box):
            if is_white_box:
                corner = (column_index - 0.48, row_index - 0.44)
                axes.add_patch(Rectangle(corner, 0.96, 0.88, fill=False, color=frame_color, linewidth=1.5))
    row_labels = [f"{row.source}, {row.attack}" for row in matrix.rows]
    axes.set_xticks(range(len(matrix.targets)), matrix.targets, rotation=25, ha="right", parse_math=False)
    axes.set_yticks(range(len(row_labels)), row_labels, parse_math=False)
    axes.set(xlabel="target", ylabel="source and attack")
    figure.suptitle(f"{matrix.title}; white-box cells are framed", parse_math=False, fontsize=10)
    figure.colorbar(image, format=PercentFormatter(1), label="accuracy")
    return figure
