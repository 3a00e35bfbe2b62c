# Usage: run `wandb sweep examples/wandb_sweep.yaml`, then `wandb agent` with the sweep ID that it prints.
program: train.py
method: bayes
metric:
  name: validation/certified
  goal: maximize
parameters:
  optimizer.lr:
    distribution: log_uniform_values
    min: 0.003
    max: 0.05
  objective.ramp:
    values: [0.3, 0.5, 0.7]
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - --config=ibp.yaml
  - --evaluation.split=validation
  - --wandb.mode=online
  - ${args}
