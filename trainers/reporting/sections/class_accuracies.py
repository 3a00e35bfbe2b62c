"""The accuracies of each class under the config's own threat."""

from certlight.trainers.reporting.result_tables import CLASS_COLUMNS, build_class_rows
from certlight.trainers.reporting.sections.inputs import ReportInputs, TemplateValues

_MAX_EXPANDED_ROWS = 20


def build_values(inputs: ReportInputs) -> TemplateValues:
    _, result = inputs.run_results.threats[0]
    rows = build_class_rows(result, inputs.context.model_config.classes)
    return {"columns": CLASS_COLUMNS, "rows": rows, "is_expanded": len(rows) <= _MAX_EXPANDED_ROWS}
