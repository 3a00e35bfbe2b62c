"""Evaluation: one verdict for each sample, from which certified <= true robust accuracy <= attacked <= clean."""

from certlight.errors import UnsoundCertificate
from certlight.evaluation.evaluator import Evaluator
from certlight.evaluation.functional import evaluate
from certlight.evaluation.radius_grid import RadiusGrid, evaluate_grid
from certlight.evaluation.result import AdversarialExample, EvaluationResult, Verdict
from certlight.evaluation.stages import DEFAULT_STAGES, EvaluationStage

__all__ = [
    "DEFAULT_STAGES",
    "AdversarialExample",
    "EvaluationResult",
    "EvaluationStage",
    "Evaluator",
    "RadiusGrid",
    "UnsoundCertificate",
    "Verdict",
    "evaluate",
    "evaluate_grid",
]
