"""The sections of report.html.

A section is a template and a module of the same name. The module's `build_values` returns the template's variables,
or None to omit the section. To add one, write both files and add them to `SECTIONS`.
"""

from collections.abc import Callable

from certlight.trainers.reporting.sections import (
    accuracies,
    adversarial_clips,
    adversarial_examples,
    class_accuracies,
    evidence_maps,
    overview,
    radius_curve,
    radius_grid,
    settings,
    training_curves,
)
from certlight.trainers.reporting.sections.inputs import ReportInputs, TemplateValues

# In the order of the page.
SECTIONS: dict[str, Callable[[ReportInputs], TemplateValues | None]] = {
    "overview.html": overview.build_values,
    "accuracies.html": accuracies.build_values,
    "radius_curve.html": radius_curve.build_values,
    "radius_grid.html": radius_grid.build_values,
    "evidence_maps.html": evidence_maps.build_values,
    "training_curves.html": training_curves.build_values,
    "adversarial_examples.html": adversarial_examples.build_values,
    "adversarial_clips.html": adversarial_clips.build_values,
    "class_accuracies.html": class_accuracies.build_values,
    "settings.html": settings.build_values,
}
