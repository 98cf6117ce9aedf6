"""The one rule by which pixels of any depth, with any fourth band, become 8-bit RGB."""

import numpy as np

CLIPPED_PERCENT = 0.1
WELL_EXPOSED_SHARE = 0.5
NO_DATA_AT_OR_BELOW = -9999  # GIS tools mark missing pixels with this, or with their type's lowest value
SAMPLED_VALUES = 2**20
MIN_FLAT_SHARE_OF_ALPHA = 0.5


def to_rgb_bytes(values: np.ndarray) -> np.ndarray:
    """From (height, width) or (height, width, 1 to 4 bands) of any numeric type."""
    values = np.atleast_3d(values)
    bands = 3 if values.shape[2] >= 3 else 1
    pixels = _to_bytes(values[..., :bands])
    if values.shape[2] > bands and _is_alpha(values[..., bands]):
        opacity = values[..., bands : bands + 1] / np.float32(_full_scale(values.dtype))
        pixels = (pixels * opacity + 255 * (1 - opacity)).round().astype(np.uint8)  # over white
    return np.ascontiguousarray(pixels if bands == 3 else pixels.repeat(3, 2))


def _to_bytes(values: np.ndarray) -> np.ndarray:
    if values.dtype == np.uint8:
        return values
    low, high = _range_to_show(values)
    levels = (np.nan_to_num(values.astype(np.float32), nan=low).clip(low, high) - low) * (255 / (high - low))
    return levels.round().astype(np.uint8)


def _range_to_show(values: np.ndarray) -> tuple[float, float]:
    """The type's own range for an ordinary photograph. For a sensor that uses little of it, the image's own.

    That leaves out dead and hot pixels, and those that mark missing data.
    """
    full = _full_scale(values.dtype)
    valid = values[np.isfinite(values) & (values > NO_DATA_AT_OR_BELOW)]
    if not valid.size:
        return 0, full
    sample = valid[:: 1 + 3 * (valid.size // (3 * SAMPLED_VALUES))]  # a step that meets every band
    signal = sample[(sample != 0) & (sample != full)]
    low, high = np.percentile(signal, [CLIPPED_PERCENT, 100 - CLIPPED_PERCENT]) if signal.size else (0, 0)
    if low == high:  # a flat ground, on which the few other pixels are all there is to see
        low, high = valid.min(), valid.max()
    if low >= 0 and high <= full and not 0 < high - low < WELL_EXPOSED_SHARE * full:
        return 0, full
    return float(low), float(high if high > low else low + 1)


def _full_scale(dtype: np.dtype) -> float:
    if dtype.kind == "f":
        return 1.0
    return 255.0 if dtype == np.uint8 else 65535.0


def _is_alpha(band: np.ndarray) -> bool:
    """Transparency is mostly all or nothing. Infrared or depth, saved in its place, is not."""
    is_opaque = band == _full_scale(band.dtype)
    if is_opaque.all() or not is_opaque.any() or band.max() > _full_scale(band.dtype):
        return False
    return bool((is_opaque | (band == 0)).mean() >= MIN_FLAT_SHARE_OF_ALPHA)
