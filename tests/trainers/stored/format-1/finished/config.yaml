# Written by certlight: every setting of this run.
seed: 0
out: null
data:
  source: embedded
  root: data
  batch_size: 128
  validation: 20
  crop: 0
  flip: false
  classes: null
  image_size: null
  channels: null
  test_fraction: null
  workers: 2
  args: {}
network:
  name: mlp
  args:
    hidden:
    - 4
    batch_norm: true
  weights: null
  pretrained: false
  mean: null
  std: null
  resize: null
threat:
  kind: linf
  eps: 0.1
  valid_range:
  - 0.0
  - 1.0
objective:
  name: ibp
  kappa: 0.0
  kappa_start: 0.0
  warmup: 0.0
  ramp: 0.6
  eps_factor: 1.0
  regulariser: 0.5
  init: true
optimizer:
  name: sgd
  lr: 0.02
  other_lr: 0.01
  momentum: 0.9
  weight_decay: 0.0
  schedule: linear
  warmup: 0.0
  decay_start: 0.4
  milestones:
  - 0.7142857142857143
  - 0.8571428571428571
  gamma: 0.2
evaluation:
  split: test
  samples: 50
  batch_size: null
  threats: []
  attacks:
  - fgsm
  sources: []
  certifiers: null
  audit: 128
  curve: []
  curve_samples: 200
trainer:
  accelerator: cpu
  strategy: auto
  profiler: null
  callbacks: []
  compile: null
  checkpoint_seconds: 300.0
  devices: 1
  num_nodes: 1
  precision: null
  fast_dev_run: false
  max_epochs: 2
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  limit_train_batches: 5
  limit_val_batches: null
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: 0
  log_every_n_steps: 20
  enable_progress_bar: true
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: 10
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  detect_anomaly: false
  enable_autolog_hparams: true
wandb:
  mode: disabled
  project: certlight
  entity: null
  name: null
  group: null
  tags: []
  checkpoint: false
