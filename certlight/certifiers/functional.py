"""Lower bounds on the margin against every class."""

from torch import Tensor, nn

from certlight.certifiers.bound_certifier import BoundCertifier
from certlight.certifiers.registry import CERTIFIER_REGISTRY, CERTIFIERS, CertifierSpec
from certlight.certifiers.traced_classifier import TracedClassifier
from certlight.classifier import to_classifier, validate_labels
from certlight.errors import InputError
from certlight.threats import Threat
from certlight.utils.contexts import use_evaluation_mode


def margin_bounds(network: nn.Module, x: Tensor, y: Tensor, threat: Threat, method: CertifierSpec = "ibp") -> Tensor:
    """Compute lower bounds on logit[y] - logit[k] over the threat, for the network in evaluation mode.

    Args:
        x: (batch, ...) inputs in the threat's valid range.
        y: (batch,) labels.
        method: A `BoundCertifier`, its name, or a mapping of its name and options. `ibp` supports every built-in
            threat, and `norm-product` supports `Joint`. `crown-ibp`, `crown` and `alpha-crown` support `Linf` and `L2`;
            each is slower than the one before, and never looser.

    Returns:
        (batch, classes), with 0 in column y. A sample is certified if every other entry is > 0. A bound that is not
        finite is -inf. The result is differentiable, except for `crown` and `alpha-crown`.
    """
    certifier = CERTIFIER_REGISTRY.build_instance(method)
    if not isinstance(certifier, BoundCertifier):
        valid_names = ", ".join(name for name, cls in CERTIFIERS.items() if issubclass(cls, BoundCertifier))
        raise InputError(f"method must give a bound for each class, as {valid_names} do; got {certifier.name}.")
    threat.check_inputs(x)
    classifier = to_classifier(network)
    # The graph reads live weights, which `train()` may change. Autograd cannot save an inference tensor `x` or `y`.
    with use_evaluation_mode(classifier):
        x = x.clone() if x.is_inference() else x
        traced = TracedClassifier(classifier, x, repeats_check=False)
        compute_bounds = certifier.prepare_bounds(traced, threat, verdicts_only=False)
        return compute_bounds(x, validate_labels(y.clone(), len(x), traced.graph.class_count))
