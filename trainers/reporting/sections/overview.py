"""The network, the data, and the summary that the job printed when it started."""

from certlight.trainers.reporting.sections.inputs import ReportInputs, TemplateValues


def build_values(inputs: ReportInputs) -> TemplateValues:
    return {
        "network_name": inputs.context.model_config.name,
        "data_source": inputs.config.data.source,
        "step": inputs.results["weights"].get("step"),
        "job_summary": inputs.results["summary"],
    }
