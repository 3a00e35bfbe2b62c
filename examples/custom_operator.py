"""An interval rule outside the package, for `torch.square`, and a network that needs it.

python examples/custom_operator.py
python train.py --config ibp.yaml --network.name examples/custom_operator.py:QuadraticNet

The second command registers the rule by importing this file.
"""

import torch
from torch import nn

from certlight import Linf, margin_bounds
from certlight.bounds.interval import Ends
from certlight.bounds.rules import rule


@rule("square", is_elementwise=True)
def bound_square(call, input):
    """Bound x^2, which is smallest at the point nearest to 0 and largest at one of the bounds."""
    lower, upper = input.ends()
    nearest_to_zero = lower.clamp(min=0).minimum(upper)
    return Ends(nearest_to_zero.square(), lower.square().maximum(upper.square()))


class QuadraticNet(nn.Module):
    """One hidden layer with a squaring activation, for 28x28 grayscale images."""

    def __init__(self, width: int = 64):
        super().__init__()
        self.hidden = nn.Linear(28 * 28, width)
        self.head = nn.Linear(width, 10)

    def forward(self, x):
        return self.head(self.hidden(x.flatten(1)).square())


def main():
    torch.manual_seed(0)
    network = QuadraticNet()
    x = torch.rand(64, 1, 28, 28)
    y = network(x).argmax(1)
    threat = Linf(1e-3)
    bounds = margin_bounds(network, x, y, threat)

    # A rule is sound only if no input in the threat has a margin below its bound. Sampling can refute that, and
    # cannot prove it.
    logits = network(threat.sample(x, torch.rand_like(x)))
    sampled_margins = logits.gather(1, y[:, None]) - logits
    violation_count = int((sampled_margins < bounds).sum())
    print(f"{violation_count} of {bounds.numel()} sampled margins are below their bound")
    return violation_count


if __name__ == "__main__":
    main()
