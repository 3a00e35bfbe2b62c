# An IBP run with BatchNorm that takes about one second: three epochs of six steps on the `small_data` fixture.
data: {batch_size: 32}
network:
  name: cnn
  args: {convolutions: [[4, 4, 2, 1]], hidden: [16], batch_norm: true}
threat: {eps: 0.03}
objective: {name: ibp, ramp: 0.3}
optimizer: {name: muon, lr: 0.02}
evaluation:
  attacks: [{name: pgd, steps: 5}]
  curve: []
  batch_size: 40
trainer: {accelerator: cpu, max_epochs: 3, gradient_clip_val: 10, log_every_n_steps: 2}
wandb: {mode: disabled}
