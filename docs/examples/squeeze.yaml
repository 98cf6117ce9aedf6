recipe: scratch
baseline: sh
grid:
  model.attention: [sh, mh, mb, mhmb, squeeze]
