# PatchCleanser on CIFAR-10 against a 5x5 patch, fine-tuning a pretrained ViT; needs a GPU.
data:
  source: cifar10
  batch_size: 128
  crop: 4
  flip: true
network:
  name: timm/vit_base_patch16_224
  pretrained: true
  resize: 224  # applied after masking, so threat.size is in pixels of the original image
  defense: patchcleanser
threat:
  kind: patch
  size: 5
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
