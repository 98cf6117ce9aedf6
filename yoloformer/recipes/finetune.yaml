# An ImageNet backbone, convolutional transformer blocks on its outputs, and the YOLOv4 neck and head.
min_epochs: 15
min_steps: 400
model:
  size: nano
  attention: sh
  backbone: mobilenetv3_large_100.ra_in1k
# A short run on good features gains from whole objects.
augment:
  mosaic: 0
