# A small BagNet on MNIST against a 5x5 patch, with the PatchGuard head.
data:
  source: mnist
  batch_size: 256
network:
  name: small_bagnet
  args:
    field: 9
  defense: patchguard  # or clipped, or bagcert
threat:
  kind: patch
  size: 5
objective:
  name: defense
optimizer:
  name: muon
  lr: 0.02
  other_lr: 0.005
evaluation:
  attack_samples: 200
  audit: 32
trainer:
  max_epochs: 2
