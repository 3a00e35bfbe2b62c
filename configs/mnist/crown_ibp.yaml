# CROWN-IBP training of CNN7 on MNIST at 0.1, with CTBench's example settings; needs a GPU.
data:
  source: mnist
  batch_size: 256
network:
  name: cnn7
threat:
  kind: linf
  eps: 0.1
objective:
  name: crown_ibp
  eps_factor: 2
  kappa_start: 0.3
  kappa: 0.3
  ramp: 20/70
optimizer:
  name: adam
  lr: 5e-4
  schedule: step
  milestones: [50/70, 60/70]
  l1: 5e-6
  population_statistics: true
evaluation:
  budget: 3600  # total seconds of branch-and-bound; `evaluate` can continue with a larger budget
trainer:
  max_epochs: 70
  check_val_every_n_epoch: 10
  gradient_clip_val: 10
