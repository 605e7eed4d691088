"""The four kinds of noise of Table 2, for images from 0 to 1. Results are not clipped."""

from collections.abc import Callable
from functools import partial

import numpy as np

SHARE = 0.05
# The paper gives no amplitude for the block and the pixels.
AMPLITUDE = 0.5


def _everywhere(deviation: float, images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return images + deviation * rng.standard_normal(images.shape, np.float32)


def _block(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    def band(length: int) -> np.ndarray:
        side = round(length * SHARE**0.5)
        distance = np.arange(length) - rng.integers(length - side + 1, size=(len(images), 1, 1))
        return (distance >= 0) & (distance < side)

    rows, columns = map(band, images.shape[2:])
    return np.where(rows[..., None] & columns[:, :, None], _everywhere(AMPLITUDE, images, rng), images)


def _pixels(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    count, _, height, width = images.shape
    chosen = np.tile(np.arange(height * width) < round(SHARE * height * width), (count, 1))
    chosen = rng.permuted(chosen, axis=1).reshape(count, 1, height, width)
    return np.where(chosen, _everywhere(AMPLITUDE, images, rng), images)


NOISES: dict[str, Callable[[np.ndarray, np.random.Generator], np.ndarray]] = {
    "Noise 1": partial(_everywhere, 0.01),
    "Noise 2": partial(_everywhere, 0.1),
    "Noise 3": _block,
    "Noise 4": _pixels,
}
