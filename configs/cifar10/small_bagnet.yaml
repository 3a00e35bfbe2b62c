# A small BagNet with the PatchGuard head on CIFAR-10 against a 5x5 patch, sized for two CPU cores.
data:
  source: cifar10
  batch_size: 128
  crop: 2
  flip: true
network:
  name: small_bagnet
  args:
    field: 9
  defense: patchguard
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
  max_epochs: 6
  check_val_every_n_epoch: 2
