"""Seeded inputs that are hard for NMS: for its arithmetic, or for its spatial index."""

import numpy as np

from detpost.workloads import crowd, scene

THRESHOLDS = (0, 0.01, 0.2, 0.3, 1 / 3, 0.5, 0.7, 0.95, 1)


def lattice(random, count, dtype=np.float32):
    """Small whole coordinates give tied scores, empty boxes and IoUs exactly at the threshold."""
    corners = random.integers(-4, max(4, int(count**0.5)), (count, 2))
    boxes = np.hstack([corners, corners + random.integers(0, 7, (count, 2))])
    scale = random.choice([1, 0.1, 1e-21 if dtype == np.float32 else 1e-160, 1e18])
    return (boxes * scale).astype(dtype), (random.integers(-3, 12, count) / 8).astype(dtype)


def _around(centers, sizes):
    return np.hstack([centers - sizes / 2, centers + sizes / 2]).astype(np.float32)


def hard(name, count, seed=0):
    random = np.random.default_rng(seed)
    boxes, scores = scene(count, seed)
    side = 60 * (count / 8) ** 0.5
    if name == "identical":
        boxes[:] = (0, 0, 10, 10)
    elif name == "outliers":
        boxes[:: max(count // 10, 1)] *= 1e6
        boxes[1:6] = (-1e9, -1e9, 1e9, 1e9) * random.uniform(0.1, 1, (5, 4))
    elif name == "mixed sizes":
        boxes = _around(random.uniform(0, side, (count, 2)), 2000 ** random.random((count, 2)))
    elif name == "chain":
        boxes = (np.arange(count)[:, None] * (3, 0, 3, 0) + (0, 0, 10, 10)).astype(np.float32)
        scores = np.linspace(1, 0, count, dtype=np.float32)
    elif name == "crowd":
        boxes = crowd(count, seed)[0]
    elif name == "slivers":
        sizes = np.where(random.random((count, 1)) < 0.5, (side / 4, 1), (1, side / 4))
        boxes = _around(random.uniform(0, side, (count, 2)), sizes)
    elif name == "piles":
        boxes = (random.integers(0, 6, (count, 1)) * (6, 0, 6, 0) + (0, 0, 10, 10)).astype(np.float32)
        scores = np.sort(scores)[boxes[:, 0].argsort().argsort()]
    else:
        assert name == "clusters"
    return boxes, scores


HARD = ("clusters", "identical", "outliers", "mixed sizes", "chain", "crowd", "slivers", "piles")
