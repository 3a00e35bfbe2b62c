# IBP training of CNN7 on CIFAR-10 at 8/255, with the settings of Shi et al. 2021; needs a GPU.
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
  name: ibp
  warmup: 1/160
  ramp: 80/160
optimizer:
  name: adam
  lr: 5e-4
  schedule: step
  milestones: [120/160, 140/160]
trainer:
  max_epochs: 160
  gradient_clip_val: 10
