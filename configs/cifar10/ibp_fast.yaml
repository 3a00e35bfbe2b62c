# IBP training on CIFAR-10 at 8/255, sized for five minutes; needs a GPU; not benchmarked.
data:
  source: cifar10
  batch_size: 512
  crop: 2
  flip: true
network:
  name: cnn
  args:
    convolutions: [[64, 3, 1, 1], [128, 4, 2, 1], [128, 3, 1, 1], [256, 4, 2, 1]]  # channels, kernel, stride, padding
    hidden: [512]
    ceiling: 1
threat:
  kind: linf
  eps: 8/255
objective:
  name: centred_ibp
  ramp: 0.4
  saturation: 0.5
  regulariser: 0
optimizer:
  name: muon
  lr: 0.03
  other_lr: 0.015
  adaptive: true
  sparsity: 0.05
  weight_decay: 0.02
trainer:
  max_epochs: 240
  check_val_every_n_epoch: 120
  precision: bf16-mixed
  compile: true
  cuda_graphs: true
  benchmark: true
