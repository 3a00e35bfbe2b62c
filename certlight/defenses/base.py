"""The base class of defenses, and the properties that a defense declares."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from certlight.attacks import AttackPlan
from certlight.classifier import Classifier, compute_rounding_tolerance
from certlight.defenses.tolerance import OutputTolerance
from certlight.errors import InputError, UnsupportedNetwork, require
from certlight.threats import Patch, Threat
from certlight.utils.contexts import use_evaluation_mode, use_full_precision
from certlight.utils.inheritance import get_definition_depth

MarginFunction = Callable[[Tensor, Tensor], Tensor]
"""Maps (x, y) to (batch,) margins. A margin is > 0 only if every input in the threat set is classified as `y`."""

# The methods through which every classifier predicts.
_CLASSIFIER_METHODS = ("__call__", "forward", "predict", "compute_scores_and_labels", "bind_clean_inputs")


class Defense(Classifier):
    """A prediction rule around a network.

    A subclass overrides `forward`, and calls the network through `forward_base_model`. The top score of `forward` must
    be the prediction unless `predict` is overridden too. For a certificate, declare `certified_threats` and override
    `build_margin_function`. For adaptive attacks, override `build_attack_plan`.

    Attributes:
        name: The value of `network.defense`, and the certifier's name in results. The default is the class name.
        certified_threats: The threat classes that `build_margin_function` supports. A subclass that overrides
            `forward`, `predict` or one of `prediction_methods` is a different classifier, so it must declare them again
            to keep an inherited certificate.
        prediction_methods: The names of the other methods whose behavior the certificate relies on.
        has_certificate: Whether `certified_threats` is non-empty. It is set automatically.
        training_inputs: A description of the inputs that the deployed network receives, if they differ from clean
            inputs so much that only the objective `defense` can train it.
        takes_patch_size: Whether the constructor has a `patch` argument that defaults to the size of a run's threat.
        has_evidence_maps: Whether `compute_evidence_maps` is implemented, so that reports show its output.
    """

    name: ClassVar[str] = "Defense"
    certified_threats: ClassVar[tuple[type[Threat], ...]] = ()
    prediction_methods: ClassVar[tuple[str, ...]] = ("forward_base_model",)
    has_certificate: ClassVar[bool] = False
    training_inputs: ClassVar[str | None] = None
    takes_patch_size: ClassVar[bool] = False
    has_evidence_maps: ClassVar[bool] = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "name" not in vars(cls):
            cls.name = cls.__name__
        prediction_depth = get_definition_depth(cls, *_CLASSIFIER_METHODS, *cls.prediction_methods)
        if prediction_depth < get_definition_depth(cls, "certified_threats"):
            cls.certified_threats = ()
        cls.has_certificate = bool(cls.certified_threats)

    @classmethod
    def complete_arguments(cls, arguments: Mapping[str, Any], threat: Threat) -> dict[str, Any]:
        """Return the constructor `arguments`, with the defaults that depend on a run's `threat` filled in."""
        if not cls.takes_patch_size or "patch" in arguments:
            return dict(arguments)
        if not isinstance(threat, Patch):
            raise InputError(
                f"The defense {cls.name} needs a patch threat, or a size as network.defense_args.patch; got {threat}."
            )
        return {**arguments, "patch": threat.describe()["size"]}

    def get_network_channels(self, channels: int) -> int:
        """Return the number of input channels of the network, for images with `channels` channels."""
        return channels

    def forward_base_model(self, x: Tensor) -> Tensor:
        """Return the (batch, classes) logits of the undefended network."""
        return Classifier.forward(self, x)

    def compute_training_loss(self, x: Tensor, y: Tensor, threat: Threat, seed: int) -> Tensor:
        """Return the (batch,) loss of the objective `defense`. `seed` is the key of this step's random draws."""
        return F.cross_entropy(self.forward_base_model(x), y, reduction="none")

    def build_attack_plan(self, threat: Threat) -> AttackPlan | None:
        """Return a new plan of adaptive attacks on this defense, or None to use the default attacks of `threat`."""
        return None

    def build_certifier(self, threat: Threat, x: Tensor) -> MarginFunction:
        """Return the function that certifies batches like `x` against `threat`.

        Raises:
            UnsupportedNetwork: If the defense has no certificate for this threat or this network.
        """
        self.validate_certifiable(threat)
        return self.build_margin_function(threat, x)

    def validate_certifiable(self, threat: Threat) -> None:
        """Raise `UnsupportedNetwork` unless `threat` has the class and the geometry of one of `certified_threats`."""
        message = f"The defense {self.name} has no certificate against {threat}."
        norms = [threat_class.norm for threat_class in self.certified_threats if isinstance(threat, threat_class)]
        if not norms:
            raise UnsupportedNetwork(message)
        self.validate_no_overrides()
        threat.validate_certifiable()
        # A subclass may declare another norm. An Lp ball lies in the Lq ball of the same radius only if p <= q.
        if not any(norm is None or (threat.norm is not None and threat.norm <= norm) for norm in norms):
            raise UnsupportedNetwork(message)

    def build_margin_function(self, threat: Any, x: Tensor) -> MarginFunction:
        """Build the certificate for `threat`, which is an instance of one of `certified_threats`.

        `x` is a real batch, on which to check the network. Raise `UnsupportedNetwork` if it cannot be certified.
        """
        raise NotImplementedError(f"{type(self).__name__} declares certified_threats without build_margin_function.")

    def compute_location_margins(self, x: Tensor, y: Tensor, patch: Patch) -> Tensor | None:
        """Return the (batch, locations) certified margins for each location of `patch`, or None if there are none.

        Patch attacks start at the locations with the smallest margins.
        """
        return None

    def compute_evidence_maps(self, x: Tensor) -> Tensor:
        """Return the (batch, classes, height, width) contribution of each position to each class's score."""
        raise NotImplementedError(f"{type(self).__name__} has no evidence maps.")

    def build_tolerance(self, x: Tensor) -> OutputTolerance:
        """Calibrate the rounding tolerance of the network's logits, for views of inputs shaped like `x`."""
        view_shape = (self.get_network_channels(x.shape[1]), *x.shape[2:])
        return OutputTolerance.from_network(self.network, self.forward_base_model, x.new_empty(0, *view_shape))

    def validate_objective(self, objective_name: str) -> None:
        """Reject an objective that would train the network without the inputs on which this defense runs it."""
        require(
            self.training_inputs is None or objective_name == "defense",
            f"The defense {self.name} runs the network on {self.training_inputs}, which objective.name "
            f"{objective_name} does not train on. Set objective.name to defense; or train with network.defense none, "
            f"and evaluate with network.defense {self.name}.",
        )

    def validate_radius(self, threat: Threat, x: Tensor) -> None:
        """Reject a radius that these settings cannot certify for any network, on inputs shaped like the batch `x`."""

    def validate_images(self, x: Tensor) -> None:
        """Raise `InputError` unless `x` is a batch of images."""
        require(
            x.dim() == 4,
            f"{type(self).__name__} needs images of shape (batch, channels, height, width); got {tuple(x.shape)}.",
        )

    @torch.no_grad()
    def validate_view_independence(self, x: Tensor) -> None:
        """Check that the logits of one view are the same in two different batches.

        Views share a batch, so a certificate is sound only if each view's logits depend on that view alone.
        """
        channel_repeats = self.get_network_channels(x.shape[1]) // x.shape[1]
        view = x[:1].repeat(1, channel_repeats, *[1] * (x.dim() - 2))
        with use_evaluation_mode(self), use_full_precision(x.device):
            first_logits = self.forward_base_model(torch.cat([view, 0 * view]))[:1]
            second_logits = self.forward_base_model(torch.cat([1 - view, view.flip(-1), view]))[-1:]
        if not ((first_logits - second_logits).abs() <= compute_rounding_tolerance(first_logits)).all():
            raise UnsupportedNetwork(
                f"The defense {self.name} cannot certify this network: one input gave two different results. It may be "
                "random, keep state, use batch statistics, or give logits that are not finite."
            )
