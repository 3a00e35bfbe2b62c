# A small BagNet with the BagCert head against a 3x3 patch on the embedded Fashion-MNIST; a few minutes.
data:
  source: embedded
  batch_size: 128
network:
  name: small_bagnet
  args:
    field: 9
  defense: bagcert  # or clipped, or patchguard
threat:
  kind: patch
  size: 3
objective:
  name: defense
optimizer:
  name: muon
  lr: 0.02
  other_lr: 0.005
evaluation:
  samples: 500
  audit: 32
trainer:
  max_epochs: 8
  check_val_every_n_epoch: 2
