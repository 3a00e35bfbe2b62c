# Local gradient smoothing on a standard MNIST network against a 5x5 patch; has no certificate.
data:
  source: mnist
  batch_size: 256
network:
  name: cnn
  args:
    batch_norm: false
    hidden: [128]
  defense: lgs
  defense_args:
    block: 5
    overlap: 2
    threshold: 0.4  # the strokes of digits also have large gradients
threat:
  kind: patch
  size: 5
objective:
  name: standard
optimizer:
  name: muon
  lr: 0.02
  other_lr: 0.005
evaluation:
  attack_samples: 200
  audit: 32
trainer:
  max_epochs: 2
