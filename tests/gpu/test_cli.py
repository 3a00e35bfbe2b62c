"""The command line on a CUDA device: every objective, attack and certifier of the survey, resuming, and NCCL."""

import signal
from functools import cache

import pytest

from benchmarks.survey.cases import CASES, write_patch_image

pytest.importorskip("jsonargparse")

from tests.helpers.cli import assert_same_run, read_first_result, run_cli, start_job, wait_for_job

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::UserWarning")]
GPU_ACCELERATOR = "--trainer.accelerator=gpu"
SHORT_EVALUATION = ["--wandb.mode=disabled", "--evaluation.curve=[]", "--evaluation.samples=20", "--evaluation.audit=2"]
CLEAN_ACCURACY_ONLY = ["--evaluation.attacks=[]", "--evaluation.certifiers=[]", "--evaluation.budget=null"]


def select_cases(*kinds):
    return [pytest.param(case, id=f"{case.kind} {case.name}") for case in CASES if case.kind in kinds]


@pytest.fixture(scope="module")
def get_trained_run(tmp_path_factory):
    """A function that returns the directory of a 60-step run of a recipe, and trains each recipe only once."""

    @cache
    def train_recipe(recipe):
        arguments = [f"--config={recipe}.yaml", GPU_ACCELERATOR, *SHORT_EVALUATION, *CLEAN_ACCURACY_ONLY]
        arguments += ["--trainer.max_steps=60", "--trainer.limit_val_batches=0"]
        return run_cli(*arguments, out=tmp_path_factory.mktemp("runs") / recipe)

    return train_recipe


@pytest.mark.parametrize("case", select_cases("objective"))
def test_objective_reaches_minimum_accuracy(case, get_trained_run, tmp_path):
    arguments = [f"--config={case.recipe}.yaml", GPU_ACCELERATOR, *SHORT_EVALUATION]
    arguments += ["--trainer.max_steps=100", "--trainer.cuda_graphs=true", "--data.validation=20"]
    arguments += ["--evaluation.attacks=[]", "--evaluation.samples=50", "--evaluation.budget=null"]
    if case.required_recipe:
        arguments.append(f"--objective.sources=[{get_trained_run(case.required_recipe)}]")
    assert read_first_result(run_cli(*arguments, out=tmp_path))["clean"] > 0.2


@pytest.mark.parametrize("case", select_cases("attack", "certifier"))
def test_attack_or_certifier_matches_cpu(case, get_trained_run, tmp_path, monkeypatch):
    if case.name == "autoattack":
        pytest.importorskip("pyautoattack")
    monkeypatch.chdir(tmp_path)
    write_patch_image()
    arguments = ["evaluate", get_trained_run(case.recipe), *SHORT_EVALUATION, *case.arguments]
    arguments.append(f"--evaluation.samples={min(20, case.size)}")
    cpu_result = read_first_result(run_cli(*arguments, "--trainer.accelerator=cpu", out=tmp_path / "cpu"))
    gpu_result = read_first_result(run_cli(*arguments, GPU_ACCELERATOR, out=tmp_path / "gpu"))
    # Random generators differ between devices, and the faster device verifies more samples before a timeout.
    is_random = case.kind == "attack" or case.recipe == "gaussian_smoothing"
    has_timeout = case.name in ("alpha-crown", "branch-and-bound")
    tolerance = 0.21 if is_random or has_timeout else 0
    robust_metric = "attacked" if case.kind == "attack" else "certified"
    assert gpu_result["clean"] == pytest.approx(cpu_result["clean"], abs=tolerance)
    assert gpu_result[robust_metric] == pytest.approx(cpu_result[robust_metric], abs=tolerance)


def test_cuda_graph_run_resumes_exactly(quick, tmp_path):
    arguments = [*quick, GPU_ACCELERATOR, "--trainer.deterministic=true", "--trainer.cuda_graphs=true"]
    arguments.append("--trainer.callbacks=[{class_path: tests.helpers.user_code.SignalInjector}]")
    wait_for_job(start_job(*arguments, f"--out={tmp_path / 'uninterrupted'}"))
    arguments.append(f"--out={tmp_path / 'interrupted'}")
    wait_for_job(start_job(*arguments, environment={"INJECTED_SIGNAL": "SIGTERM 10 0"}), status=128 + signal.SIGTERM)
    wait_for_job(start_job(*arguments))
    assert_same_run(tmp_path / "uninterrupted", tmp_path / "interrupted")


def test_single_nccl_rank_matches_single_device(quick, tmp_path):
    for strategy in ("auto", "ddp"):
        job = start_job(*quick, GPU_ACCELERATOR, f"--trainer.strategy={strategy}", f"--out={tmp_path / strategy}")
        wait_for_job(job)
    expected_accuracy = read_first_result(tmp_path / "auto")["clean"]
    assert read_first_result(tmp_path / "ddp")["clean"] == pytest.approx(expected_accuracy, abs=0.05)
