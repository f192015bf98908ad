"""Table input: chunks of whole images, as blocks for the rule."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from detpost import labels as label_codes
from detpost.boxes import FORMATS, Array, for_kernels, working_type
from detpost.engines.contract import Engine
from detpost.errors import DataError, UsageError
from detpost.io import arrow, schemas
from detpost.io.tables import MemoryInput, TableInput
from detpost.labels import Labels
from detpost.report import count_block
from detpost.rule import MOST_SCORES_IN_IMAGE, Block, Rule
from detpost.settings import Settings, flag
from detpost.sources import base, grouping, names, nested, roles
from detpost.sources.base import Result, Task
from detpost.sources.grouping import Chunk
from detpost.sources.table_rows import TableRows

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
        if _has_no_detections(source.schema, settings):  # which still gives the usual columns
            source = MemoryInput(arrow.empty_table(_USUAL_COLUMNS), source.name)
            settings = dataclasses.replace(settings, column=None, group_by=("image",))
        self._source = source = nested.flattened(source, settings)
        self._roles = found = roles.find(source, settings)
        if settings.method == "wbf":
            settings = _for_fusion(source, found, settings)
        self._settings = settings
        self._keys = self._image_keys()
        self._check_tiles()
        class_names, self._limits = base.class_names(settings), base.image_limits(settings)
        self._rule = Rule(settings, FORMATS[found.box.format][0], class_names=class_names)
        self._originals = base.originals(settings)
        self._rows = TableRows(found, settings, class_names, source.name, to)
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

    def _check_tiles(self) -> None:
        """Tiles that each count as an image of their own would never be merged."""
        source, keys, offsets = self._source, self._keys, list(self._roles.offsets)
        if not (offsets and keys) or source.is_live or self._settings.stated & {"group_by", "files"}:
            return
        tiles = grouping.count_images(source, [*keys, *offsets])
        if grouping.count_images(source, keys) == tiles and grouping.count_images(source, offsets) > 1:
            raise UsageError(
                f"{source.name}: each {','.join(keys)} has just one tile, so nothing would merge across tiles. "
                "Name the "
                "scene with --group-by COL, or give --group-by none --files together if it is all one"
            )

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
            field.with_type(schemas.retyped(field.type, pa.types.is_integer, pa.float64()))
            if field.name in measured
            else field
            for field in table.schema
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
        ids = self._ids(table, chunk)
        placement = self._originals.by_key(ids.tolist()) if self._originals else None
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
        if self._settings.emit == "indices":
            piece = base.indices(kept, kept.images + first_image, chunk.places_of(kept.rows))
        else:
            piece = self._rows.of(table, outcome, kept, chunk.places_of(kept.rows), ids, placement)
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
        if arrow.is_number(heads.type):
            return arrow.numbers(heads)
        return np.array(list(map(str, heads.to_pylist())), object)


def _for_fusion(source: TableInput, found: roles.Roles, settings: Settings) -> Settings:
    inputs = max(len(set(source.model_of_file.values())), 1)
    if "model" not in (settings.column or {}) and (usual := names.having("model", source.schema.names)):
        raise UsageError(
            f"{source.name} has a column {usual[0]!r}. Give --column model={usual[0]} if it numbers the models, "
            "or --column model=none"
        )
    if source.file_column in found.keys or (not found.keys and len(source.model_of_file) > inputs):
        raise UsageError("fusing several files a model needs a column in them that names the image. Add one")
    if found.label in source.mixed_columns:
        raise DataError(
            f"{source.name}: {found.label!r} holds numbers for one model and text for another. Make them alike"
        )
    if found.model is not None and settings.weights is None:
        raise UsageError("--column model needs --weights, one for each model, since a model may have found nothing")
    models = inputs if found.model is None else len(settings.weights or ())
    return dataclasses.replace(
        base.with_weights(settings, models), files="together", stated=settings.stated | {"files"}
    )


def _has_no_detections(schema: pa.Schema, settings: Settings) -> bool:
    """JSON with no records, or only empty lists, has no columns to find roles among."""
    filled = [field.name for field in schema if "null" not in str(field.type)]
    named = set(map(names.normal, (settings.column or {}).values()))
    return schemas.is_blank(schema) and not any(
        names.role_of(name) in ("score", "box") or names.normal(name) in named for name in filled
    )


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
