# PatchCleanser on ImageNet-sized images against a 32x32 patch, fine-tuning a pretrained ViT; needs GPUs.
data:
  source: imagenet  # a directory under data.root with train/ and val/
  image_size: 224
  batch_size: 256
  flip: true
  workers: 8
network:
  name: timm/vit_base_patch16_224
  pretrained: true
  defense: patchcleanser
threat:
  kind: patch
  size: 32  # 2% of the image
objective:
  name: defense
optimizer:
  name: sgd
  lr: 1e-3
  schedule: step
  milestones: [0.5]
  gamma: 0.1
evaluation:
  attack_samples: 200
trainer:
  max_epochs: 10
  check_val_every_n_epoch: 10
