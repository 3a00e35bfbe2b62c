"""The `train` command: train a network, evaluate it and write its report."""

import re
from collections.abc import Sequence

from certlight.trainers.runtime.jobs import parse_training_job
from certlight.trainers.runtime.pipeline import run_job


def train(arguments: Sequence[str]) -> None:
    request = parse_training_job(arguments)
    # An external objective is named by an import path, of which the class name serves.
    objective_name = re.split(r"[.:]", request.config.config_dict["objective"]["name"])[-1]
    run_job(request, directory_prefix=objective_name)
