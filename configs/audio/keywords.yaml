# A log-mel keyword network on the spoken digits, trained plainly; about a minute.
data:
  source: fsdd  # under data.root
  seconds: 0.8  # a few recordings are longer, and lose their end
  batch_size: 64
network:
  name: keyword_cnn
threat:
  kind: waveform
  eps: 0.002  # 66 levels of 16 bits
objective:
  name: standard
optimizer:
  name: muon
  lr: 0.02
  other_lr: 0.005
evaluation:
  curve: [0.25, 0.5, 1]
  curve_samples: 50
  audit: 32
trainer:
  max_epochs: 10
  check_val_every_n_epoch: 5
