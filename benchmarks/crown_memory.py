"""Peak memory of CROWN on CNN7 at CIFAR-10 size. It is untrained, so IBP leaves most neurons unstable."""

import torch

from benchmarks.helpers.timing import get_peak_memory_mib, measure_seconds
from certlight import Linf, margin_bounds
from certlight.networks import cnn7
from certlight.trainers.runtime.performance import tune_process

if __name__ == "__main__":
    tune_process()
    torch.manual_seed(0)
    network = cnn7((3, 32, 32), 10).eval()
    x = torch.rand(1, 3, 32, 32)
    y = torch.tensor([0])
    duration = measure_seconds(lambda: margin_bounds(network, x, y, Linf(2 / 255), "crown"))
    print(f"{duration:.0f} s for one image; peak memory {get_peak_memory_mib():.0f} MiB")
