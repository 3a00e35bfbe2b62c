"""Train a BatchNorm network on interval bounds in a plain PyTorch loop, without Lightning.

python examples/plain_loop.py
"""

import torch
from embedded_data import load_dataset
from torch import nn
from torch.utils.data import DataLoader

from certlight import Linf, evaluate
from certlight.bounds.training_graph import trace_for_training
from certlight.losses.certified_training import compute_ibp_loss
from certlight.networks.initialization import ibp_init


def main(epoch_count=4, sample_count=200):
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Conv2d(1, 16, 4, stride=2, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(16 * 14 * 14, 64),
        nn.BatchNorm1d(64),
        nn.ReLU(),
        nn.Linear(64, 10),
    )
    threat = Linf(0.1)
    loader = DataLoader(load_dataset("train"), batch_size=128, shuffle=True, drop_last=True)

    # The graph reads the live weights, so one trace serves the whole run. Move the network to its device first.
    example_x, _ = next(iter(loader))
    graph = trace_for_training(network, example_x)
    ibp_init(graph)

    step_count = epoch_count * len(loader)
    optimizer = torch.optim.Adam(network.parameters(), lr=5e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)
    for epoch in range(epoch_count):
        for step, (x, y) in enumerate(loader, start=epoch * len(loader) + 1):
            # The radius increases over the first half of the run, while the warm-up regularizers decay.
            radius_factor = min(1.0, 2 * step / step_count)
            regularizer_weight = 0.5 * (1 - radius_factor)
            metrics = compute_ibp_loss(
                network, x, y, threat, graph=graph, radius_factor=radius_factor, regularizer_weight=regularizer_weight
            )
            optimizer.zero_grad()
            metrics["loss"].backward()
            nn.utils.clip_grad_norm_(network.parameters(), 10)
            optimizer.step()
            scheduler.step()
        print(f"epoch {epoch + 1}/{epoch_count}  last loss {metrics['loss'].item():.3f}")

    result = evaluate(network, load_dataset("test", sample_count), threat, attacks=["pgd"], certifiers=["ibp"])
    print(f"clean {result.clean:.1%}  attacked {result.attacked:.1%}  certified {result.certified:.1%}")
    return result


if __name__ == "__main__":
    main()
