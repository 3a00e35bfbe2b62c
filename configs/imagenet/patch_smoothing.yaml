# A smoothed ViT on ImageNet-sized images against a 32x32 patch, following Salman et al. 2022; needs GPUs.
data:
  source: imagenet  # a directory under data.root with train/ and val/
  image_size: 224
  batch_size: 256
  flip: true
  workers: 8
network:
  name: timm/deit_base_patch16_224
  pretrained: true
  defense: smoothing
  defense_args:
    width: 19
    threshold: null  # each view votes for its top class
    encoding: zeros
    drop_tokens: true
threat:
  kind: patch
  size: 32  # 2% of the image
objective:
  name: defense
optimizer:
  name: sgd
  lr: 1e-3
  weight_decay: 1e-4
  schedule: step
  milestones: [1/3, 2/3]
  gamma: 0.1
evaluation:
  attack_samples: 200
trainer:
  max_epochs: 30
  check_val_every_n_epoch: 5
