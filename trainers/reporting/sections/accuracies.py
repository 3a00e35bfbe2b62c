"""The accuracies, verdicts, methods and stages under each threat."""

from certlight.trainers.evaluation.results import ACCURACY_NAMES
from certlight.trainers.reporting.result_tables import STAGE_CAPTION, STAGE_COLUMNS
from certlight.trainers.reporting.result_text import ACCURACY_DEFINITIONS
from certlight.trainers.reporting.sections.inputs import ReportInputs, TemplateValues


def build_values(inputs: ReportInputs) -> TemplateValues:
    entries = inputs.results["threats"]
    certified_entries = [entry for entry in entries if entry["certified"] is not None]
    return {
        "entries": entries,
        "split": inputs.results["split"],
        "accuracy_names": ACCURACY_NAMES,
        "accuracy_definitions": ACCURACY_DEFINITIONS,
        "stage_columns": STAGE_COLUMNS,
        "stage_caption": STAGE_CAPTION,
        "has_certificates": bool(certified_entries),
        "has_defense": any("defense" in entry for entry in certified_entries),
        "is_probabilistic": any(entry["error_rate"] for entry in certified_entries),
    }
