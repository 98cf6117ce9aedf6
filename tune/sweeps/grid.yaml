# Policy x regularizer x attention. Shake-shake needs several branches, so some combinations are left out.
recipe: paper
grid:
  augment.policy: [randaugment, augmix]
  regularizer:
    l2: {}
    dropblock: { regularizer.dropblock: true }
    shake-shake: { regularizer.shake_shake: true }
  model.attention: [none, sh, mh, mb, mhmb]
