# PGD adversarial training on CIFAR-10 at 8/255, with the schedule of Rice et al. 2020; needs a GPU.
data:
  source: cifar10
  batch_size: 128
  crop: 4
  flip: true
network:
  name: resnet
  args:
    widths: [64, 128, 256, 512]
threat:
  kind: linf
  eps: 8/255
objective:
  name: adversarial
  steps: 10
  step_size: 0.25
optimizer:
  name: sgd
  lr: 0.1
  weight_decay: 5e-4
  schedule: step
  milestones: [0.5, 0.75]
  gamma: 0.1
trainer:
  max_epochs: 200
