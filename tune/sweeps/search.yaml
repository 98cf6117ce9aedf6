# Optuna suggests settings, and ASHA stops the trials that trail on val.
recipe: scratch
trials: 24
search:
  optimizer.lr: { log: [0.0005, 0.02] }
  optimizer.muon_lr: { log: [0.003, 0.05] }
  regularizer.l2: { log: [0.005, 0.3] }
  loss.objectness: { log: [1, 10] }
  augment.magnitude: { range: [0, 20] }
