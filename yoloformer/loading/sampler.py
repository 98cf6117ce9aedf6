"""Which images make up step k: a pure function of the seed and k."""

import math
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache

import numpy as np


class Stream(IntEnum):
    """Keeps each use of randomness apart, so that changing one setting leaves the other draws as they were."""

    ORDER = 1
    MOSAIC_ORDER = 2
    MOSAIC_CHOICE = 3
    GEOMETRY = 4
    COLOR = 5
    SHAKE = 6
    DROP = 7
    CHANNELS = 8


def generator(seed: int, stream: Stream, step: int, position: int = 0) -> np.random.Generator:
    return np.random.default_rng([int(stream), step, position, seed])


@lru_cache(maxsize=4)
def _permutation(seed: int, stream: Stream, cycle: int, length: int) -> np.ndarray:
    return generator(seed, stream, cycle).permutation(length)


def steps_per_epoch(images: int, batch_size: int) -> int:
    return math.ceil(images / batch_size)


@dataclass(frozen=True)
class Sampler:
    seed: int
    batch_size: int
    images: int
    mosaics: int
    mosaic_chance: float
    mosaics_until: int
    """The first step without mosaics."""

    def __call__(self, step: int) -> list[tuple[bool, int]]:
        """For each place in the global batch: whether it is a mosaic, and its index among those or the plain images.

        An epoch's last batch is filled up from that epoch's first images, so every step has the same size.
        """
        epoch, within = divmod(step, steps_per_epoch(self.images, self.batch_size))
        places = np.arange(self.batch_size)
        plain = _permutation(self.seed, Stream.ORDER, epoch, self.images)[
            (within * self.batch_size + places) % self.images
        ]
        chance = self.mosaic_chance if step < self.mosaics_until else 0
        replaced = generator(self.seed, Stream.MOSAIC_CHOICE, step).random(self.batch_size) < chance
        return [
            (True, self._mosaic(step * self.batch_size + place)) if replaced[place] else (False, int(plain[place]))
            for place in range(self.batch_size)
        ]

    def _mosaic(self, position: int) -> int:
        cycle, within = divmod(position, self.mosaics)
        return int(_permutation(self.seed, Stream.MOSAIC_ORDER, cycle, self.mosaics)[within])
