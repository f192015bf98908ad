"""Synthetic detections for `detpost bench` and the benchmarks."""

import numpy as np

from detpost.boxes import Array


def scene(count: int, seed: int = 0, spacing: float = 60) -> tuple[Array, Array]:
    """float32 corners and distinct scores: objects about 27 px wide, `spacing` apart, with about 8 boxes each."""
    random = np.random.default_rng(seed)
    objects = max(count // 8, 1)
    centers = random.uniform(0, spacing * objects**0.5, (objects, 2))
    sizes = 27 * np.exp(random.normal(0, 0.2, (objects, 2)))
    owner = random.integers(objects, size=count)
    size = sizes[owner] * (1 + random.normal(0, 0.07, (count, 2)))
    center = centers[owner] + sizes[owner] * random.normal(0, 0.07, (count, 2))
    scores = (random.permutation(count) + 1) / (count + 1)
    return np.hstack([center - size / 2, center + size / 2]).astype(np.float32), scores.astype(np.float32)
