# BagNet-17 with the PatchGuard head on ImageNet-sized images against a 32x32 patch; needs GPUs.
data:
  source: imagenet  # a directory under data.root with train/ and val/
  image_size: 224
  batch_size: 256
  flip: true
  workers: 8
network:
  name: bagnet17
  defense: patchguard
threat:
  kind: patch
  size: 32  # 2% of the image
objective:
  name: defense
optimizer:
  name: sgd
  lr: 0.1
  weight_decay: 1e-4
  warmup: 0.03
  schedule: step
  milestones: [1/3, 2/3]
  gamma: 0.1
evaluation:
  attack_samples: 200
trainer:
  max_epochs: 90
  check_val_every_n_epoch: 5
