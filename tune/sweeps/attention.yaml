# Plain YOLOv4 against each attention variant.
recipe: scratch
grid:
  model.attention: [none, sh, mh, mb, mhmb]
