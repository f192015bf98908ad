"""The ways a box can be stored, and the working precision."""

from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class Encoding(IntEnum):
    CORNERS = 0
    CORNER_SIZE = 1
    CENTER_SIZE = 2
    LOG_OFFSETS = 3
    DISTANCES = 4
    LINEAR_OFFSETS = 5


class Flipped(IntEnum):
    ERROR = 0
    SORT = 1
    KEEP = 2


class Flag(IntEnum):
    """What the host found out about a candidate before NMS."""

    NONE = 0
    FLIPPED_ALLOWED = 1
    PAST_TOP_K = 2
    NOT_FINITE = 3
    FLIPPED = 4


_X_FIRST, _Y_FIRST = (0, 1, 2, 3), (1, 0, 3, 2)

# Each format's encoding, and the order of its values that puts x before y.
FORMATS = {
    "xyxy": (Encoding.CORNERS, _X_FIRST),
    "yxyx": (Encoding.CORNERS, _Y_FIRST),
    "xywh": (Encoding.CORNER_SIZE, _X_FIRST),
    "cxcywh": (Encoding.CENTER_SIZE, _X_FIRST),
    "cycxhw": (Encoding.CENTER_SIZE, _Y_FIRST),
    "xxyy": (Encoding.CORNERS, (0, 2, 1, 3)),
}

_KERNEL_TYPES = frozenset(map(np.dtype, ("float16", "float32", "float64", "int8", "uint8")))


def working_type(*stored: np.dtype[Any]) -> np.dtype[Any]:
    """float32 if it holds every value of these types, and otherwise float64."""
    for dtype in stored:
        if dtype.itemsize > (4 if dtype.kind == "f" else 2):
            return _FLOAT64
    return _FLOAT32


_FLOAT32, _FLOAT64 = np.dtype("float32"), np.dtype("float64")


def for_kernels(array: Array) -> Array:
    """The array itself if the kernels can read it, and otherwise a copy in its working type."""
    if array.dtype in _KERNEL_TYPES and array.flags.aligned:
        return array
    return array.astype(working_type(array.dtype))


def to_center_size(boxes: Array, box_format: str) -> Array:
    encoding, order = FORMATS[box_format]
    first, second = boxes[:, order[:2]], boxes[:, order[2:]]
    size = second - first if encoding is Encoding.CORNERS else second
    return np.hstack([first if encoding is Encoding.CENTER_SIZE else first + size / 2, size])


def from_corners(boxes: Array, box_format: str) -> Array:
    encoding, order = FORMATS[box_format]
    if encoding is Encoding.CENTER_SIZE:
        boxes = to_center_size(boxes, "xyxy")
    elif encoding is Encoding.CORNER_SIZE:
        boxes = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])
    return boxes if order is _X_FIRST else boxes[:, order]
