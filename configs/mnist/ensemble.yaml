# Ensemble adversarial training on MNIST at eps 0.3; trains its source models first.
data:
  source: mnist
  batch_size: 128
network:
  name: cnn
  args:
    batch_norm: false
threat:
  kind: linf
  eps: 0.3
objective:
  name: ensemble
  sources: [mlp, cnn, gowal_small]
  source_epochs: 2
optimizer:
  name: adam
  lr: 2e-3
trainer:
  max_epochs: 5
