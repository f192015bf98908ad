"""Table input: chunks of images in, and their kept rows out, with every column as it was."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from detpost import labels as label_codes
from detpost.boxes import FORMATS, Array, for_kernels, from_corners
from detpost.engines.contract import Engine
from detpost.errors import DataError, UsageError
from detpost.io import arrow
from detpost.io.tables import TableInput
from detpost.io.writers import Piece
from detpost.labels import Labels
from detpost.report import count_block
from detpost.rule import MOST_SCORES_IN_IMAGE, Block, Outcome, Rule
from detpost.settings import Settings, flag
from detpost.sources import base, grouping, roles
from detpost.sources.base import Kept, Result, Task
from detpost.sources.grouping import Chunk

if TYPE_CHECKING:
    from detpost.images import Placement

_ARRAYS_ONLY = ("priors", "valid_count", "dequantize")


class TableSource:
    results_are_small = False

    def __init__(self, source: TableInput, settings: Settings, coco: bool = False) -> None:
        for name in _ARRAYS_ONLY:
            if getattr(settings, name) is not None:
                raise UsageError(
                    f"{flag(name)} is for arrays of raw output, and {source.name} is a table. Give {flag(name)} none"
                )
        if settings.emit == "padded" or settings.activation == "softmax":
            option = "--emit padded" if settings.emit == "padded" else "--activation softmax"
            raise UsageError(f"{option} is for arrays, and {source.name} is a table. Choose another")
        self._source, self._settings = source, settings
        self._roles = roles.find(source, settings)
        self._names, self._limits = base.class_names(settings), base.image_limits(settings)
        self._rule = Rule(settings, FORMATS[self._roles.box.format][0], class_names=self._names)
        self._originals = base.originals(settings)
        self._coco = None
        if coco:
            from detpost.coco import CocoResults

            if (len(self._roles.keys) != 1 and settings.images is None) or self._roles.label is None:
                raise UsageError(
                    "COCO results need one image id column and a label. Give --group-by COL and --column label=COL"
                )
            self._coco = CocoResults(settings, None, from_arrays=False)
        if settings.images is not None and len(self._roles.keys) > 1:
            raise UsageError("--images matches one id or file name an image. Give one --group-by column")
        self.is_brief = source.rows is not None and source.rows <= 2**15

    def tasks(self) -> Iterator[Task]:
        images = rows = 0
        for chunk in grouping.chunks(self._source, self._roles.keys):
            rows += chunk.table.num_rows
            base.require_length(self._limits, images + len(chunk.starts), "--max-per-image", exactly=False)
            yield partial(self._run, chunk, images, rows / self._source.rows if self._source.rows else 0.0)
            images += len(chunk.starts)
        base.require_length(self._limits, images, "--max-per-image", exactly=True)

    def _run(self, chunk: Chunk, first_image: int, share_done: float, engine: Engine) -> Result:
        table, where, found = chunk.table, self._source.name, self._roles
        if table.num_rows >= MOST_SCORES_IN_IMAGE:
            raise DataError(f"{where}: an image may have at most {MOST_SCORES_IN_IMAGE:,} rows. Split it into tiles")
        table = table.combine_chunks()
        spans = np.zeros((len(chunk.starts), 3), np.int64)
        spans[:, 1], spans[:, 2] = chunk.starts, np.append(chunk.starts[1:], table.num_rows)[: len(spans)]

        def numbers(name: str) -> Array:
            return for_kernels(arrow.numbers(table[name], f"{where}: column {name!r}"))

        def locate(image: int, row: int) -> str:
            key = "/".join(str(table[name][row].as_py()) for name in found.keys)
            return f"{self._source.describe(int(chunk.places_of(np.array([row]))[0]))}{f', image {key}' * bool(found.keys)}"

        placement = self._originals.by_key(self._ids(table, chunk).tolist()) if self._originals else None
        block = Block(
            tuple(map(numbers, found.box.columns)),
            numbers(found.score),
            spans,
            locate,
            None if found.label is None else _labels(table[found.label], f"{where}: column {found.label!r}", locate),
            None,
            None if self._limits is None else self._limits[first_image : first_image + len(spans)],
            placement.bounds() if placement and self._settings.clip_boxes == "before" else None,
        )
        outcome = self._rule.apply(block, engine)
        kept = base.arrange(outcome, block.labels, self._settings.order)
        piece = self._emit(table, chunk, first_image, outcome, kept, placement)
        return Result(piece, count_block(outcome.tallies, table.num_rows), outcome.seconds, share_done)

    def _ids(self, table: pa.Table, chunk: Chunk) -> Array:
        if not self._roles.keys:
            return np.full(len(chunk.starts), self._source.name, object)
        heads = arrow.plain(table[self._roles.keys[0]]).take(arrow.from_numpy(chunk.starts))
        return (
            arrow.numbers(heads)
            if arrow.is_number(heads.type)
            else np.array(heads.cast(pa.string()).to_pylist(), object)
        )

    def _emit(
        self,
        table: pa.Table,
        chunk: Chunk,
        first_image: int,
        outcome: Outcome,
        kept: Kept,
        placement: "Placement | None",
    ) -> Piece:
        found, index = self._roles, chunk.places_of(kept.rows)
        if self._settings.emit == "indices":
            return base.indices(kept, kept.images + first_image, index)
        changed: dict[str, Array] = {}
        if self._coco or placement or self._settings.flipped == "sort":
            boxes = outcome.boxes.take(kept.positions, axis=0)
            if placement:
                boxes = placement.to_original(boxes.reshape(-1, 2, 2), kept.images).reshape(-1, 4)
            if self._coco:
                ids = self._ids(table, chunk) if placement is None or placement.ids is None else placement.ids
                columns = self._coco.columns(ids, kept.images, kept.labels, boxes, outcome.scores[kept.positions])
                if not placement and found.box.format == "xywh":  # as they were, with no rounding through corners
                    columns["bbox"] = np.stack(
                        [arrow.numbers(table[name])[kept.rows] for name in found.box.columns], axis=1
                    )
                return columns
            if placement or found.box.format == "xyxy":
                changed = dict(zip(found.box.columns, from_corners(boxes, found.box.format).T, strict=True))
            if not placement:  # sorting only swaps values, so their types stay
                changed = {
                    name: values.astype(arrow.numbers(table[name][:0]).dtype) for name, values in changed.items()
                }
        if self._settings.activation != "none":
            changed[found.score] = outcome.scores[kept.positions]
        if "index" not in table.column_names:
            changed["index"] = index
        if self._names and "name" not in table.column_names:
            changed["name"] = base.look_up(self._names, kept.labels, "--class-names")
        rows = arrow.take(table, kept.rows)
        for name, values in changed.items():
            column, place = arrow.from_numpy(values), rows.schema.get_field_index(name)
            rows = rows.append_column(name, column) if place < 0 else rows.set_column(place, name, column)
        # pandas' note on its index would describe rows that are gone.
        return rows.replace_schema_metadata(
            {k: v for k, v in (rows.schema.metadata or {}).items() if k != b"pandas"} or None
        )


def _labels(stored: pa.ChunkedArray, where: str, locate: Callable[[int, int], str]) -> Labels:
    column = arrow.plain(stored)
    if column.null_count:
        raise DataError(
            f"{locate(0, arrow.first_null(column))}: the label is missing. Fill it in, or give --column label=none"
        )
    if not arrow.is_text(column.type):
        return label_codes.encode(arrow.numbers(column, where), where, negative_is_padding=False)
    codes, distinct = arrow.codes(column)
    order = arrow.numbers(pc.sort_indices(distinct))
    values = np.array(distinct.to_pylist() or [""], object)
    return Labels(order.argsort().astype(np.int32)[codes], len(values), values[order] if len(order) else values)
