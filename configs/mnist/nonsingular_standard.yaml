# Plain training on MNIST, measured under joint input and weight perturbations.
data:
  source: mnist
  batch_size: 128
network:
  name: mlp
  args:
    hidden: [128, 64, 32]
  mean: [0]  # no normalisation, which would change what a weight radius means
  std: [1]
threat:
  kind: joint
  eps: 0.03
  weight_eps: 0.003
objective:
  name: standard
optimizer:
  name: adam
  lr: 2e-3
trainer:
  max_epochs: 6
