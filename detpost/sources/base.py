"""What the pipeline needs of a source, and the steps that array and table sources share."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from detpost.boxes import Array
from detpost.engines.contract import NO_LIMIT, Engine
from detpost.errors import DataError, UsageError
from detpost.io import arrays, text
from detpost.io.writers import Piece
from detpost.labels import Labels, whole_numbers
from detpost.report import TALLY
from detpost.rule import Outcome
from detpost.settings import Settings

if TYPE_CHECKING:
    from detpost.images import Originals, Placement


class Result(NamedTuple):
    piece: Piece
    counts: dict[str, int]
    seconds: tuple[float, ...]  # as in Outcome
    share_done: float  # of the whole input, after this block


Task = Callable[[Engine], Result]


class Source(Protocol):
    blocks_ahead: int  # how many may be in work or waiting for the writer, within the memory bound
    runs_inline: bool  # without threads, each task only once the last one's result is written

    def tasks(self) -> Iterator[Task]:
        """At least one, in the order of the output."""


class Kept(NamedTuple):
    """A block's detections, in output order."""

    images: Array  # counted within the block
    rows: Array
    labels: Array
    positions: Array  # in the outcome's arrays
    counts: Array  # for each image


def arrange(outcome: Outcome, labels: Labels | None, order: str) -> Kept:
    counts = outcome.tallies[:, TALLY.index("kept")]
    images, positions = np.repeat(np.arange(len(counts)), counts), outcome.kept
    if order != "score":
        codes = outcome.labels[positions]
        positions = positions[
            np.lexsort((codes, images) if order == "class" else (codes, outcome.rows[positions], images))
        ]
    codes = outcome.labels[positions]
    values = codes.astype(np.int64) if labels is None or labels.values is None else labels.values[codes]
    return Kept(
        images,
        outcome.rows[positions],
        values.astype(np.int64, copy=False) if values.dtype.kind == "i" else values,
        positions,
        counts,
    )


def final_boxes(outcome: Outcome, kept: Kept, placement: "Placement | None") -> Array:
    """The kept boxes' corners, in the original images if those are known."""
    boxes = outcome.boxes.take(kept.positions, axis=0)
    return placement.to_original(boxes.reshape(-1, 2, 2), kept.images).reshape(-1, 4) if placement else boxes


def with_weights(settings: Settings, models: int) -> Settings:
    """For fusion, the settings with a weight for each of so many models."""
    if settings.weights is not None and len(settings.weights) != models:
        raise UsageError(
            f"--weights has {len(settings.weights)} values, but there are {models} models. Give one for each input"
        )
    return dataclasses.replace(settings, weights=settings.weights or (1.0,) * models)


def model_numbers(values: Array, settings: Settings, where: str) -> Array:
    numbers = whole_numbers(values, where, "model number")
    if ((numbers < 0) | (numbers >= len(settings.weights or ()))).any():
        raise DataError(
            f"{where}: models are numbered from 0, with one of --weights each. Give a weight for every model"
        )
    return numbers


def require_numbered_labels(kept: Kept) -> None:
    if kept.labels.dtype.kind not in "iu":
        raise UsageError("--emit indices and --emit padded need labels that are numbers. Use --emit detections")


def indices(kept: Kept, images: Array, index: Array) -> dict[str, Array]:
    """ONNX's `selected_indices`, column by column."""
    require_numbered_labels(kept)
    return {"image": images.astype(np.int64), "label": kept.labels.astype(np.int64), "index": index}


def originals(settings: Settings) -> "Originals | None":
    if settings.images is None and settings.clip_boxes in (None, "none"):
        return None
    from detpost.images import Originals

    return Originals(settings)


def per_image_counts(source: Any, flag: str) -> Array:
    """An array with a whole number from 0 up for each image."""
    counts = arrays.load(source, flag).reshape(-1)
    if counts.dtype.kind not in "fiu" or not ((counts >= 0) & (counts == np.round(counts))).all():
        raise DataError(f"{flag} must hold whole numbers from 0 up, one for each image. Fix the array")
    return np.minimum(counts.astype(np.float64), NO_LIMIT).astype(np.int64)


def image_limits(settings: Settings) -> Array | None:
    if isinstance(settings.max_per_image, int | None):
        return None
    return per_image_counts(settings.max_per_image, "--max-per-image")


def require_length(values: Array | None, images: int, flag: str, exactly: bool) -> None:
    if values is not None and (len(values) != images if exactly else len(values) < images):
        raise DataError(
            f"{flag} has {len(values):,} entries, but the input has {'at least ' * (not exactly)}{images:,} images. "
            "Give one for each image"
        )


def class_names(settings: Settings) -> Sequence[str]:
    source = settings.class_names
    return () if source is None else text.read_lines(source) if isinstance(source, str) else list(map(str, source))


def look_up(table: Sequence[Any], labels: Array, flag: str) -> Array:
    """The entry of each label, from a list with one for label 0, 1 and so on."""
    if labels.dtype.kind not in "iu":
        raise DataError(f"{flag} needs labels that are numbers, but these are text. Leave it out")
    if (outside := (labels < 0) | (labels >= len(table))).any():
        raise DataError(
            f"{flag} covers labels 0 to {len(table) - 1}, but there is a label {labels[outside][0]}. "
            "Give the model's own list"
        )
    found: Array = np.array(table, object if isinstance(table[0], str) else np.int64)[labels]
    return found
