"""Laying out the levels that a generator describes: level by level, then row, column and shape."""

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from detpost import kernels
from detpost.boxes import FORMATS, Array, Encoding
from detpost.errors import UsageError

Tiler = Callable[[Array, Array, Array], None]
MOST_PRIORS = 2**30


class Axis(NamedTuple):
    """One direction of a level. The arrays' type is the precision in which the reference works."""

    centers: Array  # one a cell
    sizes: Array  # one a shape
    divisor: float = 1  # applied last, as is the factor
    factor: float = 1


class Level(NamedTuple):
    x: Axis
    y: Axis
    stored_as_corners: bool = True  # the reference's own form; others are derived from it in float32
    clip: bool = False  # clamp that form's values to 0..1

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.y.centers), len(self.x.centers), len(self.x.sizes)


def check_room(count: int) -> None:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 2**62
    if count > MOST_PRIORS or 16 * count > memory // 2:
        raise UsageError(
            f"the grid would have at least {count:,} priors ({16 * count / 1e9:,.0f} GB), too many for memory. "
            "Check --input-size and --feature-size"
        )


class Layout:
    """A box's x values depend only on its column and shape, and its y values on its row and shape."""

    def __init__(self, levels: Sequence[Level], box_format: str) -> None:
        self.shapes = [level.shape for level in levels]
        self.counts = [rows * columns * shapes for rows, columns, shapes in self.shapes]
        check_room(sum(self.counts))
        self._tables = [(_table(level, 0, box_format), _table(level, 1, box_format)) for level in levels]

    def boxes(self, tile: Tiler | None = None) -> Array:
        out = np.empty((sum(self.counts), 4), np.float32)
        start = 0
        for (across, down), count in zip(self._tables, self.counts, strict=True):
            (tile or kernels.active.tile)(across, down, out[start : start + count])
            start += count
        return out

    def levels(self) -> Array:
        return np.repeat(np.arange(len(self.counts), dtype=np.int32), self.counts)

    def cells(self, priors: Array) -> tuple[Array, Array, Array]:
        """The level, row and column of these priors."""
        starts = np.cumsum([0, *self.counts])
        levels = starts.searchsorted(priors, "right") - 1
        _, columns, shapes = np.array(self.shapes)[levels].T
        rows, columns = np.divmod((priors - starts[levels]) // shapes, columns)
        return levels.astype(np.int32), rows.astype(np.int32), columns.astype(np.int32)


def _table(level: Level, direction: int, box_format: str) -> Array:
    """float32 [cells, shapes, 4], with this direction's two values in their places and zero in the others."""
    axis = level.y if direction else level.x
    first, second = axis.centers[:, None], axis.sizes[None, :]
    if level.stored_as_corners:
        first, second = first - second / 2, first + second / 2
    first, second = ((values / axis.divisor * axis.factor).astype(np.float32) for values in (first, second))
    if level.clip:
        first, second = first.clip(0, 1), second.clip(0, 1)
    encoding, order = FORMATS[box_format]
    if not level.stored_as_corners and encoding is not Encoding.CENTER_SIZE:
        first, second = first - second / 2, first + second / 2 if encoding is Encoding.CORNERS else second
    elif level.stored_as_corners and encoding is not Encoding.CORNERS:
        second = second - first
        first = first + second / 2 if encoding is Encoding.CENTER_SIZE else first
    table = np.zeros((len(axis.centers), len(axis.sizes), 4), np.float32)
    table[..., order[direction]], table[..., order[direction + 2]] = first, second
    return table
