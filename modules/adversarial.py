"""Adversarial training (Madry et al. 2018, arXiv 1706.06083), with its single-step forms."""

from typing import Literal, Unpack, get_args

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from certlight.datamodules.splits import Batch
from certlight.losses.clean_pass import mix_clean_loss, run_optional_clean_pass
from certlight.losses.complement_entropy import ComplementEntropy
from certlight.modules.adversarial_base import AdversarialObjective, AdversarialSchedule
from certlight.modules.base import Metrics, global_means
from certlight.modules.optimization import OptimizerSettings
from certlight.modules.parts import TrainingAttack
from certlight.threats import Threat
from certlight.utils.validation import validate_choice, validate_fraction

LossName = Literal["cross_entropy", "gce"]


class AdversarialTraining(AdversarialObjective):
    """Minimizes the loss on PGD examples, optionally mixed with the loss on clean inputs.

    FGSM training is `steps: 1, step_size: 1, random_start: false`; fast training (Wong et al. 2020, arXiv 2001.03994)
    is `steps: 1, step_size: 1.25`.

    Args:
        steps: The number of attack steps.
        step_size: A fraction of the radius, at least 1 / steps. By default 2.5 / steps, and at most 1.25.
        random_start: Start the attack at a uniformly random point of the threat's set.
        predicted_labels: Attack the predicted label, so that a single-step example cannot leak the true one.
        clean_weight: The weight of the clean loss. The adversarial loss has the weight 1 - clean_weight.
        ramp: The fraction of the run over which the radius increases from 0.
        loss: The loss to minimize. The attack always ascends cross-entropy, because GCE gives a weak attack.
        alpha: GCE's guiding exponent.
    """

    name = "adversarial"

    def __init__(
        self,
        network: nn.Module,
        threat: Threat,
        optimizer: OptimizerSettings | None = None,
        seed: int = 0,
        *,
        steps: int = 10,
        step_size: float | None = None,
        random_start: bool = True,
        predicted_labels: bool = False,
        clean_weight: float = 0.0,
        ramp: float = 0.0,
        loss: LossName = "cross_entropy",
        alpha: float = 1 / 3,
    ) -> None:
        attack = TrainingAttack(steps, step_size, random_start=random_start)
        super().__init__(network, threat, optimizer, seed, attack, ramp)
        validate_fraction("objective.clean_weight", clean_weight)
        validate_choice("objective.loss", loss, get_args(LossName))
        self.predicted_labels = predicted_labels
        self.clean_weight = clean_weight
        self.has_batch_norm = any(isinstance(layer, _BatchNorm) for layer in network.modules())
        if loss == "gce":
            self.criterion = ComplementEntropy(alpha=alpha)

    def loss(self, batch: Batch, **schedule: Unpack[AdversarialSchedule]) -> Metrics:  # type: ignore[override]
        x, y = batch
        clean_logits, statistics = run_optional_clean_pass(self.network, x, self.clean_weight, self.has_batch_norm)
        x_adv = self.generate_examples(x, None if self.predicted_labels else y, statistics, schedule)
        logits = self.adversarial_pass(x_adv, statistics)
        losses = mix_clean_loss(self.criterion(logits, y), clean_logits, y, self.clean_weight, self.criterion)
        metrics = global_means(loss=losses, attacked_accuracy=logits.argmax(1) == y)
        return {**metrics, "radius": schedule["radius"]}
