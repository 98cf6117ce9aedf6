# The twelve rows of the paper's Table I, and the scores that it gives for them.
recipe: paper
baseline: 3 YOLOv4 512 RandAugment
published_conditions: >-
  VOC2007 test, after 225 epochs at full size on VOC2007, VOC2012 and COCO;
  one run each, at the epoch that was best on that test set
arms:
  1 YOLOv4 416 AugMix: { model.attention: none, image_size: 416, augment.policy: augmix, published: 0.8327 }
  2 YOLOv4 512 AugMix: { model.attention: none, augment.policy: augmix, published: 0.8375 }
  3 YOLOv4 512 RandAugment: { model.attention: none, published: 0.8521 }
  4 YOLOv4 512 RandAugment DropBlock: { model.attention: none, regularizer.dropblock: true, published: 0.8506 }
  5 sh 416 AugMix: { image_size: 416, augment.policy: augmix, published: 0.8332 }
  6 sh 512 AugMix: { augment.policy: augmix, published: 0.8426 }
  7 sh 512 RandAugment: { published: 0.8576 }
  8 sh 512 RandAugment DropBlock: { regularizer.dropblock: true, published: 0.8537 }
  9 mb 512 RandAugment: { model.attention: mb, published: 0.8540 }
  10 mb 512 RandAugment shake-shake: { model.attention: mb, regularizer.shake_shake: true, published: 0.8560 }
  11 mh 512 RandAugment: { model.attention: mh, published: 0.8463 }
  12 mhmb 512 RandAugment shake-shake: { model.attention: mhmb, regularizer.shake_shake: true, published: 0.8601 }
