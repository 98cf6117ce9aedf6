# The paper's ladder of augmentation.
recipe: paper
published_conditions: VOC2007 test, after training at full size on VOC alone; one run each
arms:
  none: { augment.policy: none, published: 0.3976 }
  simple: { augment.policy: simple, published: 0.4724 }
  full: { augment.policy: randaugment, published: 0.6409 }
