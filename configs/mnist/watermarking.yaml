# Blind digital watermarking on a standard MNIST network against a 5x5 patch; has no certificate.
data:
  source: mnist
  batch_size: 256
network:
  name: cnn
  args:
    batch_norm: false
    hidden: [128]
  defense: watermarking
  defense_args:
    threshold: 0.45
    kernel: 3
    area: 9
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
