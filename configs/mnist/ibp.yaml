# IBP training on MNIST at eps 0.1; a few minutes on two CPU cores.
data:
  source: mnist
  batch_size: 256
network:
  name: cnn
  args:
    convolutions: [[32, 4, 2, 1], [32, 4, 2, 1]]  # channels, kernel size, stride, padding
threat:
  kind: linf
  eps: 0.1
objective:
  name: ibp
  ramp: 0.6
  eps_factor: 1.5  # on MNIST, a larger training radius raises certified accuracy at threat.eps
optimizer:
  name: muon
  lr: 0.03
  other_lr: 0.01
  schedule: linear
trainer:
  max_epochs: 12
  gradient_clip_val: 10
