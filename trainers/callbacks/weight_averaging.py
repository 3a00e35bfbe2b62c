"""Stochastic weight averaging (Izmailov et al. 2018, arXiv 1803.05407), for any objective."""

from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor


class WeightAveraging(pl.Callback):
    """Ends the run with the mean of the weights after each step of its final `fraction`.

    Lightning's callback of this name validates the average instead of the trained weights, and stores the average as
    the checkpoint's `state_dict`. This one leaves both alone until the last step.
    """

    def __init__(self, fraction: float) -> None:
        self.fraction = fraction
        self.averaged_count = 0
        self.last_averaged_step = 0
        self.means: dict[str, Tensor] = {}

    @property
    def state_key(self) -> str:
        """The key of this callback's state in last.ckpt, which is part of the checkpoint format."""
        return "WeightAveraging"

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.averaged_count, "step": self.last_averaged_step, "means": self.means}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.averaged_count = state_dict["count"]
        self.last_averaged_step = state_dict["step"]
        self.means = state_dict["means"]

    @torch.no_grad()
    def on_train_batch_end(self, trainer: pl.Trainer, module: Any, *_: Any) -> None:
        # Under gradient accumulation, most batches take no step.
        has_stepped = trainer.global_step > self.last_averaged_step
        if not has_stepped or trainer.global_step <= (1 - self.fraction) * module.total_steps:
            return
        self.averaged_count += 1
        self.last_averaged_step = trainer.global_step
        for name, tensor in module.network.state_dict().items():
            if tensor.is_floating_point():
                self.means[name] = self.means.get(name, tensor).to(tensor).lerp(tensor, 1 / self.averaged_count)
        if trainer.global_step == module.total_steps:
            self.load_average(module)

    def on_train_end(self, trainer: pl.Trainer, module: Any) -> None:
        self.load_average(module)  # a run that stopped early has not reached its last step

    def load_average(self, module: Any) -> None:
        """Replace the weights of the objective `module` with their average, if any step has been averaged."""
        module.network.load_state_dict(self.means, strict=False)
