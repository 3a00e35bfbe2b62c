# Joint robustness on Fashion-MNIST to input eps 0.01 and 8-bit weight quantization; about a minute.
data:
  source: fashion_mnist
  batch_size: 128
network:
  name: mlp
  args:
    hidden: [128, 64, 32]
  mean: [0]  # normalization is disabled because it would change the effect of weight_eps
  std: [1]
threat:
  kind: joint
  eps: 0.01
  weight_eps: 1/254  # half a quantization step, with 127 steps from zero to the largest weight
  relative: true
objective:
  name: nonsingular
optimizer:
  name: adam
  lr: 2e-3
trainer:
  max_epochs: 12
