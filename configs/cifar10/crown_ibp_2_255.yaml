# CROWN-IBP training of CNN7 on CIFAR-10 at 2/255, with CTBench's example settings; needs a GPU.
data:
  source: cifar10
  batch_size: 128
  crop: 2
  flip: true
network:
  name: cnn7
threat:
  kind: linf
  eps: 2/255
objective:
  name: crown_ibp
  crown: 1
  warmup: 1/160
  ramp: 80/160
optimizer:
  name: adam
  lr: 5e-4
  schedule: step
  milestones: [120/160, 140/160]
  l1: 3e-6
  population_statistics: true
evaluation:
  budget: 3600  # total seconds of branch-and-bound; `evaluate` can continue with a larger budget
trainer:
  max_epochs: 160
  check_val_every_n_epoch: 10
  gradient_clip_val: 10
