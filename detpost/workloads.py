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


def crowd(count: int, seed: int = 0) -> tuple[Array, Array]:
    """Boxes of 10 to 200 px strewn over one 640 px image, so that each overlaps very many."""
    random = np.random.default_rng(seed)
    centers, sizes = random.uniform(0, 640, (count, 2)), random.uniform(10, 200, (count, 2))
    return np.hstack([centers - sizes / 2, centers + sizes / 2]).astype(np.float32), random.random(count, np.float32)


def batch(images: int, count: int, classes: int) -> dict[str, Array]:
    """Scenes in which nearby boxes share a class, as a detector's do."""
    boxes, scores = (np.stack(arrays) for arrays in zip(*(scene(count, seed) for seed in range(images)), strict=True))
    labels = (boxes[..., 0] // 120 * 7 + boxes[..., 1] // 120).astype(np.int64) % classes
    return {"boxes": boxes, "scores": scores, "labels": labels}


def built_in() -> dict[str, dict[str, Array]]:
    roles = ("boxes", "scores")
    return {
        "500 images": batch(500, 2000, 80),
        "one scene": dict(zip(roles, scene(1_000_000), strict=True)),
        "one crowd": dict(zip(roles, crowd(200_000), strict=True)),
    }
