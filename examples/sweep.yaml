# A grid search over two keys. Usage: python train.py sweep examples/sweep.yaml --out runs/sweep
config: ibp.yaml
method: grid  # or optuna, with `trials: 20` and ranges such as {min: 0.003, max: 0.05, log: true}
metric: certified
seeds: [0]
parameters:
  optimizer.lr: [0.01, 0.02]
  objective.kappa: [0, 0.5]
