# TAPS training on the embedded Fashion-MNIST at eps 0.1, with branch-and-bound; a few minutes.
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
  name: taps
  back: 2
  latent_steps: 2
  box: 1  # below 1 for STAPS
  ramp: 0.6
optimizer:
  name: muon
  lr: 0.02
  other_lr: 0.01
evaluation:
  budget: 40  # total seconds of branch-and-bound; IBP bounds alone certify few samples of this network
trainer:
  max_epochs: 14
  check_val_every_n_epoch: 2
  gradient_clip_val: 10
