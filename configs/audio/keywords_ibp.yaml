# IBP training of a raw-waveform keyword classifier on the Free Spoken Digit Dataset; a few minutes.
data:
  source: fsdd  # a directory under data.root
  seconds: 0.8  # the few longer recordings are truncated
  batch_size: 64
network:
  name: waveform_cnn
threat:
  kind: waveform
  eps: 0.002  # 66 quantization steps of 16-bit audio
objective:
  name: ibp
  warmup: 0.1
  ramp: 0.5
optimizer:
  name: muon
  lr: 0.02
  other_lr: 0.005
evaluation:
  curve: [0.25, 0.5, 1]
  curve_samples: 50
  audit: 32
trainer:
  max_epochs: 16
  check_val_every_n_epoch: 4
  gradient_clip_val: 10
