"""From a preset's `[grid]` table, or the flags of one level, to the levels of a grid."""

import math
from collections.abc import Sequence
from typing import Any

from detpost import presets, values
from detpost.errors import UsageError
from detpost.priors.generators import GENERATORS
from detpost.priors.tiling import Level, check_room
from detpost.settings import PriorSettings, Settings, declarations, flag, resolve

_PER_LEVEL = ("min_sizes", "max_sizes", "aspect_ratios", "steps")
_ONE_LEVEL = [name for name, declared in declarations(PriorSettings).items() if declared.section == "One level"]


def default_variances(decode: str) -> tuple[float, ...]:
    if decode == "linear":
        raise UsageError(
            "--decode linear needs --variances: four times 1 / scale, such as 0.0078125 for a scale of 128"
        )
    return (0.1, 0.1, 0.2, 0.2) if decode == "center-size" else (1, 1, 1, 1)


def levels_of(grid: dict[str, Any], size: Sequence[int] | None, where: str) -> list[Level]:
    if size is None:
        raise UsageError("priors need the size of the model's input. Give --input-size WxH")
    keys = dict(grid)
    try:
        generator = GENERATORS[keys.pop("generator", "")]
    except (KeyError, TypeError):
        raise UsageError(f"{where}the grid's `generator` must be one of {', '.join(GENERATORS)}") from None
    try:
        maps = _feature_sizes(keys, size)
        check_room(sum(width * height for width, height in maps))
        return list(generator(size, maps, **keys))
    except UsageError:
        raise
    except (ValueError, TypeError, IndexError) as error:
        cause = str(error).removeprefix(f"{generator.__name__}() ")
        raise UsageError(f"{where}cannot make the priors: {'expected ' * cause.startswith('a ')}{cause}") from None


def _feature_sizes(keys: dict[str, Any], size: Sequence[int]) -> list[tuple[int, ...]]:
    """Takes its own keys out of `keys`."""
    if "feature_sizes" in keys:
        maps = list(values.several(values.size)(keys.pop("feature_sizes")))
    else:
        strides = values.several(values.count)(keys.pop("strides", ()))
        maps = [tuple(math.ceil(side / stride) for side in size) for stride in strides]
    if not maps:
        raise ValueError("the grid needs `strides` or `feature_sizes`")
    for _ in range(values.limit(keys.pop("unpadded_levels", 0))):  # each a 3 x 3 convolution with no padding
        maps.append(tuple(side - 2 for side in maps[-1]))
        if min(maps[-1]) < 1:
            raise ValueError(f"{size[0]}x{size[1]} leaves the last level no cells; give a larger --input-size")
    return maps


def levels_for(settings: PriorSettings) -> list[Level]:
    grid = settings.bundle.grid
    if grid is not None:
        # These apply to every level alike, where the generator has them.
        shared = {name: getattr(settings, name) for name in _ONE_LEVEL if name in settings.stated}
        if clash := [name for name in shared if name in (*_PER_LEVEL, "feature_size")]:
            raise UsageError(
                f"{flag(clash[0])} describes one level, but {settings.preset} has its own levels. "
                f"Leave out one of them, or edit a copy from `detpost presets {settings.preset}`"
            )
        return levels_of(grid | shared, settings.input_size, f"{settings.preset}: ")
    if not settings.feature_size or not settings.min_sizes:
        start = f"{settings.preset} has no priors. " if settings.preset else ""
        raise UsageError(
            f"{start}Give a model's --preset, or one level by --input-size, --feature-size and --min-sizes"
        )
    grid = {name: getattr(settings, name) for name in _ONE_LEVEL}
    grid |= {name: [grid[name]] for name in _PER_LEVEL}
    return levels_of(
        {"generator": "paddle", "feature_sizes": [grid.pop("feature_size")], **grid}, settings.input_size, ""
    )


def row_count(settings: Settings, size: Sequence[int] | None) -> int:
    assert settings.bundle.grid is not None
    return sum(math.prod(level.shape) for level in levels_of(settings.bundle.grid, size, f"{settings.preset}: "))


def model_presets() -> list[Settings]:
    loaded = (resolve(Settings, {"preset": name}) for name in presets.names())
    return [settings for settings in loaded if not settings.bundle.operator]


def what_would_fit(rows: int, own: Settings | None) -> str:
    """A sentence on the presets, and the input sizes of preset `own`, that give so many rows."""
    fits = [
        f"--preset {other.preset}"
        for other in model_presets()
        if other.bundle.grid and row_count(other, other.input_size) == rows
    ]
    if own is not None and own.bundle.grid is not None:
        sizes = [(side, side) for side in range(32, 2049, 32)] + [
            (side, side * 3 // 4) for side in range(128, 2049, 32)
        ]
        sizes += [(640, side) for side in range(320, 640, 32)] + [(300, 300), (1280, 720), (1920, 1080)]
        for size in dict.fromkeys(sizes):
            try:
                if row_count(own, size) == rows:
                    fits.insert(0, f"--input-size {size[0]}x{size[1]}")
            except UsageError:  # too small for this model
                continue
    return (
        f"These would fit: {', '.join(fits)}"
        if fits
        else "No preset fits at a usual size; check --input-size and --priors"
    )
