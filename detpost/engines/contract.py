"""What every engine takes and gives."""

import functools
import math
from typing import NamedTuple, Protocol

from detpost.boxes import Array

# A verdict is one of these, or the position of a kept box that suppresses the candidate.
UNDECIDED = -1  # only inside an engine
KEPT = -2
SKIPPED = -3

NO_LIMIT = 2**40


class Variant(NamedTuple):
    """Departures from plain IoU against a fixed threshold."""

    ios: bool = False  # intersection over the smaller box
    plus_one: bool = False  # corners are pixels inside the box, so every length is 1 more
    eta: float = 1.0  # each kept box multiplies its group's threshold by this, while that is above 0.5


PLAIN = Variant()


class Batch(NamedTuple):
    """The candidates of some images, image by image and best first."""

    boxes: Array  # [K, 4] corners, float32 or float64
    groups: Array  # int32 [K]. Only boxes of one image and group meet; those of a negative group are skipped
    group_count: int  # above every group
    offsets: Array  # int64 [images + 1]
    threshold: float  # an IoU above it suppresses. At least 0, and exact in the boxes' type
    group_limit: int  # most kept boxes wanted from a group
    image_limits: Array  # int64, one for each image or one for all
    variant: Variant = PLAIN


class Engine(Protocol):
    name: str
    reason: str
    seconds: dict[str, float]  # parts of the suppression time that the engine tells apart

    def suppress(self, batch: Batch, best_suppressor: bool = False) -> Array:
        """An int32 verdict for each candidate; on request, the suppressor named is the best one.

        Limits let an engine stop early. Past them it may say SKIPPED or go on, so callers apply them.
        """


class Reach(NamedTuple):
    """Where and how large a box's suppressors can be, which is what makes a spatial index exact.

    Along either axis, an IoU above t needs lengths a and b within a factor t of each other, and centres
    closer than k * (a + b), where k = (1 - t) / (2 + 2t). An inset is the share of its length that a box
    loses at each end; two boxes can only suppress each other if what is left of them meets.
    """

    least_ratio: float  # of widths, of heights and of areas
    core_inset: float  # for treating both boxes alike
    center_inset: float  # for a kept box, when the candidate is cut to its centre
    kept_inset: float  # the cheaper of those two ways for a grid
    query_inset: float


def reach_of(batch: Batch) -> Reach:
    ios, plus_one, eta = batch.variant
    if ios or plus_one:
        return _reach(0)  # which only says that the boxes touch
    return _reach(batch.threshold if eta == 1 else min(batch.threshold, 0.5 * eta))


@functools.lru_cache(maxsize=64)
def _reach(threshold: float) -> Reach:
    sure = max(0.0, threshold * (1 - 1e-5) - 1e-9)  # allows for the rounding in a computed IoU
    core_inset = sure / (1 + sure)
    center_inset = 0.5 - (1 - sure) / (2 * sure) if sure else -math.inf
    for_grid = (core_inset, core_inset) if sure < 0.29 else (center_inset, 0.5)
    return Reach(sure, core_inset, center_inset, *for_grid)
