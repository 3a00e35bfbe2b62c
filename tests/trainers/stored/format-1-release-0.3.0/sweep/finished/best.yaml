optimizer.lr: 0.05
