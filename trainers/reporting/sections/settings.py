"""The complete config, and the versions of the packages that produced the results."""

from certlight.trainers.config.yaml_io import format_yaml
from certlight.trainers.reporting.sections.inputs import ReportInputs, TemplateValues


def build_values(inputs: ReportInputs) -> TemplateValues:
    return {"config_text": format_yaml(inputs.config.config_dict), "package_versions": inputs.results["versions"]}
