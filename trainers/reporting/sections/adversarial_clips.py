"""A few adversarial audio clips, as players and spectrograms."""

from certlight.trainers.reporting.sections.inputs import ReportInputs, TemplateValues


def build_values(inputs: ReportInputs) -> TemplateValues | None:
    model_config = inputs.context.model_config
    if not model_config.sample_rate:
        return None
    # Imported here because only audio needs its dependencies.
    from certlight.trainers.reporting.audio import build_audio_comparisons

    comparisons = build_audio_comparisons(inputs.run_results.examples, model_config.classes, model_config.sample_rate)
    return {"comparisons": [comparison.to_template_values() for comparison in comparisons]}
