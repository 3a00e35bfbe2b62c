# PGD adversarial training on the embedded Fashion-MNIST at eps 0.1.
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
  name: adversarial
  steps: 5  # For fast training use steps 1. For FGSM training also set step_size 1 and random_start false.
  ramp: 0.2
optimizer:
  name: muon
  lr: 0.02
  other_lr: 0.003
trainer:
  max_epochs: 10
