# IBP training against a 2x2 patch on the embedded Fashion-MNIST; about two minutes.
data:
  source: embedded
  batch_size: 128
network:
  name: mlp
  args:
    hidden: [256]
threat:
  kind: patch
  size: 2
objective:
  name: patch_ibp
  places: guided  # or all, or random
optimizer:
  name: muon
  lr: 0.02
  other_lr: 0.005
trainer:
  max_epochs: 12
  check_val_every_n_epoch: 3
