# Row 7 of the paper's Table I. docs/method.md says which settings are published and which are our reading.
epochs: 225
image_size: 512
batch_size: 256
norm_batch: all # SyncBN
model:
  size: paper
  attention: sh
  anchors: darknet
  decoding: darknet
  upsample: bilinear
augment:
  policy: randaugment
  mosaic: 0.5
  plain_finish: 0
  keep_colors: false
  ops: 2
  magnitude: 10
  severity: 7
regularizer:
  l2: 0.0005
loss:
  assigner: best_anchor
  box: 1
  objectness: 1
  classes: 1
  focal_alpha: 0.25
  focal_gamma: 2
  label_smoothing: 0.01
  ignore_iou: 0.7
optimizer:
  name: sgd
  lr: 0.0026
  momentum: 0.996
  warmup: 0.08888888888888889 # 20 of 225 epochs
  clip_norm: null
  average: 0
validation:
  every: 1
  nms_iou: 0.5
