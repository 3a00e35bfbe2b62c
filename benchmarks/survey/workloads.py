"""Builds the functions that the survey times for a case: the library call, the command and the baselines."""

import importlib.util
import tempfile
from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.helpers.baseline_loop import PlainLoopRun
from certlight import evaluate, load_network
from certlight.datamodules import DataModule
from certlight.defenses import Defense
from certlight.trainers import cli
from certlight.trainers.runtime.jobs import parse_evaluation_job

TRAINING_STEP_COUNT = 5
_COMMON_ARGUMENTS = [
    "--wandb.mode=disabled",
    "--trainer.accelerator=cpu",
    "--evaluation.curve=[]",
    "--evaluation.audit=0",
]
_TRAINING_ONLY_ARGUMENTS = [
    *_COMMON_ARGUMENTS,
    "--evaluation.samples=1",
    "--evaluation.attacks=[]",
    "--evaluation.certifiers=[]",
    "--evaluation.budget=null",
    "--trainer.limit_val_batches=0",
]
_AUTO_LIRPA_METHODS = ("ibp", "crown-ibp", "crown")


def _is_installed(package):
    return importlib.util.find_spec(package) is not None


def train_required_run(recipe):
    """Train `recipe` for 150 steps, with the recipe's name as the run directory."""
    cli.main([f"--config={recipe}.yaml", *_TRAINING_ONLY_ARGUMENTS, "--trainer.max_steps=150", f"--out={recipe}"])


class TrainingWorkload:
    """`TRAINING_STEP_COUNT` steps of an objective at the full radius."""

    def __init__(self, case, batch_size):
        self.case = case
        self.arguments = [f"--config={case.recipe}.yaml", *case.arguments, *_TRAINING_ONLY_ARGUMENTS]
        self.arguments.append(f"--data.batch_size={batch_size}")

    def run_command(self):
        cli.main([*self.arguments, f"--trainer.max_steps={TRAINING_STEP_COUNT}", f"--out={tempfile.mkdtemp(dir='.')}"])

    def load_inputs(self):
        """Load the network and the batches. All methods except `run_command` need them."""
        self.run = PlainLoopRun(self.arguments)
        self.network = self.run.context.network
        self.threat = self.run.config.threat
        self.batches = next(self.run.iterate_epochs())[:TRAINING_STEP_COUNT]
        if self.case.required_recipe:
            self.run.objective.set_source_networks([load_network(self.case.required_recipe)])

    def run_forward(self):
        for x, _ in self.batches:
            self.network(x.expand(-1, self.run.context.model_config.channels, -1, -1))

    def build_library_call(self):
        return self._build_training_loop(lambda x, y: self.run.objective.compute_step_metrics(1.0, (x, y))["loss"])

    def build_baseline_calls(self):
        """Return the equivalent training loop of each installed library by name. All use certlight's optimizer.

        This converts the network to the contiguous memory format, which is the default of those libraries.
        """
        self.network.to(memory_format=torch.contiguous_format)
        if self.case.name == "ibp" and _is_installed("auto_LiRPA"):
            from benchmarks.helpers.auto_lirpa_baseline import AutoLirpaBounds

            baseline = AutoLirpaBounds(self.network, self.batches[0][0])
            baseline.share_state_with(self.network)
            return {"auto_LiRPA": self._build_training_loop(partial(baseline.compute_loss, eps=self.threat.eps))}
        if self.case.name == "adversarial" and _is_installed("torchattacks"):
            from torchattacks import PGD

            attack = PGD(self.network, self.threat.eps, self.threat.eps / 2, self.run.objective.attack.steps)
            run_steps = self._build_training_loop(lambda x, y: F.cross_entropy(self.network(attack(x, y)), y))
            return {"torchattacks": run_steps}
        return {}

    def _build_training_loop(self, compute_loss):
        optimizer = self.run.objective.build_optimizer()

        def run_steps():
            for x, y in self.batches:
                optimizer.zero_grad()
                compute_loss(x, y).backward()
                optimizer.step()

        return run_steps


class EvaluationWorkload:
    """One attack or certifier on the first `sample_count` test images."""

    def __init__(self, case, sample_count):
        self.case = case
        self.sample_count = sample_count
        self.arguments = [case.recipe, *_COMMON_ARGUMENTS, f"--evaluation.samples={sample_count}", *case.arguments]

    def run_command(self):
        cli.main(["evaluate", *self.arguments, f"--out={tempfile.mkdtemp(dir='.')}"])

    def load_inputs(self):
        """Load the classifier and the images. All methods except `run_command` need them."""
        request = parse_evaluation_job(self.arguments)
        self.settings = request.config.evaluation
        self.threat = request.config.threat
        self.classifier = load_network(request.weights)
        data = DataModule(request.config.data)
        data.setup()
        self.x, self.y = next(data.read_batches("test", [torch.arange(self.sample_count)]))

    def run_forward(self):
        """Run one forward pass of the network, without its defense."""
        if isinstance(self.classifier, Defense):
            self.classifier.network(self.x.expand(-1, self.classifier.get_network_channels(1), -1, -1))
        else:
            self.classifier(self.x)

    def build_library_call(self):
        if self.case.kind == "attack":
            (attack,) = self.settings.build_attacks()
            return partial(attack, self.classifier, self.x, self.y, self.threat, seed=0)
        return partial(
            evaluate,
            self.classifier,
            [(self.x, self.y)],
            self.threat,
            attacks=[],
            certifiers=self.settings.build_certifiers(),
            budget_per_sample=self.settings.budget_per_sample,
            audit=0,
        )

    def build_baseline_calls(self):
        """Return the equivalent call of each installed library by name."""
        calls = {}
        if self.case.kind == "attack" and _is_installed("torchattacks") and _is_installed("foolbox"):
            from benchmarks.attack_speed import PEER_BUILDERS

            (attack,) = self.settings.build_attacks()
            for library_name, build_attack in PEER_BUILDERS.items():
                baseline_attack = build_attack(attack, self.classifier, self.threat)
                if baseline_attack is not None:
                    calls[library_name] = partial(baseline_attack, self.x, self.y)
        if self.case.kind == "certifier" and self.case.name in _AUTO_LIRPA_METHODS and _is_installed("auto_LiRPA"):
            calls["auto_LiRPA"] = self._certify_with_auto_lirpa
        return calls

    @torch.no_grad()
    def _certify_with_auto_lirpa(self):
        """Do the work of `evaluate`: predict, trace the network, and bound the correctly classified samples."""
        from benchmarks.helpers.auto_lirpa_baseline import AutoLirpaBounds

        is_correct = self.classifier(self.x).argmax(1) == self.y
        baseline = AutoLirpaBounds(self.classifier, self.x)
        batch_size = 20 if self.case.name == "crown" else 500
        for x, y in zip(self.x[is_correct].split(batch_size), self.y[is_correct].split(batch_size), strict=True):
            baseline.compute_margins(x, y, self.threat.eps, self.case.name)


def build_workload(case, size):
    workload_class = TrainingWorkload if case.kind == "objective" else EvaluationWorkload
    return workload_class(case, size)
