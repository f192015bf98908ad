"""Reading carried keypoints as points."""

import numpy as np

from detpost.boxes import Array, working_type
from detpost.errors import UsageError
from detpost.settings import Settings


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


def decoded(values: Array, settings: Settings, y_first: bool, priors: Array | None) -> Array:
    """[boxes, points, 2 or 3] with x before y, as offsets from any `priors`. A third value stays as it is."""
    size = point_size(values, settings)
    points = values.astype(working_type(values.dtype)).reshape(
        len(values), int(np.prod(values.shape[1:])) // size, size
    )
    places = points[..., 1::-1] if y_first else points[..., :2]
    if priors is not None:
        places = places * priors[:, None, 4:6] * priors[:, None, 2:4] + priors[:, None, :2]
    points[..., :2] = places
    return points
