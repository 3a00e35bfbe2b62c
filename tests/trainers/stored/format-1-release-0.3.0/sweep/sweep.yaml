config: sweep/base.yaml
parameters:
  optimizer.lr: [0.001, 0.05]
