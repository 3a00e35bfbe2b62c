"""Standard training, the baseline."""

from typing import Any

from certlight.datamodules.splits import Batch
from certlight.modules.base import Metrics, Objective, global_means
from certlight.utils.distributed import get_world_size


class StandardTraining(Objective):
    """Minimizes cross-entropy on clean inputs. The threat is used only for evaluation."""

    name = "standard"

    def loss(self, batch: Batch, **schedule: Any) -> Metrics:
        x, y = batch
        # On one rank, torch's own BatchNorm already sees the global batch.
        logits = self.clean_pass(x)[0] if get_world_size() > 1 else self.forward(x)
        return global_means(loss=self.criterion(logits, y), accuracy=logits.argmax(1) == y)
