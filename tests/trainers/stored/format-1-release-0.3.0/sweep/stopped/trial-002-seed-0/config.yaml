# Written by certlight: every setting of this run.
seed: 0
out: null
data:
  source: STORED_DIRECTORY/split.npz
  root: STORED_DIRECTORY/data
  batch_size: 32
  validation: null
  crop: 0
  flip: false
  classes: null
  image_size: null
  channels: null
  test_fraction: null
  workers: 0
  args: {}
  audio: false
  sample_rate: null
  seconds: null
network:
  name: mlp
  args:
    hidden:
    - 6
    batch_norm: false
  weights: null
  pretrained: false
  mean: null
  std: null
  resize: null
  defense: null
  defense_args: {}
threat:
  kind: linf
  eps: 0.03
  valid_range:
  - 0.0
  - 1.0
objective:
  name: ibp
  kappa: 0.0
  kappa_start: 0.0
  warmup: 0.0
  ramp: 0.3
  eps_factor: 1.0
  regulariser: 0.5
  saturation: 0.0
  init: true
optimizer:
  name: sgd
  lr: 0.05
  other_lr: null
  momentum: 0.9
  weight_decay: 0.0
  schedule: linear
  warmup: 0.0
  decay_start: 0.4
  milestones:
  - 0.7142857142857143
  - 0.8571428571428571
  gamma: 0.2
  l1: 0.0
  average: 0.0
  population_statistics: false
  adaptive: false
  sparsity: 0.0
evaluation:
  split: validation
  samples: null
  attack_samples: null
  batch_size: 10
  threats: []
  attacks:
  - fgsm
  sources: []
  certifiers:
  - ibp
  budget: null
  budget_per_sample: null
  refine: null
  earlier: null
  examples: null
  audit: 0
  curve: []
  curve_samples: 200
trainer:
  accelerator: cpu
  strategy: auto
  profiler: null
  callbacks: []
  compile: null
  cuda_graphs: false
  checkpoint_seconds: 300.0
  devices: 1
  num_nodes: 1
  precision: null
  fast_dev_run: false
  max_epochs: 3
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: 0
  log_every_n_steps: 2
  enable_progress_bar: false
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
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
