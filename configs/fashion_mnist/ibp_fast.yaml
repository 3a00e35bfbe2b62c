# IBP training on Fashion-MNIST at eps 0.1, tuned for speed.
data:
  source: fashion_mnist
  batch_size: 256
  validation: 5000
network:
  name: cnn
  args:
    convolutions: [[32, 5, 2, 2], [64, 3, 1, 1], [64, 4, 2, 1]]  # channels, kernel size, stride, padding
    hidden: [192]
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
  max_epochs: 14
  check_val_every_n_epoch: 7
