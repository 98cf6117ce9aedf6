"""From a prepared dataset to training batches: the node's cache, the sampler and augmentation."""
