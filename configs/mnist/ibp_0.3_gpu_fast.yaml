# IBP training on MNIST at eps 0.3, sized for one minute; needs a GPU; not benchmarked.
data:
  source: mnist
  batch_size: 512
  crop: 1
network:
  name: cnn
  args:
    convolutions: [[32, 3, 1, 1], [64, 4, 2, 1], [128, 3, 1, 1], [128, 4, 2, 1]]  # channels, kernel, stride, padding
    hidden: [512]
    ceiling: 1
threat:
  kind: linf
  eps: 0.3
objective:
  name: centred_ibp
  ramp: 0.4
  eps_factor: 1.15
  saturation: 0.3
  regulariser: 0
optimizer:
  name: muon
  lr: 0.03
  other_lr: 0.015
  adaptive: true
  sparsity: 0.05
  weight_decay: 0.02
trainer:
  max_epochs: 60
  check_val_every_n_epoch: 30
  precision: bf16-mixed
  cuda_graphs: true
  benchmark: true
