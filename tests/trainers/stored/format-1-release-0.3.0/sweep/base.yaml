data:
  source: split.npz
  batch_size: 32
  workers: 0
network:
  name: mlp
  args:
    hidden:
    - 6
    batch_norm: false
threat:
  eps: 0.03
objective:
  name: ibp
  ramp: 0.3
optimizer:
  name: sgd
  lr: 0.05
evaluation:
  attacks:
  - fgsm
  certifiers:
  - ibp
  curve: []
  batch_size: 10
  audit: 0
trainer:
  accelerator: cpu
  max_epochs: 3
  log_every_n_steps: 2
  enable_progress_bar: false
wandb:
  mode: disabled
