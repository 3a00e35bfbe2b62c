# Randomized smoothing on the embedded Fashion-MNIST at L2 radius 0.5, with 1,000 noise samples; a few minutes.
data:
  source: embedded
  batch_size: 128
network:
  name: cnn
  args:
    batch_norm: false
    hidden: [128]
  defense: gaussian
  defense_args:
    sigma: 0.5
    draws: 1000  # limits the certified radius to 2.46 sigma; the paper uses 100,000
    prediction_draws: 200
threat:
  kind: l2
  eps: 0.5
objective:
  name: defense
optimizer:
  name: muon
  lr: 0.02
  other_lr: 0.005
evaluation:
  samples: 500
  audit: 32
  curve: [0.5, 1, 1.5, 2]
  curve_samples: 100
trainer:
  max_epochs: 15
  check_val_every_n_epoch: 15
