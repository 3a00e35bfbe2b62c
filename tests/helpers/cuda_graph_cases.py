"""Short runs that must end with the same weights with and without CUDA graphs."""

import pytorch_lightning as pl
import torch

from certlight import Joint, Linf
from certlight.acceleration.memory_format import use_channels_last
from certlight.datamodules import DataModule, DataSettings
from certlight.modules import OBJECTIVES, OptimizerSettings
from certlight.networks import cnn

TRAINING_ONLY_OPTIONS = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "devices": 1,
    "limit_val_batches": 0,
}
CUDA_GRAPH_CASES = [
    ("ibp", Linf(0.1), OptimizerSettings("adam", l1=1e-4)),
    ("centred_ibp", Linf(0.1), OptimizerSettings("muon", 0.02, adaptive=True, sparsity=0.1)),
    ("nonsingular", Joint(0.05, 0.001), OptimizerSettings("sgd", 0.01)),
    ("gce", Linf(0.1), OptimizerSettings("muon", 0.02)),
]


def assert_replay_equals_eager(objective_name, threat, optimizer_settings, accelerator):
    """Compare runs with dropout, accumulation and clipping. ibp captures a second graph after its regularizers end."""
    data = DataModule(DataSettings(batch_size=32))
    data.setup()

    def train_weights(cuda_graphs):
        torch.manual_seed(0)
        network = cnn((1, 28, 28), 10, hidden=[32]).insert(3, torch.nn.Dropout(0.1))
        use_channels_last(network)
        objective = OBJECTIVES[objective_name](network, threat, optimizer_settings)
        objective.prepare(data.draw_samples("train", 8)[0], is_randomly_initialized=True)
        objective.cuda_graphs = cuda_graphs
        options = {"max_steps": 16, "accumulate_grad_batches": 2, "gradient_clip_val": 1, "precision": "64-true"}
        pl.Trainer(accelerator=accelerator, **TRAINING_ONLY_OPTIONS, **options).fit(objective, datamodule=data)
        return network.state_dict()

    torch.testing.assert_close(train_weights(cuda_graphs=True), train_weights(cuda_graphs=False), rtol=1e-6, atol=1e-6)
