# SABR training on all of Fashion-MNIST at eps 0.1, with branch-and-bound; a few minutes.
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
  name: sabr
  box: 0.5
  steps: 2
  ramp: 0.5
optimizer:
  name: muon
  lr: 0.04
  other_lr: 0.01
evaluation:
  budget: 120  # total seconds of branch-and-bound
trainer:
  max_epochs: 8
  check_val_every_n_epoch: 2
  gradient_clip_val: 10
