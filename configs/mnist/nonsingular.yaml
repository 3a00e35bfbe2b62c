# Training on MNIST against joint input and weight perturbations; about a minute.
data:
  source: mnist
  batch_size: 128
network:
  name: mlp
  args:
    hidden: [128, 64, 32]
  mean: [0]  # normalization is disabled because it would change the effect of weight_eps
  std: [1]
threat:
  kind: joint
  eps: 0.03
  weight_eps: 0.003
objective:
  name: nonsingular
  loss: interval  # or norm_product (the paper's loss), which uses the coefficients below
  alpha: 0.1
  beta: 0.1
optimizer:
  name: adam
  lr: 2e-3
trainer:
  max_epochs: 6
