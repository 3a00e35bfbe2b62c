# IBP training on MNIST at eps 0.3, tuned for speed.
data:
  source: mnist
  batch_size: 256
network:
  name: cnn
  args:
    convolutions: [[32, 5, 2, 2], [64, 3, 1, 1], [64, 4, 2, 1]]  # channels, kernel size, stride, padding
    hidden: [192]
    ceiling: 1
threat:
  kind: linf
  eps: 0.3
objective:
  name: centred_ibp
  ramp: 0.4
  eps_factor: 1.2
  saturation: 0.3
  regulariser: 0
optimizer:
  name: muon
  lr: 0.03
  other_lr: 0.015
  adaptive: true
  sparsity: 0.05
  weight_decay: 0.02
trainer:
  max_epochs: 20
  check_val_every_n_epoch: 10
