# Guided complement entropy on the embedded Fashion-MNIST, evaluated at eps 0.03.
data:
  source: embedded
  batch_size: 128
network:
  name: cnn
  args:
    batch_norm: false
threat:
  kind: linf
  eps: 0.03
objective:
  name: gce
  form: normalised
  alpha: 1/3
optimizer:
  name: adam
  lr: 2e-3
trainer:
  max_epochs: 15
