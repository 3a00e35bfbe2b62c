# IBP training on MNIST against a 2x2 patch; a few minutes.
data:
  source: mnist
  batch_size: 256
network:
  name: mlp
  args:
    hidden: [256]
threat:
  kind: patch
  size: 2
objective:
  name: patch_ibp
optimizer:
  name: muon
  lr: 0.02
  other_lr: 0.005
evaluation:
  attack_samples: 200
  audit: 32
trainer:
  max_epochs: 7
