# TRADES on MNIST at eps 0.3.
data:
  source: mnist
  batch_size: 128
network:
  name: cnn
  args:
    batch_norm: false
    convolutions: [[32, 4, 2, 1], [64, 4, 2, 1]]  # channels, kernel size, stride, padding
    hidden: [128]
threat:
  kind: linf
  eps: 0.3
objective:
  name: trades
  beta: 1
  steps: 10
  ramp: 0.3
optimizer:
  name: muon
  lr: 0.02
  other_lr: 0.003
trainer:
  max_epochs: 8
