# Standard training on the embedded Fashion-MNIST: the non-robust baseline.
data:
  source: embedded
  batch_size: 128
network:
  name: cnn
threat:
  kind: linf
  eps: 0.1
objective:
  name: standard
optimizer:
  name: adam
  lr: 2e-3
trainer:
  max_epochs: 10
