# PGD adversarial training of a log-mel keyword classifier on the Free Spoken Digit Dataset; a few minutes.
data:
  source: fsdd  # a directory under data.root
  seconds: 0.8  # the few longer recordings are truncated
  batch_size: 64
network:
  name: keyword_cnn
threat:
  kind: waveform
  eps: 0.002  # 66 quantization steps of 16-bit audio
objective:
  name: adversarial
  steps: 3
  ramp: 0.3
optimizer:
  name: muon
  lr: 0.02
  other_lr: 0.005
evaluation:
  curve: [0.25, 0.5, 1]
  curve_samples: 50
  audit: 32
trainer:
  max_epochs: 12
  check_val_every_n_epoch: 4
