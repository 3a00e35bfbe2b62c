# A speaker-embedding network on the Free Spoken Digit Dataset, for `audio speakers`; about a minute.
data:
  source: fsdd  # a directory under data.root
  seconds: 0.8  # the few longer recordings are truncated
  batch_size: 64
  args:
    label: speaker
network:
  name: speaker_net
threat:
  kind: waveform
  eps: 0.002  # 66 quantization steps of 16-bit audio
objective:
  name: standard
optimizer:
  name: muon
  lr: 0.02
  other_lr: 0.005
evaluation:
  curve: []
trainer:
  max_epochs: 6
  check_val_every_n_epoch: 3
