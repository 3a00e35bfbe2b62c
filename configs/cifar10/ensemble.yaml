# Ensemble adversarial training on CIFAR-10 at 8/255; trains its source models first; needs a GPU.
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
  name: ensemble
  sources: [resnet, cnn7, gowal_medium]
  source_epochs: 30
optimizer:
  name: sgd
  lr: 0.1
  weight_decay: 5e-4
  schedule: step
  milestones: [0.5, 0.75]
  gamma: 0.1
trainer:
  max_epochs: 100
