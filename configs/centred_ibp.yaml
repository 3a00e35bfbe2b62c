# Centered IBP training, tuned for speed, on the embedded Fashion-MNIST at eps 0.1; about a minute.
data:
  source: embedded
  batch_size: 128
network:
  name: cnn
  args:
    convolutions: [[16, 4, 2, 1], [32, 4, 2, 1]]  # channels, kernel size, stride, padding
    hidden: [256]
    ceiling: 1
threat:
  kind: linf
  eps: 0.1
objective:
  name: centred_ibp
  ramp: 0.3
  saturation: 0.6
  regulariser: 0
optimizer:
  name: muon
  lr: 0.03
  other_lr: 0.015
  adaptive: true
  sparsity: 0.1
  weight_decay: 0.03
trainer:
  max_epochs: 16
  check_val_every_n_epoch: 8
