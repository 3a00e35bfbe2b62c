"""MART (Wang et al. 2020, openreview.net/forum?id=rklOg6EFwS), as an objective outside the package.

python train.py --config adversarial.yaml --objective.name examples/mart.py:MARTTraining --objective.beta 5
"""

import torch.nn.functional as F

from certlight.modules import AdversarialObjective
from certlight.modules.base import global_means
from certlight.modules.parts import TrainingAttack


class MARTTraining(AdversarialObjective):
    """Minimizes boosted cross-entropy on PGD examples, plus a KL term that emphasizes misclassified clean inputs.

    Args:
        beta: The weight of the KL term.
        steps: The number of attack steps.
    """

    name = "mart"

    def __init__(self, network, threat, optimizer=None, seed=0, *, beta: float = 5.0, steps: int = 10):
        super().__init__(network, threat, optimizer, seed, TrainingAttack(steps))
        self.beta = beta

    def loss(self, batch, **schedule):
        x, y = batch
        clean_logits, statistics = self.clean_pass(x)
        logits = self.adversarial_pass(self.generate_examples(x, y, statistics, schedule), statistics)
        top_other_probability = logits.softmax(1).scatter(1, y[:, None], 0).amax(1)
        boosted_losses = self.criterion(logits, y) - (1.0001 - top_other_probability).log()
        kl_terms = F.kl_div(logits.log_softmax(1), clean_logits.log_softmax(1), reduction="none", log_target=True)
        clean_error = 1 - clean_logits.softmax(1).gather(1, y[:, None]).squeeze(1)
        losses = boosted_losses + self.beta * kl_terms.sum(1) * clean_error
        return global_means(loss=losses, attacked_accuracy=logits.argmax(1) == y)
