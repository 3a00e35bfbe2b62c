# IBP training on MNIST against changes to any 4 pixels; a few minutes.
data:
  source: mnist
  batch_size: 512
  crop: 1
network:
  name: mlp
  args:
    hidden: [1024]
threat:
  kind: sparse
  pixels: 4
objective:
  name: patch_ibp
  ramp: 0.2
optimizer:
  name: adam
  lr: 4e-3
evaluation:
  attack_samples: 200
  audit: 32
trainer:
  max_epochs: 42
  check_val_every_n_epoch: 7
