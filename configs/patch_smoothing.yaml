# De-randomized smoothing against a 3x3 patch on the embedded Fashion-MNIST; a few minutes.
data:
  source: embedded
  batch_size: 128
network:
  name: cnn
  args:
    batch_norm: false
    hidden: [128]
  defense: smoothing
  defense_args:
    ablation: columns
    width: 2
threat:
  kind: patch
  size: 3
objective:
  name: defense
optimizer:
  name: muon
  lr: 0.02
  other_lr: 0.005
evaluation:
  samples: 200  # each attack step needs one forward pass per ablation
  audit: 16
trainer:
  max_epochs: 20
  check_val_every_n_epoch: 5
