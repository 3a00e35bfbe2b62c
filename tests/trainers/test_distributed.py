"""Multi-process jobs on the gloo backend give the same results as one process.

Process start-up dominates the cost of these tests, so each job covers both a launcher and a training configuration.
"""

import socket
import sys

import pytest
import torch

from tests.helpers.cli import read_csv_rows, read_first_result, read_run_weights, run_cli, start_job, wait_for_job


@pytest.fixture(scope="module")
def float64_arguments(quick):
    """Arguments for 20 steps of SGD in float64.

    Three ranks divide neither a batch of 32 nor the 101 test samples evenly, and one rank gets no validation batch.
    """
    return [
        *quick,
        "--optimizer.name=sgd",
        "--optimizer.lr=0.1",
        "--objective.kappa_start=0.5",
        "--data.crop=1",
        "--trainer.precision=64-true",
        "--trainer.max_steps=20",
        "--trainer.max_epochs=4",
    ]


@pytest.fixture(scope="module")
def single_process_run(float64_arguments, tmp_path_factory):
    return run_cli(*float64_arguments, out=tmp_path_factory.mktemp("single_process"))


def read_metrics(run_directory):
    rows = read_csv_rows(run_directory / "metrics.csv")
    return [{key: float(value) for key, value in row.items() if value} for row in rows]


def assert_runs_agree(actual_run, expected_run, weight_atol=1e-8, metric_rtol=1e-6):
    torch.testing.assert_close(read_run_weights(actual_run), read_run_weights(expected_run), rtol=0, atol=weight_atol)
    torch.testing.assert_close(read_metrics(actual_run), read_metrics(expected_run), rtol=metric_rtol, atol=0)
    assert read_first_result(actual_run)["verdicts"] == read_first_result(expected_run)["verdicts"]
    assert read_first_result(actual_run)["samples"] == 101


def find_free_port():
    with socket.socket() as server_socket:
        server_socket.bind(("127.0.0.1", 0))
        return server_socket.getsockname()[1]


def test_three_devices_match_single_process(float64_arguments, single_process_run, tmp_path):
    wait_for_job(start_job(*float64_arguments, "--trainer.devices=3", f"--out={tmp_path}"))
    assert_runs_agree(tmp_path, single_process_run)


def test_compiled_step_on_two_devices_matches_single_process(float64_arguments, single_process_run, tmp_path):
    job = start_job(
        *float64_arguments,
        "--trainer.compile=true",
        "--trainer.callbacks=[{class_path: tests.helpers.user_code.AOTEagerCompilation}]",
        "--trainer.devices=2",
        f"--out={tmp_path}",
    )
    wait_for_job(job)
    assert_runs_agree(tmp_path, single_process_run)


def test_staps_on_two_torchrun_nodes_matches_single_process(float64_arguments, tmp_path):
    """STAPS uses every component of the other hybrid objectives, and its loss is not a mean over samples."""
    arguments = [
        *float64_arguments,
        "--objective.name=taps",
        "--objective.box=0.5",
        "--optimizer.l1=1e-4",
        "--optimizer.average=0.5",
        "--optimizer.population_statistics=true",
    ]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={find_free_port()}"]
    node_arguments = [*arguments, "--trainer.num_nodes=2", f"--out={tmp_path / 'distributed'}"]
    nodes = [start_job(*node_arguments, launcher=[*torchrun, f"--node-rank={rank}"]) for rank in (0, 1)]
    for node in nodes:
        wait_for_job(node)
    assert_runs_agree(tmp_path / "distributed", run_cli(*arguments, out=tmp_path / "single_process"))


def test_centered_ibp_with_adaptive_muon_on_two_slurm_tasks_matches_single_process(quick, tmp_path):
    """Centered IBP reduces the moments of the interval centers across ranks."""
    arguments = [
        *quick,
        "--objective.name=centred_ibp",
        "--objective.saturation=0.5",
        "--network.args.ceiling=1",
        "--network.args.batch_norm=true",
        "--optimizer.name=muon",
        "--optimizer.adaptive=true",
        "--optimizer.sparsity=0.1",
        "--trainer.precision=64-true",
        "--trainer.max_steps=8",
    ]
    job_environment = {
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_NAME": "ibp",
        "SLURM_NTASKS": "2",
        "SLURM_NTASKS_PER_NODE": "2",
        "SLURM_NODEID": "0",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(find_free_port()),
    }
    task_arguments = [*arguments, "--trainer.devices=2", f"--out={tmp_path / 'distributed'}"]
    tasks = [
        start_job(*task_arguments, environment={**job_environment, "SLURM_PROCID": rank, "SLURM_LOCALID": rank})
        for rank in ("0", "1")
    ]
    for task in tasks:
        wait_for_job(task)
    expected_run = run_cli(*arguments, out=tmp_path / "single_process")
    assert_runs_agree(tmp_path / "distributed", expected_run, weight_atol=1e-5, metric_rtol=1e-4)


def test_error_on_all_ranks_is_printed_once(quick, tmp_path):
    job = start_job(*quick, "--trainer.devices=2", "--data.source=missing.npz", f"--out={tmp_path}")
    output = wait_for_job(job, status=2)
    assert output.count("missing.npz") == 1
    assert "Traceback" not in output
