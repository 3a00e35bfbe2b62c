"""Attack and certify a network that was trained without certlight.

python examples/evaluate_network.py
"""

import torch
import torch.nn.functional as F
from embedded_data import load_dataset
from torch import nn
from torch.utils.data import DataLoader

from certlight import Linf, evaluate, margin_bounds
from certlight.attacks import PGD


class Net(nn.Module):
    """Takes pixels in [0, 1] and returns logits. It normalizes its own input, so the radius is in pixel units."""

    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(28 * 28, 64)
        self.head = nn.Linear(64, 10)

    def forward(self, x):
        x = (x - 0.286) / 0.353
        return self.head(self.hidden(x.flatten(1)).relu())


def train_network():
    network = Net()
    optimizer = torch.optim.Adam(network.parameters(), lr=2e-3)
    for x, y in DataLoader(load_dataset("train"), batch_size=64, shuffle=True):
        optimizer.zero_grad()
        F.cross_entropy(network(x), y).backward()
        optimizer.step()
    return network


def main(sample_count=200):
    torch.manual_seed(0)
    network = train_network()
    dataset = load_dataset("test", sample_count)
    threat = Linf(4 / 255)

    # The default evaluation: IBP, CROWN, and several attacks on the samples that they do not certify.
    result = evaluate(network, dataset, threat)
    print(f"clean {result.clean:.1%}  attacked {result.attacked:.1%}  certified {result.certified:.1%}")

    # One attack alone returns the perturbed inputs.
    x, y = dataset.tensors
    x_adv = PGD(steps=40)(network, x, y, threat)
    print(f"accuracy under PGD alone: {(network(x_adv).argmax(1) == y).float().mean():.1%}")

    # One bound method alone returns lower bounds on logit[y] - logit[k], with 0 in column y.
    bounds = margin_bounds(network, x[:1], y[:1], threat, method="crown")
    print(f"margin bounds of the first sample: {[round(bound, 2) for bound in bounds[0].tolist()]}")
    return result


if __name__ == "__main__":
    main()
