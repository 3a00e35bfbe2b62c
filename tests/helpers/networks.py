"""Random networks for the tests, and reference networks from the optional directory `../shared`."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch import nn

from certlight.classifier import compute_margins

SHARED_DIRECTORY = Path(__file__).parents[3] / "shared"
# ReLU is listed twice, so that it is drawn more often.
ACTIVATIONS = [
    *(nn.ReLU, nn.ReLU, nn.ReLU6, nn.Tanh, nn.Sigmoid, nn.GELU, nn.SiLU, nn.ELU, nn.LeakyReLU, nn.Softplus),
    *(nn.Mish, nn.Hardswish, nn.Hardtanh, nn.SELU, lambda: nn.PReLU(init=-0.5), lambda: nn.GELU("tanh")),
]


class FunctionModule(nn.Module):
    """A module that computes `function(x, *layers)`."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function = function
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def randomize_weights(network):
    """Give each BatchNorm random statistics and weights of either sign, and return `network` in evaluation mode."""
    for layer in network.modules():
        if isinstance(layer, (nn.BatchNorm1d, nn.BatchNorm2d)) and layer.track_running_stats:
            layer.running_mean.normal_(0, 0.3)
            layer.running_var.uniform_(0.5, 2)
            nn.init.normal_(layer.weight)
            nn.init.normal_(layer.bias, 0, 0.3)
    return network.eval()


def add_head(body, shape, class_count=3):
    """Return `body` followed by a dense output layer, for inputs of `shape`."""
    feature_count = body.eval()(torch.rand(2, *shape))[0].numel()
    return randomize_weights(nn.Sequential(body, nn.Flatten(), nn.Linear(feature_count, class_count)))


def _build_convolution(**options):
    return nn.Conv2d(4, 4, 3, **{"padding": 1, **options})


# Each block has 4 input and 4 output channels.
BLOCKS = [
    _build_convolution,
    lambda: _build_convolution(stride=2, bias=False),
    lambda: _build_convolution(dilation=2, padding=2, groups=2),
    lambda: _build_convolution(padding_mode="replicate"),
    lambda: nn.Sequential(_build_convolution(), nn.BatchNorm2d(4)),
    lambda: nn.Sequential(nn.ConvTranspose2d(4, 4, 2, 2, groups=2), nn.BatchNorm2d(4)),
    lambda: nn.BatchNorm2d(4),
    lambda: nn.MaxPool2d(2, ceil_mode=True),
    lambda: nn.AvgPool2d(3, 2, 1, count_include_pad=False),
    lambda: nn.AdaptiveAvgPool2d((3, 2)),
    lambda: nn.AdaptiveMaxPool2d(3),
    lambda: nn.Dropout(0.5),
    lambda: FunctionModule(lambda x, layer: x + F.relu(layer(x)), _build_convolution()),
    lambda: FunctionModule(lambda x, layer: 0.5 - layer(x) / -2 - x, _build_convolution()),
    lambda: FunctionModule(lambda x, layer: layer(torch.cat([x, x.tanh()], 1)), nn.Conv2d(8, 4, 1)),
    lambda: FunctionModule(lambda x, layer: x * layer(x.mean((2, 3), keepdim=True)).sigmoid(), nn.Conv2d(4, 4, 1)),
    lambda: FunctionModule(lambda x, layer: layer(x.flatten(2)).view(x.shape), nn.Conv1d(4, 4, 3, padding="same")),
    lambda: FunctionModule(lambda x, layer: layer(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), nn.Linear(4, 4)),
]


@st.composite
def problems(draw, dtype=torch.float64):
    """Draw a random network, inputs that include both limits of [0, 1], and labels."""
    torch.manual_seed(draw(st.integers(0, 2**31)))
    shape = draw(st.sampled_from([(1, 6, 6), (3, 5, 7)]))
    layers = [nn.Conv2d(shape[0], 4, 3, padding=1)]
    for block in draw(st.lists(st.sampled_from(BLOCKS), max_size=3)):
        layers += [draw(st.sampled_from(ACTIVATIONS))(), block()]
    class_count = draw(st.sampled_from([2, 5, 20]))
    batch_size = draw(st.sampled_from([1, 3]))
    network = add_head(nn.Sequential(*layers, draw(st.sampled_from(ACTIVATIONS))()), shape, class_count)
    x = (torch.rand(batch_size, *shape) * 1.4 - 0.2).clamp(0, 1)
    return network.to(dtype), x.to(dtype), torch.randint(class_count, (batch_size,))


def search_min_margins(network, x, y, threat, point_count=30):
    """Return the smallest (batch, classes) margins at random points and corners of the box, and along PGD steps."""
    lower, upper = threat.get_input_bounds(x)
    fractions = [torch.rand_like(x) for _ in range(point_count)]
    fractions += [fraction.round() for fraction in fractions]
    with torch.no_grad():
        sampled_margins = [compute_margins(network(lower.lerp(upper, fraction)), y) for fraction in fractions]
    min_margins = torch.stack(sampled_margins).amin(0)
    for target_class in range(min(min_margins.shape[1], 5)):
        point = x
        for _ in range(4):
            point = point.detach().requires_grad_()
            margins = compute_margins(network(point.clone()), y)
            min_margins = min_margins.minimum(margins.detach())
            (gradient,) = torch.autograd.grad(margins[:, target_class].sum(), point)
            point = (point - threat.eps * gradient.sign()).clamp(lower, upper)
    return min_margins


def load_reference_network(build):
    """Return a network of `benchmarks.helpers.reference_models` with its weights, or skip the test."""
    path = SHARED_DIRECTORY / "reference" / f"{build.__name__}.npz"
    if not path.is_file():
        pytest.skip(f"needs {path.name} in ../shared/reference")
    return build(path)
