# De-randomized smoothing on CIFAR-10 against a 5x5 patch, following Levine and Feizi 2020; needs a GPU.
data:
  source: cifar10
  batch_size: 128
  crop: 4
  flip: true
network:
  name: resnet
  args:
    widths: [64, 64, 128, 128]
  defense: smoothing
  defense_args:
    width: 4
threat:
  kind: patch
  size: 5
objective:
  name: defense
optimizer:
  name: sgd
  lr: 0.1
  weight_decay: 5e-4
  schedule: step
  milestones: [150/350, 250/350]
  gamma: 0.1
evaluation:
  attack_samples: 1000
trainer:
  max_epochs: 350
  check_val_every_n_epoch: 10
