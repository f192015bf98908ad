"""Priors as the arrays or columns of an output file."""

from collections.abc import Iterator

import numpy as np

from detpost.boxes import FORMATS, Array
from detpost.priors.grids import default_variances
from detpost.priors.tiling import Layout
from detpost.settings import PriorSettings
from detpost.sources.names import COLUMNS

VARIANCE_COLUMNS = ("variance_x", "variance_y", "variance_w", "variance_h")
_PIECE_ROWS = 2**18


def pieces(boxes: Array, layout: Layout, settings: PriorSettings, kind: str | None) -> Iterator[dict[str, Array]]:
    stated = settings.bundle.settings
    variances = np.array(settings.variances or default_variances(stated.get("decode", "center-size")), np.float32)
    own_order = FORMATS.get(stated.get("box_format", "xyxy"), FORMATS["xyxy"])[1]
    variances = variances[list(own_order)]  # x before y
    for start in range(0, len(boxes), _PIECE_ROWS):
        part = boxes[start : start + _PIECE_ROWS]
        if kind == "npy":
            yield {"boxes": part}
        elif kind == "npz":
            yield {
                "boxes": part,
                "variances": np.broadcast_to(variances[list(FORMATS[settings.prior_format][1])], part.shape),
            }
        else:
            columns = dict(
                zip(("level", "row", "column"), layout.cells(np.arange(start, start + len(part))), strict=True)
            )
            columns |= dict(zip(COLUMNS[settings.prior_format], part.T, strict=True))
            yield columns | {
                name: np.full(len(part), value) for name, value in zip(VARIANCE_COLUMNS, variances, strict=True)
            }
