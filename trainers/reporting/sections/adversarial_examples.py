"""A few adversarial images, each beside its clean image and its perturbation."""

from certlight.trainers.reporting.images import encode_png, render_examples, to_data_uri
from certlight.trainers.reporting.sections.inputs import ReportInputs, TemplateValues


def build_values(inputs: ReportInputs) -> TemplateValues | None:
    examples = render_examples(inputs.run_results.examples, inputs.context.model_config.classes)
    if not examples:
        return None
    return {"examples": [(to_data_uri(encode_png(image), "image/png"), caption) for image, caption in examples]}
