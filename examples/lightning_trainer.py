"""Train with one of certlight's objectives in your own Lightning Trainer.

python examples/lightning_trainer.py
"""

import pytorch_lightning as pl
from embedded_data import load_dataset
from pytorch_lightning.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, random_split

from certlight import Linf
from certlight.modules import IBPTraining, OptimizerSettings
from certlight.trainers.callbacks import CertifiedAccuracy


def main(epoch_count=4, output_directory="runs"):
    pl.seed_everything(0)
    network = nn.Sequential(
        nn.Conv2d(1, 16, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(16 * 14 * 14, 64),
        nn.ReLU(),
        nn.Linear(64, 10),
    )
    threat = Linf(0.1)
    train_dataset, validation_dataset = random_split(load_dataset("train"), [0.95, 0.05])

    # The objective is a LightningModule. It applies IBP initialization, and schedules the radius and the learning rate.
    objective = IBPTraining(network, threat, OptimizerSettings(lr=5e-3), seed=0, ramp=0.5)
    trainer = pl.Trainer(
        max_epochs=epoch_count,
        gradient_clip_val=10,
        logger=CSVLogger(output_directory, name="lightning_trainer"),
        callbacks=[CertifiedAccuracy(threat)],  # logs val/clean and val/certified
    )
    trainer.fit(
        objective,
        DataLoader(train_dataset, batch_size=128, shuffle=True),
        DataLoader(validation_dataset, batch_size=500),
    )

    metrics = trainer.callback_metrics
    print(f"validation: clean {metrics['val/clean']:.1%}  certified {metrics['val/certified']:.1%}")
    return metrics


if __name__ == "__main__":
    main()
