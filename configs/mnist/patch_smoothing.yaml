# De-randomized smoothing on MNIST against a 5x5 patch, with columns 2 pixels wide.
data:
  source: mnist
  batch_size: 256
network:
  name: cnn
  args:
    batch_norm: false
    hidden: [128]
  defense: smoothing
  defense_args:
    width: 2
threat:
  kind: patch
  size: 5
objective:
  name: defense
optimizer:
  name: muon
  lr: 0.02
  other_lr: 0.005
evaluation:
  attack_samples: 200
  audit: 32
trainer:
  max_epochs: 15
  check_val_every_n_epoch: 5
