"""The library on a CUDA device. Run with `pytest -m gpu`; these tests need neither wandb nor jsonargparse."""

from functools import partial

import pytest
import pytorch_lightning as pl
import torch

from certlight import Joint, Linf, Patch, Sparse, evaluate, margin_bounds
from certlight.acceleration.memory_format import use_channels_last
from certlight.classifier import to_classifier
from certlight.datamodules import DataModule, DataSettings
from certlight.defenses import DerandomizedSmoothing, PatchCleanser, PatchGuard
from certlight.modules import OBJECTIVES, IBPTraining, OptimizerSettings
from certlight.networks import cnn, cnn7, small_bagnet
from tests.helpers.cuda_graph_cases import CUDA_GRAPH_CASES, TRAINING_ONLY_OPTIONS, assert_replay_equals_eager
from tests.helpers.networks import randomize_weights

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::UserWarning")]

build_small_cnn = partial(cnn, (1, 12, 12), 3, [(2, 4, 2, 1)], [6], batch_norm=False)


class SynchronizationGuard(pl.Callback):
    """Makes a host-device synchronization an error in steps 5 to 11. Earlier steps trace and compile the loss."""

    def on_train_batch_start(self, trainer, *_):
        torch.cuda.set_sync_debug_mode("error" if 4 < trainer.global_step < 12 else "default")

    def teardown(self, trainer, pl_module, stage):
        torch.cuda.set_sync_debug_mode("default")


@pytest.fixture
def enable_tf32():
    # monkeypatch cannot restore this setting, because torch implements it with __getattr__ and __setattr__.
    original_precision = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    yield
    torch.backends.cuda.matmul.fp32_precision = original_precision


@pytest.mark.usefixtures("enable_tf32")
def test_margin_bounds_ignore_tf32_and_autocast():
    network = randomize_weights(cnn7((3, 32, 32), 100))
    x = torch.rand(8, 3, 32, 32)
    y = torch.arange(8)
    expected = margin_bounds(network, x, y, Linf(1e-3))
    with torch.autocast("cuda", torch.bfloat16):
        actual = margin_bounds(network.cuda(), x.cuda(), y.cuda(), Linf(1e-3))
    torch.testing.assert_close(actual.cpu(), expected, rtol=2e-5, atol=1e-5)
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("uses_cuda_graphs", [False, True], ids=["no_cuda_graphs", "cuda_graphs"])
def test_ibp_trains_without_synchronization_and_certifies_as_on_cpu(precision, is_compiled, uses_cuda_graphs):
    data = DataModule(DataSettings(crop=1))
    data.setup()
    threat = Linf(0.1)
    optimizer_settings = OptimizerSettings("muon", 0.02, adaptive=True, sparsity=0.1)
    objective = IBPTraining(cnn((1, 28, 28), 10), threat, optimizer_settings, saturation=0.3)
    objective.prepare(data.draw_samples("train", 8)[0], is_randomly_initialized=True)
    objective.cuda_graphs = uses_cuda_graphs
    if is_compiled:
        objective.compile_loss()
    callbacks = [SynchronizationGuard()]
    trainer = pl.Trainer(
        accelerator="gpu", **TRAINING_ONLY_OPTIONS, max_epochs=5, precision=precision, callbacks=callbacks
    )
    trainer.fit(objective, datamodule=data)

    x, y = data.draw_samples("validation", 200)
    batches = [(x.cpu(), y.cpu())]
    cpu_result = evaluate(objective.network.cpu(), batches, threat)
    gpu_result = evaluate(objective.network.cuda(), batches, threat)
    assert cpu_result.certified > 0.5
    assert gpu_result.certified == cpu_result.certified
    assert abs(gpu_result.attacked - cpu_result.attacked) <= 0.02


@pytest.mark.parametrize(("objective_name", "ceiling"), [("ibp", None), ("centred_ibp", 1)])
def test_compiled_loss_matches_eager_gradients(objective_name, ceiling):
    network = cnn((3, 8, 8), 4, [(4, 3, 1, 1), (8, 4, 2, 1)], [16], ceiling=ceiling).double().cuda()
    use_channels_last(network)
    x = torch.rand(8, 3, 8, 8).double().cuda()
    y = torch.arange(8).cuda() % 4
    objective = OBJECTIVES[objective_name](network, Linf(0.05), saturation=0.5)
    objective.prepare(x, is_randomly_initialized=True)

    def compute_gradients():
        return torch.autograd.grad(objective.compute_step_metrics(0.2, (x, y))["loss"], list(network.parameters()))

    eager_gradients = compute_gradients()
    objective.compile_loss()
    torch.testing.assert_close(compute_gradients(), eager_gradients)


@pytest.mark.parametrize("case", CUDA_GRAPH_CASES, ids=lambda case: case[0])
def test_cuda_graph_training_matches_eager(case):
    assert_replay_equals_eager(*case, "gpu")


@pytest.mark.parametrize(
    ("build_model", "threat", "budget"),
    [
        (build_small_cnn, Linf(0.02), 60),
        (build_small_cnn, Joint(0.005, 0.001), None),
        (build_small_cnn, Patch(1), None),
        (build_small_cnn, Sparse(1), None),
        (lambda: DerandomizedSmoothing(build_small_cnn(), width=1, encoding="zeros"), Patch(1), None),
        (lambda: PatchCleanser(build_small_cnn(), 1, masks=3), Patch(1), None),
        (lambda: PatchGuard(small_bagnet((1, 12, 12), 3, 5, 8), 1), Patch(1), None),
    ],
    ids=["linf", "joint", "patch", "sparse", "derandomized_smoothing", "patchcleanser", "patchguard"],
)
def test_evaluate_matches_cpu(build_model, threat, budget):
    classifier = to_classifier(build_model()).eval()
    x = torch.rand(20, 1, 12, 12)
    batches = [(x, classifier.predict(x))]
    cpu_result = evaluate(classifier.cpu(), batches, threat, budget=budget)
    gpu_result = evaluate(classifier.cuda(), batches, threat, budget=budget)
    assert gpu_result.certified == cpu_result.certified
    assert abs(gpu_result.attacked - cpu_result.attacked) <= 0.1
