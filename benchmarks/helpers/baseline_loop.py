"""Training in a plain loop, with the data, network and schedule that a config describes."""

from itertools import chain

import torch

from certlight.modules.optimization import RunFractionLR
from certlight.trainers.config.parser import parse_config
from certlight.trainers.runtime.context import load_run_context
from certlight.trainers.runtime.distributed import DistributedContext
from certlight.trainers.runtime.trainer_factory import build_trainer
from certlight.trainers.runtime.training import build_objective


class PlainLoopRun:
    """The config, context and objective of the command-line `arguments`, for training without Lightning."""

    def __init__(self, arguments):
        self.config = parse_config(arguments)
        trainer = build_trainer(self.config)
        self.context = load_run_context(self.config, trainer, DistributedContext(trainer), None, training=True)
        self.context.data.trainer = None
        self.objective = build_objective(self.config, self.context)

    def iterate_epochs(self):
        """Yield the list of batches of each epoch."""
        data = self.context.data
        for epoch in range(self.config.config_dict["trainer"]["max_epochs"]):
            data.seed = epoch  # without a Trainer, the order depends on the seed alone
            yield list(data.train_dataloader())

    def train_network(self, compute_loss, epochs):
        """Minimize `compute_loss(batch, **schedule)` over the network's parameters."""
        network = self.context.network
        trainer_settings = self.config.config_dict["trainer"]
        total_steps = trainer_settings["max_epochs"] * len(self.context.data.train_dataloader())
        optimizer = self.config.optimizer.build_optimizer(network)
        scheduler = RunFractionLR(optimizer, self.config.optimizer, total_steps)
        for step, batch in enumerate(chain.from_iterable(epochs)):
            optimizer.zero_grad()
            compute_loss(batch, **self.objective.get_schedule_tensors(step / total_steps, batch[0])).backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), trainer_settings["gradient_clip_val"])
            optimizer.step()
            scheduler.step()
