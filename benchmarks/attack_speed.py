"""Compares each attack with its implementations in torchattacks and foolbox, by robust sample count and time.

`differ` is the number of samples on which only one of two implementations succeeds. Put both libraries on PYTHONPATH.
"""

import argparse
import time
from functools import partial
from typing import NamedTuple

import foolbox
import torch
import torchattacks

from benchmarks.helpers import reference_models
from certlight import L2, Linf, Sparse, attacks

# TIM is missing because the TIFGSM of torchattacks accepts only color images.
TORCHATTACKS_ITERATIVE_CLASSES = {
    "i-fgsm": torchattacks.BIM,
    "mi-fgsm": torchattacks.MIFGSM,
    "ni-fgsm": torchattacks.NIFGSM,
    "si-ni-fgsm": torchattacks.SINIFGSM,
    "r-fgsm": torchattacks.RFGSM,
    "dim": torchattacks.DIFGSM,
}


class Measurement(NamedTuple):
    is_robust: torch.Tensor
    median_distance: float
    seconds: float

    def __str__(self):
        return f"{int(self.is_robust.sum()):4} robust, median L2 {self.median_distance:.3f}, {self.seconds:7.2f} s"


def get_step_size(attack, threat):
    return attack.step_size or threat.eps / attack.steps


def build_torchattacks_attack(attack, network, threat):
    """Return the equivalent of `attack` in torchattacks as a function of (x, y), or None if there is none."""
    match attack.name, threat.kind:
        case "fgsm", "linf":
            return torchattacks.FGSM(network, threat.eps)
        case name, "linf" if name in TORCHATTACKS_ITERATIVE_CLASSES:
            attack_class = TORCHATTACKS_ITERATIVE_CLASSES[name]
            return attack_class(network, threat.eps, get_step_size(attack, threat), attack.steps)
        case "pgd", kind:
            attack_class = torchattacks.PGD if kind == "linf" else torchattacks.PGDL2
            return attack_class(network, threat.eps, get_step_size(attack, threat), attack.steps, attack.random_start)
        case "deepfool", _:
            return torchattacks.DeepFool(network)
        case "square", _:
            return torchattacks.Square(network, eps=threat.eps, n_queries=attack.queries)
        case "one-pixel", _:
            return torchattacks.OnePixel(network, threat.pixels, attack.generations, attack.population)
    return None


def build_foolbox_attack(attack, network, threat):
    """Return the equivalent of `attack` in foolbox as a function of (x, y), or None if there is none."""
    match attack.name, threat.kind:
        case "fgsm", "linf":
            foolbox_attack = foolbox.attacks.FGSM()
        case "pgd", "linf":
            foolbox_attack = foolbox.attacks.LinfPGD(
                abs_stepsize=get_step_size(attack, threat), steps=attack.steps, random_start=attack.random_start
            )
        case "deepfool", _:
            foolbox_attack = foolbox.attacks.L2DeepFoolAttack()
        case "cw", _:
            foolbox_attack = foolbox.attacks.L2CarliniWagnerAttack(
                attack.rounds, attack.steps, attack.lr, initial_const=attack.constant
            )
        case _:
            return None
    model = foolbox.PyTorchModel(network, (0, 1), device="cpu")
    radius = threat.eps if threat.kind == "linf" else None
    return lambda x, y: foolbox_attack(model, x, y, epsilons=radius)[1]


PEER_BUILDERS = {"torchattacks": build_torchattacks_attack, "foolbox": build_foolbox_attack}


def build_cases(eps):
    """Return the (attack, threat) of each comparison by name."""
    linf_threat = Linf(eps)
    unconstrained_threat = L2(1e3)
    names = ("fgsm", "i-fgsm", "mi-fgsm", "ni-fgsm", "si-ni-fgsm")
    return {
        **{name: (attacks.ATTACKS[name](), linf_threat) for name in names},
        "pgd": (attacks.PGD(40, eps / 30, random_start=False), linf_threat),
        "pgd-l2": (attacks.PGD(10, 0.5, random_start=False), L2(2)),
        "deepfool": (attacks.DeepFool(), unconstrained_threat),
        "cw": (attacks.CarliniWagner(steps=300, rounds=6, lr=0.1, constant=0.1), unconstrained_threat),
        "one-pixel": (attacks.OnePixel(99, 10), Sparse(3)),
    }


def measure_attack(run_attack, network, x, y):
    start_time = time.perf_counter()
    x_adv = run_attack(x, y)
    seconds = time.perf_counter() - start_time
    is_robust = reference_models.compute_robust_mask(network, x, y, x_adv)
    median_distance = (x_adv - x).flatten(1).norm(dim=1)[~is_robust].median().item()
    return Measurement(is_robust, median_distance, seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    reference_models.add_arguments(parser, samples=300)
    parser.add_argument("--attacks", nargs="+", help="The names of the comparisons to run. By default all.")
    parser.add_argument("--peers", nargs="+", choices=PEER_BUILDERS, default=list(PEER_BUILDERS))
    options = parser.parse_args()
    network, x, y = reference_models.load_network_and_data(options)
    for name, (attack, threat) in build_cases(options.eps).items():
        if options.attacks and name not in options.attacks:
            continue
        # Warm up both libraries.
        attacks.FGSM()(network, x, y, Linf(0.1))
        torchattacks.FGSM(network)(x, y)
        measurement = measure_attack(partial(attack, network, threat=threat, seed=0), network, x, y)
        print(f"{name:11}{'certlight':13}{measurement}")
        for peer_name in options.peers:
            peer_attack = PEER_BUILDERS[peer_name](attack, network, threat)
            if peer_attack is None:
                continue
            peer_measurement = measure_attack(peer_attack, network, x, y)
            speedup = peer_measurement.seconds / measurement.seconds
            mismatch_count = int((measurement.is_robust != peer_measurement.is_robust).sum())
            print(f"{'':11}{peer_name:13}{peer_measurement}  {speedup:5.1f}x, {mismatch_count} differ", flush=True)


if __name__ == "__main__":
    main()
