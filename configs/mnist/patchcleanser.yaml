# PatchCleanser on MNIST against a 5x5 patch; about ten minutes.
data:
  source: mnist
  batch_size: 256
network:
  name: cnn
  args:
    convolutions: [[16, 4, 2, 1], [48, 4, 2, 1]]
    hidden: [256]
    batch_norm: false
  defense: patchcleanser
  defense_args:
    masks: 6
    candidates: 8  # each of the two training masks is the worst of this many candidates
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
  samples: 2000  # each sample needs 666 forward passes
  attack_samples: 200
  audit: 32
trainer:
  max_epochs: 8
  check_val_every_n_epoch: 8
