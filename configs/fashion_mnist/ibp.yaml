# IBP training on all of Fashion-MNIST at eps 0.1; under two minutes on two CPU cores.
data:
  source: fashion_mnist
  batch_size: 256
network:
  name: cnn
  args:
    batch_norm: false
threat:
  kind: linf
  eps: 0.1
objective:
  name: ibp
  ramp: 0.6
optimizer:
  name: muon
  lr: 0.04
  other_lr: 0.01
  schedule: linear
trainer:
  max_epochs: 6
  gradient_clip_val: 10
