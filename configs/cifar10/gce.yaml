# Guided complement entropy on CIFAR-10, evaluated at 2/255; needs a GPU.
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
  eps: 2/255
objective:
  name: gce
  alpha: 1/3
optimizer:
  name: sgd
  lr: 0.1
  weight_decay: 1e-4
  schedule: step
  milestones: [0.5, 0.75]
  gamma: 0.1
trainer:
  max_epochs: 200
