# IBP training on the embedded Fashion-MNIST at eps 0.1; under two minutes on two CPU cores.
data:
  source: embedded
  batch_size: 128
network:
  name: cnn
  args:
    batch_norm: false  # raises this shallow network's certified accuracy and avoids the clean forward pass
threat:
  kind: linf
  eps: 0.1
objective:
  name: ibp
  ramp: 0.6  # the fraction of training over which the radius increases to threat.eps
optimizer:
  name: muon
  lr: 0.02
  other_lr: 0.01
  schedule: linear
trainer:
  max_epochs: 22
  check_val_every_n_epoch: 2
  gradient_clip_val: 10
