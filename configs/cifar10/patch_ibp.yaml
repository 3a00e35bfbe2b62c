# IBP training on CIFAR-10 against a 5x5 patch, with the settings of Chiang et al. 2020; needs a GPU.
data:
  source: cifar10
  batch_size: 256
  crop: 4
  flip: true
network:
  name: gowal_large
threat:
  kind: patch
  size: 5
objective:
  name: patch_ibp
  places: random
  count: 20
  warmup: 10/200
  ramp: 121/200
optimizer:
  name: adam
  lr: 1e-3
  schedule: step
  milestones: [0.7, 0.75, 0.8, 0.85, 0.9, 0.95]
  gamma: 0.5
evaluation:
  attack_samples: 1000
trainer:
  max_epochs: 200
  check_val_every_n_epoch: 10
