# Guided complement entropy on MNIST, evaluated at eps 0.1.
data:
  source: mnist
  batch_size: 128
network:
  name: cnn
  args:
    batch_norm: false
threat:
  kind: linf
  eps: 0.1
objective:
  name: gce
  alpha: 1/3
optimizer:
  name: adam
  lr: 2e-3
trainer:
  max_epochs: 6
