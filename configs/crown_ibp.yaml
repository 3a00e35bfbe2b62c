# CROWN-IBP training with loss fusion on the embedded Fashion-MNIST at eps 0.1; about two minutes.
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
  name: crown_ibp
  ramp: 0.6
optimizer:
  name: muon
  lr: 0.02
  other_lr: 0.01
evaluation:
  budget: 20  # total seconds of branch-and-bound
trainer:
  max_epochs: 14
  check_val_every_n_epoch: 2
  gradient_clip_val: 10
