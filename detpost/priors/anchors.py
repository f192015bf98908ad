"""Readying the priors that `--priors` names for decoding."""

import dataclasses
from typing import Any

import numpy as np

from detpost import presets
from detpost.boxes import FORMATS, Array, Encoding, to_center_size
from detpost.errors import DataError, UsageError
from detpost.io import arrays
from detpost.priors import grids
from detpost.priors.export import VARIANCE_COLUMNS
from detpost.priors.tiling import Layout
from detpost.rule import Anchors
from detpost.settings import Settings, resolve

ENCODINGS = {
    "center-size": Encoding.LOG_OFFSETS,
    "grid": Encoding.LOG_OFFSETS,
    "linear": Encoding.LINEAR_OFFSETS,
    "distance": Encoding.DISTANCES,
}
_BORROWED = ("input_size", "decode", "variances", "max_log_size")


def borrow_from_priors_preset(settings: Settings) -> Settings:
    """`--priors PRESET` brings that preset's grid, and its way of decoding unless another is stated."""
    if not isinstance(settings.priors, str) or not presets.is_preset(settings.priors):
        return settings
    other = resolve(Settings, {"preset": settings.priors})
    borrowed = {name: getattr(other, name) for name in _BORROWED if name not in settings.stated}
    return dataclasses.replace(settings, **borrowed, bundle=settings.bundle._replace(grid=other.bundle.grid))


def load(settings: Settings, rows: int, dtype: np.dtype[Any], y_first: bool) -> Anchors:
    """`y_first` says that the offsets, and so `--variances`, have y before x."""
    source, variances = settings.priors, None
    name = source if isinstance(source, str) else "priors"
    generated = name == "grid" or presets.is_preset(name)
    levels: Array | None
    if generated:
        if settings.bundle.grid is None:
            raise UsageError(f"--priors {name} names no grid. Name a model's preset, or a file from `detpost priors`")
        layout = Layout(grids.levels_of(settings.bundle.grid, settings.input_size, ""), "cxcywh")
        priors, levels = layout.boxes(), layout.levels()
    else:
        priors, variances, levels = _read(source, name, settings.prior_format)
    if len(priors) != rows:
        size = "x".join(map(str, settings.input_size or ()))
        raise DataError(
            f"there are {len(priors):,} priors{f' at {size}' * generated}, but {rows:,} boxes an image. "
            + grids.what_would_fit(rows, settings if generated else None)
        )
    if settings.top_k_per_level is not None and levels is None:
        raise UsageError(
            f"--top-k-per-level needs the priors' levels, which {name} lacks. "
            "Use a preset's priors or a table from `detpost priors`, or give --top-k-per-level none"
        )
    table = np.empty((rows, 8), dtype)
    table[:, :4] = priors
    if settings.plus_one:
        table[:, :4] += 0.5, 0.5, 1, 1
    if "variances" in settings.typed or variances is None:
        variances = np.array(settings.variances or grids.default_variances(settings.decode))[
            [1, 0, 3, 2] if y_first else slice(None)
        ]
    table[:, 4:] = variances
    return Anchors(table, levels)


def _read(source: Any, name: str, prior_format: str) -> tuple[Array, Array | None, Array | None]:
    """Centres and sizes, variances (x before y) and levels."""
    variances = levels = None
    if isinstance(source, str) and not arrays.is_array_file(source):
        priors, prior_format, variances, levels = _read_table(source)
    elif isinstance(source, str) and arrays.is_whole_archive(source):
        keys = arrays.keys_of(source)
        priors = arrays.load(f"{source}:{'priors' if 'priors' in keys else 'boxes'}")
        if "variances" in keys:
            variances = _rows_of_four(arrays.load(f"{source}:variances"), name)[:, FORMATS[prior_format][1]]
    else:
        priors = arrays.load(source, "--priors")
    priors = _rows_of_four(priors, name)
    if variances is not None and (len(variances) not in (1, len(priors)) or not (variances > 0).all()):
        raise DataError(f"{name}: the variances must be above 0, and four in all or four a prior. Fix the file")
    sized = to_center_size(priors, prior_format)
    if (bad := ~np.isfinite(sized).all(axis=1) | (sized[:, 2:] < 0).any(axis=1)).any():
        row = int(bad.argmax())
        raise DataError(
            f"{name}: prior {row} is ({', '.join(f'{value:g}' for value in priors[row])}), which is flipped or "
            f"not finite as {prior_format}. Give its format with --prior-format: cxcywh for centres and sizes, "
            "or cycxhw if y comes first, as in TensorFlow"
        )
    if FORMATS[prior_format][0] is not Encoding.CORNERS and looks_like_corners(priors[:, :2], priors[:, 2:]):
        raise DataError(f"{name}: every prior looks like two corners, not {prior_format}. Give --prior-format xyxy")
    return sized, variances, levels


def looks_like_corners(first: Array, second: Array) -> bool:
    """Over a whole grid, neither sizes nor offsets are all above their positions."""
    return first.size >= 200 and bool((second > first).all())


def _rows_of_four(values: Array, name: str) -> Array:
    if values.shape[-1:] != (4,) or values.dtype.kind not in "fiu":
        raise DataError(f"{name} is {values.dtype} {list(values.shape)}, but priors are numbers of shape [N, 4]")
    return values.reshape(-1, 4).astype(np.result_type(values.dtype, np.float32))


def _read_table(path: str) -> tuple[Array, str, Array | None, Array | None]:
    from detpost.io import arrow, readers
    from detpost.sources import names

    table = readers.read_whole(path)
    box = names.find_box(table.column_names, {}, None, path)
    lower = {names.normal(name): name for name in table.column_names}

    wanted = list(map(names.normal, VARIANCE_COLUMNS))

    def stacked(columns: Any) -> Array:
        return np.stack([arrow.numbers(table[name], f"{path}: column {name!r}") for name in columns], axis=1)

    # Priors are written as float32, which text does not record.
    priors = stacked(box.columns).astype(np.float32)
    variances = stacked(lower[name] for name in wanted) if lower.keys() >= set(wanted) else None
    levels = (
        np.unique(stacked([lower["level"]]).ravel(), return_inverse=True)[1].astype(np.int32)
        if "level" in lower
        else None
    )
    return priors, box.format, variances, levels
