# TRADES on the embedded Fashion-MNIST at eps 0.1.
data:
  source: embedded
  batch_size: 128
network:
  name: cnn
  args:
    batch_norm: false
threat:
  kind: linf
  eps: 0.1
objective:
  name: trades
  beta: 6
  steps: 5
  ramp: 0.2
optimizer:
  name: muon
  lr: 0.02
  other_lr: 0.003
trainer:
  max_epochs: 10
