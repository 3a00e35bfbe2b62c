"""The networks whose bounds `python -m benchmarks.record_auto_lirpa` stores, with their weights and inputs."""

from pathlib import Path

from torch import nn

REFERENCE_PATH = Path(__file__).parents[1] / "certlight" / "bounds" / "auto_lirpa_reference.npz"
INPUT_SHAPE = (2, 8, 8)
CLASS_COUNT = 5
EPS = 0.03
WEIGHT_EPS = 0.002
BOUND_METHODS = ("ibp", "crown-ibp", "crown")


class ResidualNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(2, 3, 3, padding=1), nn.ReLU())
        self.branch = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.ReLU(), nn.Conv2d(4, 4, 3, padding=1))
        self.skip = nn.Conv2d(3, 4, 1, 2)
        self.head = nn.Sequential(nn.ReLU(), nn.Flatten(), nn.Linear(64, CLASS_COUNT))

    def forward(self, x):
        x = self.stem(x)
        return self.head(self.branch(x) + self.skip(x))


def build_mlp():
    hidden_layers = [nn.Linear(128, 12), nn.ReLU(), nn.Linear(12, 12), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *hidden_layers, nn.Linear(12, CLASS_COUNT))


def build_cnn():
    convolutions = [nn.Conv2d(2, 4, 4, 2, 1), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.ReLU()]
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(16, 12), nn.ReLU(), nn.Linear(12, CLASS_COUNT))


def build_batch_norm_cnn():
    convolution = [nn.Conv2d(2, 4, 3, 1, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.AvgPool2d(2)]
    hidden_layer = [nn.Linear(64, 12), nn.BatchNorm1d(12), nn.ReLU()]
    return nn.Sequential(*convolution, nn.Flatten(), *hidden_layer, nn.Linear(12, CLASS_COUNT))


NETWORK_BUILDERS = {
    "mlp": build_mlp,
    "cnn": build_cnn,
    "batch_norm_cnn": build_batch_norm_cnn,
    "residual": ResidualNetwork,
}
