# Joint input and weight robustness on the embedded Fashion-MNIST at eps 0.01 and weight_eps 0.001; about a minute.
data:
  source: embedded
  batch_size: 128
network:
  name: mlp
  args:
    hidden: [128, 64, 32]
  mean: [0]  # normalization is disabled because it would change the effect of an absolute weight_eps
  std: [1]
threat:
  kind: joint
  eps: 0.01
  weight_eps: 0.001
objective:
  name: nonsingular
  loss: interval  # or norm_product (the paper's loss)
optimizer:
  name: adam
  lr: 2e-3
trainer:
  max_epochs: 20
  check_val_every_n_epoch: 2
