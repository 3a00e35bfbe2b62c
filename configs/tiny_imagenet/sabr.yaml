# SABR training of CNN7 on TinyImageNet at 1/255, with CTBench's example settings; needs a GPU.
data:
  source: tiny-imagenet-200  # the extracted directory, under data.root
  batch_size: 128
  crop: 4
  flip: true
network:
  name: cnn
  args:  # CNN7, with stride 2 in the last convolution as well
    convolutions: [[64, 3, 1, 1], [64, 3, 1, 1], [128, 3, 2, 1], [128, 3, 1, 1], [128, 3, 2, 1]]
    hidden: [512]
threat:
  kind: linf
  eps: 1/255
objective:
  name: sabr
  box: 0.4
  steps: 1
  warmup: 1/160
  ramp: 80/160
  regulariser: 0.2
optimizer:
  name: adam
  lr: 5e-4
  schedule: step
  milestones: [120/160, 140/160]
  l1: 5e-5
  population_statistics: true
evaluation:
  budget: 3600  # total seconds of branch-and-bound; `evaluate` can continue with a larger budget
trainer:
  max_epochs: 160
  check_val_every_n_epoch: 10
  gradient_clip_val: 10
