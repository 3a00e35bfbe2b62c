# A BagNet with the BagCert head on CIFAR-10 against a 5x5 patch; needs a GPU.
data:
  source: cifar10
  batch_size: 128
  crop: 4
  flip: true
network:
  name: small_bagnet
  args: {field: 7, width: 512, depth: 6, stride: 1}
  defense: bagcert
  defense_args:
    margin: 0.5
threat:
  kind: patch
  size: 5
objective:
  name: defense
optimizer:
  name: adam
  lr: 1e-3
  schedule: cosine
  warmup: 0.03
  decay_start: 0.03
evaluation:
  attack_samples: 1000
trainer:
  max_epochs: 350
  check_val_every_n_epoch: 10
