"""Each system's shapes of one cell and its grid, in that system's own order and precision.

A generator takes the input size, each level's feature size (both width, height), and the other keys of a
preset's `[grid]` table. A key that is a list has an entry for each level.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from detpost import values
from detpost.boxes import Array
from detpost.priors.tiling import Axis, Level

Size = Sequence[int]
f32 = np.float32
_numbers = values.several(values.positive)


def _levels(maps: Sequence[Size], **lists: Any) -> Iterator[tuple[Any, ...]]:
    """Each level's feature size and its entry of every list. A list left out gives None."""
    for name, entries in lists.items():
        if entries is not None and (not isinstance(entries, list | tuple) or len(entries) != len(maps)):
            raise ValueError(f"{name} must be a list with an entry for each of the {len(maps)} levels")
    return zip(maps, *([None] * len(maps) if entries is None else entries for entries in lists.values()), strict=True)


def _pair(value: Any) -> tuple[float, ...]:
    """`WxH`, [w, h], or one number for both."""
    return values.several(values.number, 2, "x")([value, value] if isinstance(value, int | float) else value)


def _cells(count: int, offset: float, dtype: type[np.floating[Any]] = f32) -> Array:
    return np.asarray(np.arange(count, dtype=dtype) + dtype(offset))


def _prior_box_shapes(
    mins: Any, maxes: Any, given_ratios: Any, flip: bool, square_second: bool
) -> list[tuple[Any, Any]]:
    if len(maxes) not in (0, len(mins)):
        raise ValueError(f"there are {len(mins)} min sizes but {len(maxes)} max sizes; give one for each, or none")
    ratios = [f32(1)]
    for ratio in map(f32, _numbers(given_ratios or ())):
        if all(abs(ratio - known) >= 1e-6 for known in ratios):
            ratios += [ratio, 1 / ratio] if flip else [ratio]
    shapes = []
    for place, side in enumerate(mins):
        own = [(side * np.sqrt(ratio, dtype=side.dtype), side / np.sqrt(ratio, dtype=side.dtype)) for ratio in ratios]
        if len(maxes):
            if maxes[place] <= side:
                raise ValueError(f"max size {maxes[place]:g} must be above its min size, {side:g}")
            own.insert(1 if square_second else len(own), (np.sqrt(side * maxes[place]),) * 2)
        shapes += own
    return shapes


def paddle(
    size: Size,
    maps: Sequence[Size],
    min_sizes: Any,
    max_sizes: Any = None,
    aspect_ratios: Any = None,
    steps: Any = None,
    flip: bool = False,
    clip: bool = False,
    offset: float = 0.5,
    min_max_aspect_ratios_order: bool = False,
    _precision: type[np.floating[Any]] = f32,
) -> Iterator[Level]:
    lists = {"min_sizes": min_sizes, "max_sizes": max_sizes, "aspect_ratios": aspect_ratios, "steps": steps}
    for cells, mins, maxes, ratios, step in _levels(maps, **lists):
        mins, maxes = np.array(_numbers(mins), _precision), np.array(_numbers(maxes or ()), _precision)
        shapes = np.array(_prior_box_shapes(mins, maxes, ratios, flip, min_max_aspect_ratios_order), _precision)
        step = np.array(_pair(step or 0), f32)
        if (step < 0).any():
            raise ValueError("steps must not be negative")
        if not step.all():
            step = np.array(size, f32) / np.array(cells, f32)
        x, y = (Axis((_cells(cells[i], offset) * step[i]).astype(_precision), shapes[:, i], size[i]) for i in range(2))
        yield Level(x, y, clip=clip)


def caffe(
    size: Size, maps: Sequence[Size], min_sizes: Any, max_sizes: Any = None, flip: bool = True, **others: Any
) -> Iterator[Level]:
    """Paddle's rule with whole sizes, the larger square second, and corners worked out in double."""
    mins, maxes = (sizes and [list(map(int, _numbers(level))) for level in sizes] for sizes in (min_sizes, max_sizes))
    return paddle(size, maps, mins, maxes, flip=flip, min_max_aspect_ratios_order=True, _precision=np.float64, **others)


def mxnet(
    size: Size,
    maps: Sequence[Size],
    sizes: Any,
    aspect_ratios: Any,
    steps: Any = None,
    offset: Any = 0.5,
    clip: bool = False,
) -> Iterator[Level]:
    for cells, scales, ratios, step in _levels(maps, sizes=sizes, aspect_ratios=aspect_ratios, steps=steps):
        scales, roots = np.array(_numbers(scales), f32), np.sqrt(np.array(_numbers(ratios), f32))
        scale = np.concatenate([scales, np.full(len(roots) - 1, scales[0])])
        root = np.concatenate([np.full(len(scales), roots[0]), roots[1:]])
        shapes = (scale * cells[1] / cells[0] * root, scale / root)
        step = [
            f32(given) if given > 0 else 1 / f32(count) for given, count in zip(_pair(step or 0), cells, strict=True)
        ]
        x, y = (Axis(_cells(cells[i], _pair(offset)[i]) * step[i], shapes[i]) for i in range(2))
        yield Level(x, y, clip=clip)


def tvm(size: Size, maps: Sequence[Size], aspect_ratios: Any, **others: Any) -> Iterator[Level]:
    """MXNet's rule, with the first ratio taken as 1 whatever it is."""
    return mxnet(size, maps, aspect_ratios=[[1, *_numbers(ratios)[1:]] for ratios in aspect_ratios], **others)


def default_box(
    size: Size,
    maps: Sequence[Size],
    aspect_ratios: Any,
    scales: Any = None,
    min_ratio: float = 0.15,
    max_ratio: float = 0.9,
    steps: Any = None,
    clip: bool = True,
) -> Iterator[Level]:
    if scales is None and len(maps) > 1:
        scales = [*(min_ratio + (max_ratio - min_ratio) * k / (len(maps) - 1.0) for k in range(len(maps))), 1.0]
    scales = _numbers(scales or [min_ratio, max_ratio])
    if len(scales) != len(maps) + 1:
        raise ValueError(f"scales must have {len(maps) + 1} entries, one more than the levels")
    for k, (cells, ratios, step) in enumerate(_levels(maps, aspect_ratios=aspect_ratios, steps=steps)):
        scale = scales[k]
        pairs = [(scale, scale), (math.sqrt(scale * scales[k + 1]),) * 2]
        for root in map(math.sqrt, _numbers(ratios)):
            pairs += [(scale * root, scale / root), (scale / root, scale * root)]
        shapes = np.array(pairs, f32).clip(0, 1 if clip else None)
        spans = cells if step is None else [side / values.positive(step) for side in size]
        x, y = (Axis(_cells(cells[i], 0.5) / spans[i], shapes[:, i], factor=size[i]) for i in range(2))
        yield Level(x, y)


def anchor(size: Size, maps: Sequence[Size], sizes: Any, aspect_ratios: Any) -> Iterator[Level]:
    """Ratios are height over width here."""
    for cells, sides, ratios in _levels(maps, sizes=sizes, aspect_ratios=aspect_ratios):
        sides, roots = np.array(_numbers(sides), f32), np.sqrt(np.array(_numbers(ratios), f32))
        shapes = [2 * np.round(np.outer(factors, sides).ravel() / 2) for factors in (1 / roots, roots)]
        x, y = (Axis(_cells(cells[i], 0) * (size[i] // cells[i]), shapes[i]) for i in range(2))
        yield Level(x, y)


def mediapipe(
    size: Size,
    maps: Sequence[Size],
    min_scale: float,
    max_scale: float,
    aspect_ratios: Any,
    layers: Any = None,
    interpolated_scale_aspect_ratio: float = 1.0,
    reduce_boxes_in_lowest_layer: bool = False,
    fixed_anchor_size: bool = False,
    offset: float = 0.5,
    scale_by_short_side: bool = False,
) -> Iterator[Level]:
    """`layers` says how many of MediaPipe's layers share each level's stride."""
    counts = [values.count(count or 1) for _, count in _levels(maps, layers=layers)]
    total = sum(counts)
    scales = [min_scale + (max_scale - min_scale) * (k / (total - 1) if total > 1 else 0.5) for k in range(total)] + [
        1.0
    ]
    for level, cells in enumerate(maps):
        pairs = []
        for layer in range(sum(counts[:level]), sum(counts[: level + 1])):
            if layer == 0 and reduce_boxes_in_lowest_layer:
                pairs += [(0.1, 1.0), (scales[0], 2.0), (scales[0], 0.5)]
                continue
            pairs += [(scales[layer], ratio) for ratio in _numbers(aspect_ratios)]
            if interpolated_scale_aspect_ratio > 0:
                pairs.append((math.sqrt(scales[layer] * scales[layer + 1]), interpolated_scale_aspect_ratio))
        scale, ratio = np.array(pairs, f32).T
        shapes = [np.ones_like(scale)] * 2 if fixed_anchor_size else [scale * np.sqrt(ratio), scale / np.sqrt(ratio)]
        factors = [min(size) / side if scale_by_short_side else 1 for side in size]
        x, y = (Axis(_cells(cells[i], offset) / cells[i], shapes[i] * factors[i]) for i in range(2))
        yield Level(x, y, stored_as_corners=False)


def retinaface(size: Size, maps: Sequence[Size], sizes: Any, steps: Any = None, clip: bool = False) -> Iterator[Level]:
    """Squares. Without steps, the cells divide the image evenly, as in UltraFace."""
    for cells, sides, step in _levels(maps, sizes=sizes, steps=steps):
        step = _pair(step) if step else [side / count for side, count in zip(size, cells, strict=True)]
        x, y = (Axis(_cells(cells[i], 0.5, np.float64) * step[i], np.array(_numbers(sides)), size[i]) for i in range(2))
        yield Level(x, y, stored_as_corners=False, clip=clip)


def yolo(size: Size, maps: Sequence[Size], offset: float = 0.5, anchors: int = 1, steps: Any = None) -> Iterator[Level]:
    """Squares of one stride, in pixels, centred on the grid's points."""
    for cells, step in _levels(maps, steps=steps):
        step = _pair(step) if step else [side / count for side, count in zip(size, cells, strict=True)]
        x, y = (
            Axis(_cells(cells[i], offset) * step[i], np.full(values.count(anchors), step[i], f32)) for i in range(2)
        )
        yield Level(x, y, stored_as_corners=False)


GENERATORS: dict[str, Callable[..., Iterator[Level]]] = {
    "paddle": paddle,
    "caffe": caffe,
    "mxnet": mxnet,
    "tvm": tvm,
    "default-box": default_box,
    "anchor": anchor,
    "mediapipe": mediapipe,
    "retinaface": retinaface,
    "yolo": yolo,
}
