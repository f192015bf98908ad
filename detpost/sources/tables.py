"""Table input: chunks of images in, and their kept rows out, with every column as it was."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from detpost import keypoints, methods
from detpost import labels as label_codes
from detpost.boxes import FORMATS, Array, for_kernels, from_corners, working_type
from detpost.engines.contract import Engine
from detpost.errors import DataError, UsageError
from detpost.io import arrow, schemas
from detpost.io.tables import MemoryInput, TableInput
from detpost.io.writers import Piece
from detpost.labels import Labels
from detpost.report import count_block
from detpost.rule import MOST_SCORES_IN_IMAGE, Block, Outcome, Rule
from detpost.settings import Settings, flag
from detpost.sources import base, grouping, nested, roles
from detpost.sources.base import Kept, Result, Task
from detpost.sources.grouping import Chunk

if TYPE_CHECKING:
    from detpost.images import Placement

_ARRAYS_ONLY = ("priors", "valid_count", "dequantize")
_USUAL_COLUMNS = pa.schema(
    [
        ("image", pa.int64()),
        ("label", pa.int64()),
        *((name, pa.float64()) for name in ("score", "x1", "y1", "x2", "y2")),
    ]
)


class TableSource:
    blocks_ahead = 6  # one thread reads, and keeps no more than this busy

    def __init__(self, source: TableInput, settings: Settings, to: str | None = None) -> None:
        """`to` is the output's format."""
        for name in _ARRAYS_ONLY:
            if getattr(settings, name) is not None:
                raise UsageError(
                    f"{flag(name)} is for arrays of raw output, and {source.name} is a table. Give {flag(name)} none"
                )
        if settings.emit == "padded" or settings.activation == "softmax":
            option = "--emit padded" if settings.emit == "padded" else "--activation softmax"
            raise UsageError(f"{option} is for arrays, and {source.name} is a table. Choose another")
        if schemas.is_blank(source.schema):  # JSON with no boxes, which still gives the usual columns
            source = MemoryInput(arrow.empty_table(_USUAL_COLUMNS), source.name)
            settings = dataclasses.replace(settings, column=None, group_by=("image",))
        self._source = source = nested.flattened(source, settings)
        self._roles = found = roles.find(source, settings)
        if settings.method == "wbf":
            files = len(set(source.model_of_file.values()))
            if not found.keys and len(source.model_of_file) > files:
                raise UsageError("fusing several files a model needs an image key in them. Give --group-by COL")
            models = max(files, 1) if found.model is None else len(settings.weights or [1])
            settings = dataclasses.replace(base.with_weights(settings, models), files="together")
        self._settings, self._to = settings, to
        self._keys = self._image_keys()
        self._names, self._limits = base.class_names(settings), base.image_limits(settings)
        self._rule = Rule(settings, FORMATS[found.box.format][0], class_names=self._names)
        self._originals = base.originals(settings)
        self._coco = None
        if to == "coco":
            from detpost.coco import CocoResults

            if (len(found.keys) != 1 and settings.images is None) or found.label is None:
                raise UsageError(
                    "COCO results need one image id column and a label. Give --group-by COL and --column label=COL"
                )
            self._coco = CocoResults(settings, None, from_arrays=False)
        if settings.images is not None and len(found.keys) > 1:
            raise UsageError("--images matches one id or file name an image. Give one --group-by column")
        # A live input's results must not wait behind blocks that have yet to come.
        self.runs_inline = source.is_live or (source.rows is not None and source.rows <= 2**15)

    def _image_keys(self) -> list[str]:
        source, keys = self._source, self._roles.keys
        if source.file_column is None or source.file_column in keys or self._settings.files == "together":
            return keys
        apart = [source.file_column, *keys]
        if (
            keys
            and not self._settings.files
            and grouping.count_images(source, keys) < grouping.count_images(source, apart)
        ):
            raise UsageError(
                f"{source.name}: the same {','.join(keys)} occurs in several files. "
                "Give --files together if it is the same image, or --files apart if not"
            )
        return apart

    def tasks(self) -> Iterator[Task]:
        source, images, rows = self._source, 0, 0
        for doubt in () if source.is_live else self._roles.doubts:
            for table in source.batches(list(doubt.columns)):
                doubt.see(table)
                if not doubt.columns:
                    break
        if self._settings.grouped:
            chunks = grouping.grouped_chunks(source, map(self._watched, source.batches()), self._keys)
        else:
            chunks = grouping.chunks(source, self._keys)
        for chunk in chunks:
            rows += chunk.table.num_rows
            base.require_length(self._limits, images + len(chunk.starts), "--max-per-image", exactly=False)
            yield partial(self._run, chunk, images, rows / source.rows if source.rows else 0.0)
            images += len(chunk.starts)
        base.require_length(self._limits, images, "--max-per-image", exactly=True)

    def _watched(self, table: pa.Table) -> pa.Table:
        """A live input is checked as it comes. Its first boxes and scores may be whole only by chance."""
        if not self._source.is_live:
            return table
        for doubt in self._roles.doubts:
            doubt.see(table)
        measured = (*self._roles.box.columns, self._roles.score)
        fields = [
            field.with_type(_fractional(field.type)) if field.name in measured else field for field in table.schema
        ]
        return table.cast(pa.schema(fields)) if self._source.types_are_guessed else table

    def _run(self, chunk: Chunk, first_image: int, share_done: float, engine: Engine) -> Result:
        table, where, found = chunk.table, self._source.name, self._roles
        if table.num_rows >= MOST_SCORES_IN_IMAGE:
            raise DataError(f"{where}: an image may have at most {MOST_SCORES_IN_IMAGE:,} rows. Split it into tiles")
        table = table.combine_chunks()
        spans = np.zeros((len(chunk.starts), 3), np.int64)
        spans[:, 1], spans[:, 2] = chunk.starts, np.append(chunk.starts[1:], table.num_rows)[: len(spans)]

        scores = np.zeros(table.num_rows, np.float32)
        if found.score is not None:
            scores = arrow.numbers(table[found.score], f"{where}: column {found.score!r}")

        def locate(image: int, row: int) -> str:
            place = self._source.describe(int(chunk.places_of(np.array([row]))[0]))
            key = "/".join(str(table[name][row].as_py()) for name in found.keys)
            return f"{place}, image {key}" if found.keys else place

        labels = None if found.label is None else arrow.plain(table[found.label])
        if labels is not None and labels.null_count and self._settings.invalid == "drop":
            scores = np.where(arrow.numbers(labels.is_null()), np.nan, scores.astype(working_type(scores.dtype)))
            labels = labels.fill_null(labels.drop_null()[0]) if labels.null_count < len(labels) else None
        placement = self._originals.by_key(self._ids(table, chunk).tolist()) if self._originals else None
        sides = found.box.read(table, partial(locate, 0))
        sides += [arrow.numbers(table[name], f"{where}: column {name!r}") for name in found.offsets]
        block = Block(
            tuple(map(for_kernels, sides)),
            scores,
            spans,
            locate,
            None if labels is None else _labels(labels, f"{where}: column {found.label!r}", locate),
            None,
            None if self._limits is None else self._limits[first_image : first_image + len(spans)],
            placement.bounds() if placement and self._settings.clip_boxes == "before" else None,
            self._models(table) if self._settings.method == "wbf" else None,
        )
        outcome = self._rule.apply(block, engine)
        kept = base.arrange(outcome, block.labels, self._settings.order)
        piece = self._emit(table, chunk, first_image, outcome, kept, placement)
        return Result(piece, count_block(outcome.tallies, table.num_rows), outcome.seconds, share_done)

    def _models(self, table: pa.Table) -> Array:
        source, column = self._source, self._roles.model
        if column is not None:
            where = f"{source.name}: column {column!r}"
            return base.model_numbers(arrow.numbers(table[column], where), self._settings, where)
        if source.file_column is None:
            return np.zeros(table.num_rows, np.intp)
        codes, files = arrow.codes(table[source.file_column])
        models: Array = np.array([source.model_of_file[file] for file in files.to_pylist()], np.intp)[codes]
        return models

    def _ids(self, table: pa.Table, chunk: Chunk) -> Array:
        if not self._keys:
            return np.full(len(chunk.starts), self._source.name, object)
        heads = arrow.plain(table[self._keys[-1]]).take(arrow.from_numpy(chunk.starts))
        return (
            arrow.numbers(heads)
            if arrow.is_number(heads.type)
            else np.array(heads.cast(pa.string()).to_pylist(), object)
        )

    def _moved_keypoints(
        self, table: pa.Table, outcome: Outcome, kept: Kept, placement: "Placement | None"
    ) -> dict[str, pa.Array]:
        name = next((name for name in table.column_names if name.lower() in keypoints.NAMES), None)
        if name is None or (self._settings.method == "union" and not placement and not self._roles.offsets):
            return {}
        where, column = f"{self._source.name}: column {name!r}", arrow.plain(table[name])
        lengths = arrow.list_lengths(column) if arrow.is_list(column.type) else None
        if lengths is None or (lengths != lengths[:1]).any() or pa.types.is_nested(column.type.value_type):
            raise DataError(
                f"{where} must hold equally long lists of numbers, to move with the boxes. Flatten or rename it"
            )
        values = arrow.numbers(column.flatten(), where).reshape(len(column), int(lengths.max(initial=0)))

        def points_of(positions: Array, images: Array) -> Array:
            rows = outcome.rows[positions]
            points = keypoints.decoded(values[rows].astype(np.float64), self._settings, False, None)
            for axis, offset in enumerate(self._roles.offsets):
                points[..., axis] += arrow.numbers(table[offset])[rows, None]
            return points

        moved = keypoints.following_boxes(points_of, self._settings, outcome, kept, placement)
        return {name: arrow.from_numpy(moved.reshape(len(moved), values.shape[1]))} if values.size else {}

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
        rows, box, changed = arrow.take(table, kept.rows), found.box, dict[str, pa.Array]()
        rescores = self._settings.activation != "none" or self._settings.method in (*methods.SOFT, "wbf")
        moves = bool(placement or found.offsets or outcome.merges)
        scores = outcome.scores[kept.positions] if self._coco or rescores else None
        if moves:
            changed |= self._moved_keypoints(table, outcome, kept, placement)
        if self._coco or moves or (self._settings.flipped == "sort" and box.format == "xyxy"):
            boxes = outcome.boxes.take(kept.positions, axis=0)
            if placement:
                boxes = placement.to_original(boxes.reshape(-1, 2, 2), kept.images).reshape(-1, 4)
            if self._coco and scores is not None:
                ids = self._ids(table, chunk) if placement is None or placement.ids is None else placement.ids
                columns = self._coco.columns(ids, kept.images, kept.labels, boxes, scores)
                if not moves and box.format == "xywh":  # as they were, with no rounding through corners
                    columns["bbox"] = np.stack(box.read(rows), axis=1)
                results, used = arrow.to_table(columns), {*box.columns, found.score, found.label, *found.keys, *columns}
                for name, column in (changed | dict(zip(rows.column_names, rows.columns, strict=True))).items():
                    results = results if name in used else results.append_column(name, changed.get(name, column))
                return results
            sides = list(from_corners(boxes, box.format).T)
            if not moves:  # sorting only swaps values, so their types stay
                sides = [new.astype(old.dtype) for new, old in zip(sides, box.read(table), strict=True)]
            changed |= box.rewritten(rows, sides)
        if scores is not None and found.score is not None:
            changed[found.score] = arrow.from_numpy(scores)
        if outcome.merges:
            changed["merged"] = arrow.from_numpy(outcome.merges.sums(None, kept.positions))
        if "index" not in table.column_names:
            changed["index"] = arrow.from_numpy(index)
        if self._names and "name" not in table.column_names:
            changed["name"] = arrow.from_numpy(base.look_up(self._names, kept.labels, "--class-names"))
        for name, column in changed.items():
            place = rows.schema.get_field_index(name)
            rows = rows.append_column(name, column) if place < 0 else rows.set_column(place, name, column)
        # pandas' note on its index would describe rows that are gone.
        notes = {key: value for key, value in (rows.schema.metadata or {}).items() if key != b"pandas"}
        rows = rows.replace_schema_metadata(notes or None)
        return box.flattened(rows) if self._to in ("csv", "terminal") else rows


def _fractional(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_fractional(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_fractional(kind.value_type))
    return pa.float64() if pa.types.is_integer(kind) else kind


def _labels(column: pa.Array, where: str, locate: Callable[[int, int], str]) -> Labels:
    if column.null_count:
        raise DataError(
            f"{locate(0, arrow.first_null(column))}: the label is missing. Fill it in, "
            "or skip such rows with --invalid drop"
        )
    if not arrow.is_text(column.type):
        return label_codes.encode(arrow.numbers(column, where), where, negative_is_padding=False)
    codes, distinct = arrow.codes(column)
    merged, distinct = arrow.codes(pc.utf8_trim_whitespace(distinct))  # a space after a comma makes no new class
    codes = merged[codes]
    order = arrow.numbers(pc.sort_indices(distinct))
    values = np.array(distinct.to_pylist() or [""], object)
    return Labels(order.argsort().astype(np.int32)[codes], len(values), values[order] if len(order) else values)
