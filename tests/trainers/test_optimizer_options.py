"""Weight averaging, population statistics and the L1 penalty, through the command line."""

import numpy as np
import torch

from certlight import load_network
from certlight.trainers.callbacks.weight_averaging import WeightAveraging
from tests.helpers.cli import read_run_weights, run_cli


def test_averaged_run_stores_mean_weights_and_population_statistics(quick, small_data, tmp_path, monkeypatch):
    step_weights = []
    update_average = WeightAveraging.on_train_batch_end

    def record_weights(self, trainer, module, *arguments):
        step_weights.append(module.network.backbone[0].weight.detach().clone())
        update_average(self, trainer, module, *arguments)

    monkeypatch.setattr(WeightAveraging, "on_train_batch_end", record_weights)
    run_directory = run_cli(*quick, "--optimizer.average=0.25", "--optimizer.population_statistics=true", out=tmp_path)
    expected_weight = torch.stack(step_weights[13:]).mean(0)
    torch.testing.assert_close(read_run_weights(run_directory, "best.ckpt")["0.weight"], expected_weight)
    network = load_network(run_directory)
    x = torch.from_numpy(np.load(small_data)["x_train"][:, None]) / 255
    features = network.backbone[0](network.normalize(x))
    torch.testing.assert_close(network.backbone[1].running_mean, features.mean((0, 2, 3)))


def test_population_statistics_include_defense_noise(quick, tmp_path):
    arguments = [
        *quick,
        "--objective.name=defense",
        "--network.defense=gaussian",
        "--network.defense_args={sigma: 2, draws: 20, prediction_draws: 20}",
        "--evaluation.samples=2",
        "--trainer.limit_val_batches=0",
        "--optimizer.lr=1e-9",
        "--trainer.max_epochs=6",
    ]

    def train_and_read_variance(flag):
        run_directory = run_cli(*arguments, f"--optimizer.population_statistics={flag}", out=tmp_path / flag)
        return read_run_weights(run_directory, "best.ckpt")["1.running_var"]

    running_variance = train_and_read_variance("false")
    population_variance = train_and_read_variance("true")
    assert not torch.equal(running_variance, population_variance)
    assert torch.allclose(running_variance, population_variance, rtol=0.15)


def test_l1_penalty_shrinks_weights(quick, finished_run, tmp_path):
    penalized_run = run_cli(*quick, "--optimizer.l1=0.01", out=tmp_path)
    penalized_norm = read_run_weights(penalized_run)["4.weight"].abs().sum()
    baseline_norm = read_run_weights(finished_run)["4.weight"].abs().sum()
    assert penalized_norm < 0.9 * baseline_norm
