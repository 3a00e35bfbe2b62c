# Ensemble adversarial training on the embedded Fashion-MNIST at eps 0.1; trains its source models first.
data:
  source: embedded
  batch_size: 128
network:
  name: cnn
  args:
    batch_norm: false
threat:
  kind: linf
  eps: 0.1
objective:
  name: ensemble
  sources: [mlp, cnn, gowal_small]  # also accepts run directories, checkpoints and timm/<model> names
optimizer:
  name: muon
  lr: 0.02
  other_lr: 0.003
trainer:
  max_epochs: 10
