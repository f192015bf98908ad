"""Fast, exact NMS and prior boxes for saved object-detector output."""

from typing import TYPE_CHECKING

from detpost.errors import DataError, DetpostError, EngineError, UsageError

if TYPE_CHECKING:
    from detpost.api import Detections, filter_table, nms, prior_boxes, suppress

__version__ = "0.1.0"
__all__ = [
    "DataError",
    "Detections",
    "DetpostError",
    "EngineError",
    "UsageError",
    "filter_table",
    "nms",
    "prior_boxes",
    "suppress",
]


def __getattr__(name: str) -> object:
    # Loaded on first use, so that `detpost --help` does not wait for NumPy.
    if name not in __all__:
        raise AttributeError(f"module 'detpost' has no attribute {name!r}")
    from detpost import api

    globals()[name] = getattr(api, name)
    return globals()[name]
