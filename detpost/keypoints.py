"""Moving carried keypoints along with their boxes."""

from typing import TYPE_CHECKING

import numpy as np

from detpost.boxes import Array, working_type
from detpost.errors import UsageError
from detpost.settings import Settings

if TYPE_CHECKING:
    from detpost.images import Placement


def point_size(values: Array, settings: Settings) -> int:
    width = int(np.prod(values.shape[1:]))
    fitting = [size for size in (2, 3) if width % size == 0 and values.shape[2:] in ((), (size,))]
    if settings.keypoint_size in fitting:
        return settings.keypoint_size
    if len(fitting) != 1 or "keypoint_size" in settings.typed:
        raise UsageError(
            f"each box has {width} keypoint values. Give the --keypoint-size that divides them: "
            "2 for x and y, or 3 with visibility"
        )
    return fitting[0]


def moved(
    values: Array,
    settings: Settings,
    y_first: bool,
    priors: Array | None,
    placement: "Placement | None",
    images: Array,
) -> Array:
    """Keypoints decoded against their `priors` and mapped back, x before y. A third value stays as it is."""
    size = point_size(values, settings)
    points = values.astype(working_type(values.dtype)).reshape(
        len(values), int(np.prod(values.shape[1:])) // size, size
    )
    places = points[..., 1::-1] if y_first else points[..., :2]
    if priors is not None:
        places = places * priors[:, None, 4:6] * priors[:, None, 2:4] + priors[:, None, :2]
    points[..., :2] = places if placement is None else placement.to_original(places, images)
    return points.reshape(values.shape)
