# CROWN-IBP training of CNN7 on CIFAR-10 at 8/255, with CTBench's example settings; needs a GPU.
data:
  source: cifar10
  batch_size: 128
  crop: 2
  flip: true
network:
  name: cnn7
threat:
  kind: linf
  eps: 8/255
objective:
  name: crown_ibp
  warmup: 1/240
  ramp: 120/240
optimizer:
  name: adam
  lr: 5e-4
  schedule: step
  milestones: [200/240, 220/240]
  population_statistics: true
evaluation:
  budget: 3600  # total seconds of branch-and-bound; `evaluate` can continue with a larger budget
trainer:
  max_epochs: 240
  check_val_every_n_epoch: 10
  gradient_clip_val: 10
