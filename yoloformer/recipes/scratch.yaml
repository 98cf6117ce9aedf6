# YOLO-Former from random weights, with the training that converges soonest. These are the config's defaults.
model:
  size: nano
  attention: sh
