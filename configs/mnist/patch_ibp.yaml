# IBP training on MNIST against a 5x5 patch; about ten minutes.
data:
  source: mnist
  batch_size: 512
network:
  name: mlp
  args:
    hidden: [512]
threat:
  kind: patch
  size: 5
objective:
  name: patch_ibp
  candidates: 120
  ramp: 0.2
optimizer:
  name: muon
  lr: 0.04
  other_lr: 0.005
evaluation:
  attack_samples: 200
  audit: 32
trainer:
  max_epochs: 16
  check_val_every_n_epoch: 2
