"""The `network`, `evaluation` and `wandb` sections of a config, and certlight's additions to `trainer`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from certlight.attacks import ATTACK_REGISTRY, Attack
from certlight.certifiers import CERTIFIER_REGISTRY, Certifier
from certlight.defenses import DEFENSE_REGISTRY
from certlight.errors import require
from certlight.evaluation.audit import DEFAULT_AUDIT_SAMPLE_COUNT
from certlight.evaluation.budget import TimeBudget
from certlight.evaluation.radius_grid import DEFAULT_RADIUS_FACTORS
from certlight.networks.model_config import validate_network_size
from certlight.threats import THREAT_REGISTRY, Threat
from certlight.trainers.config.keys import build_component, get_config_keys, parse_options
from certlight.utils.validation import validate_integer, validate_positive

# A bare `dict` keeps jsonargparse from importing a `class_path` that it finds inside.
# mypy: disable-error-code="type-arg"

DEFAULT_THREAT = "linf"


@dataclass
class NetworkSettings:
    """The network, its weights and its preprocessing.

    Args:
        name: mlp, cnn, gowal_small, gowal_medium, gowal_large, cnn7, resnet, small_bagnet, bagnet9, bagnet17 or
            bagnet33; keyword_cnn, speaker_net or waveform_cnn for audio; timm/<model>, torchvision.models.<builder> or
            hf/<repository>; or your own class or function, as package.module.Name or file.py:Name. By default the
            network of `weights`, or else cnn.
        args: The arguments of its constructor.
        weights: The run directory, checkpoint, state dict or safetensors file to start from or to evaluate.
        pretrained: Use the published weights and preprocessing of a timm or torchvision model. hf/<repository> and
            torchvision's `args.weights` imply it.
        mean: With `std`, the normalization before the network. By default that of the run which `weights` came from;
            else the publisher's; else, for a randomly initialized built-in network, the training data's; else none.
        std: See `mean`.
        resize: Resize images bilinearly to this height and width inside the network, so that the radius stays in
            pixels of the data. It replaces a publisher's resize and crop.
        defense: The defense deployed around the network: smoothing, clipped, patchguard, bagcert, patchcleanser,
            gaussian, lgs or watermarking; your own class, as for `name`; or none. By default that of the run which
            `weights` came from.
        defense_args: The arguments of the defense.
    """

    name: str | None = None
    args: dict = field(default_factory=dict)
    weights: str | None = None
    pretrained: bool = False
    mean: list[float] | None = None
    std: list[float] | None = None
    resize: int | None = None
    defense: str | None = None
    defense_args: dict = field(default_factory=dict)

    def __post_init__(self) -> None:
        require(
            (self.mean is None) == (self.std is None),
            f"Give both network.mean and network.std, or neither; got mean={self.mean} and std={self.std}.",
        )
        for value in self.std or ():
            validate_positive("Each entry of network.std", value)
        validate_network_size(self.resize, self.args)


@dataclass
class EvaluationSettings:
    """The evaluation at the end of a job.

    Args:
        split: The split to evaluate. Use validation while you tune hyperparameters.
        samples: Evaluate only this many samples. By default all.
        attack_samples: Attack only this many of the evaluated samples. Their accuracies are then an additional entry
            of the results.
        batch_size: The samples that each device evaluates at a time. By default 500, or fewer for large images.
        threats: Additional threats, each with the keys of the `threat` section.
        attacks: For example [fgsm, {name: pgd, steps: 100, restarts: 5}]. By default several, with checks for
            gradient masking; [] for none. Here and in `threats` and `certifiers`, a name may be your own class, as
            file.py:Class or package.module.Class.
        sources: Runs or timm/<model>s from which examples are transferred, as one more check for gradient masking.
        certifiers: For example [ibp, {name: branch-and-bound, batch_size: 256}]. Each must apply to the network. By
            default those of the threat that apply; [] for none.
        budget: Seconds of alpha-CROWN and branch-and-bound for the samples that stay undecided, for each threat. By
            default there is no such search.
        budget_per_sample: The timeout of that search for one sample, in seconds. Either budget enables the search.
        refine: undecided, or a list of indices: keep a finished evaluation's verdicts, and search only these samples.
        earlier: The directory of that evaluation. By default the run itself.
        examples: Adversarial examples from another tool: an .npz with `indices` and `x`, or a directory of VNN-COMP
            result files. They are checked, and count toward attacked accuracy.
        audit: The number of certified samples that each device attacks as a check.
        curve: Accuracy is also measured at these multiples of threat.eps; under a joint threat, on a grid of such
            multiples of both radii. [] for none.
        curve_samples: The number of samples on which the curve is measured.
    """

    split: Literal["test", "validation"] = "test"
    samples: int | None = None
    attack_samples: int | None = None
    batch_size: int | None = None
    threats: list[dict] = field(default_factory=list)
    attacks: list[dict | str] | None = None
    sources: list[str] = field(default_factory=list)
    certifiers: list[dict | str] | None = None
    budget: float | None = None
    budget_per_sample: float | None = None
    refine: Literal["undecided"] | list[int] | None = None
    earlier: str | None = None
    examples: str | None = None
    audit: int = DEFAULT_AUDIT_SAMPLE_COUNT
    curve: list[float] = field(default_factory=lambda: list(DEFAULT_RADIUS_FACTORS))
    curve_samples: int = 200

    def __post_init__(self) -> None:
        for key in ("samples", "attack_samples", "batch_size", "curve_samples"):
            if getattr(self, key) is not None:
                validate_integer(f"evaluation.{key}", getattr(self, key))
        validate_integer("evaluation.audit", self.audit, minimum=0)
        for factor in self.curve:
            validate_positive("Each entry of evaluation.curve", factor)
        # Building them validates their settings.
        self.build_threats()
        self.build_attacks()
        self.build_certifiers()
        self.time_budget = TimeBudget(self.budget, self.budget_per_sample)

    @property
    def attacked_count(self) -> int | None:
        """The largest number of samples that are attacked, or None if there is no limit."""
        return min(filter(None, (self.samples, self.attack_samples)), default=None)

    def build_threats(self) -> list[Threat]:
        return [build_threat(entry) for entry in self.threats]

    def build_attacks(self) -> list[Attack] | None:
        return None if self.attacks is None else list(map(build_attack, self.attacks))

    def build_certifiers(self) -> list[Certifier] | None:
        if self.certifiers is None:
            return None
        return [build_component(CERTIFIER_REGISTRY, entry) for entry in self.certifiers]


@dataclass
class WandbSettings:
    """Logging to Weights & Biases.

    Args:
        mode: offline stores a wandb run inside the run directory. Only online sends data.
        project: The wandb project.
        entity: The wandb team or user.
        name: The name of the wandb run. By default that of the run directory.
        group: The wandb group.
        tags: The wandb tags.
        checkpoint: Also log best.ckpt as an artifact.
    """

    mode: Literal["offline", "online", "disabled"] = "offline"
    project: str = "certlight"
    entity: str | None = None
    name: str | None = None
    group: str | None = None
    tags: list[str] = field(default_factory=list)
    checkpoint: bool = False


@dataclass
class TrainerExtras:
    """The keys of `trainer` that certlight adds, or interprets itself.

    Args:
        accelerator: The type of device: cpu, gpu, mps or auto.
        strategy: Lightning's strategy for several devices.
        profiler: The Lightning profiler to run, if any.
        callbacks: Additional Lightning callbacks, each {class_path: ..., init_args: {...}}.
        logger: Lightning loggers in the same form, in addition to metrics.csv and wandb. By default they write under
            the run directory.
        compile: Fuse the training step with torch.compile. By default on a GPU, for 10,000 steps or more.
        cuda_graphs: On one GPU, capture the training step and replay it with one launch. A replay runs no Python, so
            the network and callbacks must run the same operations at every step.
        checkpoint_seconds: The interval in seconds at which last.ckpt is written. It is also written every
            check_val_every_n_epoch epochs and at the end.
    """

    accelerator: str = "auto"
    strategy: Literal["auto", "ddp", "ddp_find_unused_parameters_true"] = "auto"
    profiler: Literal["simple", "advanced", "pytorch"] | None = None
    callbacks: list[dict] = field(default_factory=list)
    logger: list[dict] = field(default_factory=list)
    compile: bool | None = None
    cuda_graphs: bool = False
    checkpoint_seconds: float = 300.0


def build_threat(entry: Mapping[str, Any]) -> Threat:
    """Build the threat of the `threat` section, or of one entry of `evaluation.threats`."""
    spec = {"kind": DEFAULT_THREAT, **entry}
    kind, options = THREAT_REGISTRY.parse_spec(spec)
    threat_class = THREAT_REGISTRY.resolve_class(kind)
    for key in get_config_keys(threat_class):
        require(
            not key.is_required or options.get(key.name) is not None,
            f"The threat {kind} needs a radius: give '{key.name}', as in {threat_class.example}; or start from a "
            "--config.",
        )
    return build_component(THREAT_REGISTRY, spec)


def build_attack(entry: str | Mapping[str, Any]) -> Attack:
    """Build the attack of one entry of `evaluation.attacks`."""
    return build_component(ATTACK_REGISTRY, entry)


def complete_defense_arguments(name: str, arguments: Mapping[str, Any], threat: Threat) -> dict[str, Any]:
    """Return all the arguments of the defense `name`, validated, with the defaults that depend on `threat`."""
    arguments = DEFENSE_REGISTRY.resolve_class(name).complete_arguments(arguments, threat)
    return parse_options(DEFENSE_REGISTRY, name, arguments, supplied_keys=("network",))
