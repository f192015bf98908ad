"""Array input: blocks of images in, and detections, indices or padded rows out."""

import dataclasses
from collections.abc import Iterator
from functools import cache, partial
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from detpost import keypoints
from detpost import labels as label_codes
from detpost.boxes import Array, for_kernels, working_type
from detpost.engines.contract import NO_LIMIT, Engine
from detpost.errors import DataError, UsageError
from detpost.io import arrays
from detpost.report import count_block
from detpost.rule import Block, Outcome, Rule, quantization
from detpost.settings import Settings
from detpost.sources import base, checks, dumps
from detpost.sources.base import Kept, Result, Task
from detpost.sources.files import DumpFile
from detpost.sources.layout import Dump

if TYPE_CHECKING:
    from detpost.images import Placement

_MOST_PADDED_ROWS = 2**27


@dataclasses.dataclass(eq=False, repr=False)
class _Opened:
    """A dump that is ready for the rule."""

    dump: Dump
    source: str
    spans: Array
    ids: Array  # what the output calls each image
    first_image: int  # counted over all dumps
    placement: "Placement | None"


class ArraySource:
    def __init__(self, files: list[DumpFile], settings: Settings, threads: int, coco: bool = False) -> None:
        if settings.method == "wbf" and (files[1:] or settings.weights is None or files[0].open().models is None):
            settings = base.with_weights(settings, len(files))
            files = [DumpFile(files[0].source, cache(partial(dumps.side_by_side, files, settings)))]
        self._files, self._settings, self._threads = files, settings, threads
        self._names, self._limits = base.class_names(settings), base.image_limits(settings)
        self._valid = (
            None if settings.valid_count is None else base.per_image_counts(settings.valid_count, "--valid-count")
        )
        self._originals, self._coco = base.originals(settings), None
        # An empty array, as `numpy.array([])` makes it, says nothing of the others' types and classes.
        self._first_number, first = next(
            ((number, dump) for number, file in enumerate(files) if (dump := file.open()).scores.shape[1]), None
        ) or (0, files[0].open())
        self._first = first
        if self._names and first.classes is not None and len(self._names) < first.classes - (settings.background == -1):
            raise DataError(
                f"--class-names has {len(self._names)} names, but the scores have {first.classes} classes. "
                "Give the model's own list"
            )
        if coco:
            from detpost.coco import CocoResults

            self._coco = CocoResults(settings, first.classes, from_arrays=True)
        self._files_are_images = files[0].image_id is not None and len(first.scores) == 1 and first.image_ids is None
        self._rules: dict[int, Rule] = {}
        limit = self._rule_for(first).image_limit if self._limits is None else int(self._limits.max(initial=0))
        self._limited = limit <= 4096
        self._padded_length = self._pad_to(limit) if settings.emit == "padded" else 0
        # Small results can pile up while the writer is still loading pyarrow.
        small_results = self._limited and first.classes is not None and not first.carried
        self.blocks_ahead = threads + 48 if small_results else min(threads, 12) + 2
        # Small dumps are mostly Python's work, for which threads would only queue on the GIL.
        samples = [first, *(file.open() for file in files[1:][:: len(files) // 4 + 1])]
        self.runs_inline = all(
            dump.scores.size <= (2**15 if first.classes is None else 2**21 // len(samples)) for dump in samples
        )

    def tasks(self) -> Iterator[Task]:
        images = 0
        for number, file in enumerate(self._files):
            opened = self._ready(file, self._open(number), images, number == len(self._files) - 1)
            count = len(opened.spans)
            images += count
            for start, stop in pairwise(self._edges(opened)):
                yield partial(
                    self._run, opened, start, stop, (number + (stop / count if count else 1)) / len(self._files)
                )

    def _open(self, number: int) -> Dump:
        dump = self._first if number == self._first_number else self._files[number].open()
        if dump.scores.shape[1]:
            return dump
        empty = dumps.each_array(
            self._first, lambda values: np.empty((len(dump.scores), 0, *values.shape[2:]), values.dtype)
        )
        return dataclasses.replace(empty, name=dump.name, stored=())

    def _pad_to(self, limit: int) -> int:
        if limit == NO_LIMIT:
            every = map(self._open, range(len(self._files)))
            limit = max(dump.scores.shape[1] * self._scores_a_row(dump) for dump in every)
        if limit > _MOST_PADDED_ROWS:
            raise UsageError(f"--emit padded would write {limit:,} rows an image. Give a smaller --max-per-image")
        return limit

    def _scores_a_row(self, dump: Dump) -> int:
        return 1 if self._settings.best_class else dump.classes or 1

    def _rule_for(self, dump: Dump) -> Rule:
        settings = self._settings
        rows = 0 if settings.priors is None else dump.scores.shape[1]
        if rows not in self._rules:
            encoding, anchors = dump.encoding, None
            if settings.priors is not None:
                from detpost.priors import anchors as prior_anchors

                if dump.image_ids is not None or dump.columns[4:]:
                    raise UsageError(
                        "--priors needs every image's rows in full, as [B,N,...], with no image field or tiles"
                    )
                anchors = prior_anchors.load(settings, rows, working_type(dump.columns[0].dtype), dump.y_first)
                encoding = prior_anchors.ENCODINGS[settings.decode]
            self._rules[rows] = Rule(settings, encoding, dump.classes, anchors, self._names)
        return self._rules[rows]

    def _ready(self, file: DumpFile, dump: Dump, first_image: int, is_last: bool) -> _Opened:
        if dumps.form(dump) != dumps.form(self._first):
            raise DataError(
                f"{dump.name} has {dumps.form(dump)}, but {self._first.name} has {dumps.form(self._first)}. "
                "Run them apart"
            )
        slabs, rows = dump.scores.shape[:2]
        if dump.image_ids is None:
            ids = np.arange(slabs)
            spans = np.stack([ids, np.zeros_like(ids), np.full_like(ids, rows)], axis=1)
            if self._files_are_images:
                if slabs != 1:
                    raise DataError(
                        f"{dump.name} holds {slabs} images, but {self._first.name} holds one. Run them apart"
                    )
                ids = np.array([file.image_id], object)
        else:
            dump, ids, spans = dumps.grouped(dump)
        end = first_image + len(spans)
        base.require_length(self._limits, end, "--max-per-image", is_last)
        base.require_length(self._valid, end, "--valid-count", is_last)
        if self._valid is not None and (over := self._valid[first_image:end] > spans[:, 2] - spans[:, 1]).any():
            raise DataError(
                f"--valid-count is above the number of rows for image {over.argmax()} of {dump.name}. Fix the array"
            )
        anchors = self._rule_for(dump).anchors
        if dump is self._first or (first_image == 0 and dump.image_ids is not None):
            in_use = slice(0, 0) if not len(spans) else slice(0, spans[0, 2] if self._valid is None else self._valid[0])
            checks.check_scores(dump, self._settings, in_use, anchors)
            checks.check_boxes(dump, self._settings, in_use, anchors)
        placement = None
        if self._originals is not None:
            if dump.image_ids is not None or self._files_are_images:
                placement = self._originals.by_key(ids.tolist(), self._files_are_images)
            else:
                placement = self._originals.for_batch(file.source, first_image, slabs, is_last, len(self._files) > 1)
            ids = ids if placement.ids is None else placement.ids
        elif (
            len(self._files) > 1
            and self._settings.emit != "detections"
            and dump.image_ids is None
            and not self._files_are_images
        ):
            ids = ids + first_image  # these forms have no source column
        return _Opened(dump, file.source, spans, ids, first_image, placement)

    def _edges(self, opened: _Opened) -> list[int]:
        """Blocks are large enough to repay their overhead, and small even if every score is a candidate."""
        dump, spans = opened.dump, opened.spans
        bounded = (
            (dump.classes or 0) > 8
            and (self._limited or self._settings.best_class)
            and self._settings.activation != "softmax"
        )
        scores = np.maximum((spans[:, 2] - spans[:, 1]) * (dump.classes or 1), self._padded_length * 8 + 8).cumsum()
        size = 2**23 if bounded else 2**19 if dump.classes else 2**17
        if len(self._files) == 1 and len(scores):
            size = min(size, max(int(scores[-1]) // self._threads, 2**17))
        return [0, *(np.flatnonzero(np.diff((scores - 1) // size)) + 1).tolist(), len(spans)]

    def _run(self, opened: _Opened, start: int, stop: int, share_done: float, engine: Engine) -> Result:
        dump, rule, spans = opened.dump, self._rule_for(opened.dump), opened.spans[start:stop].copy()
        whole_images = dump.image_ids is None
        slabs = slice(start, stop) if whole_images else slice(0, 1)
        rows = slice(0, None) if whole_images or start == stop else slice(spans[0, 1], spans[-1, 2])
        spans -= (slabs.start, rows.start, rows.start)
        scores = int((spans[:, 2] - spans[:, 1]).sum()) * self._scores_a_row(dump)
        overall = slice(opened.first_image + start, opened.first_image + stop)
        if self._valid is not None:
            spans[:, 2] = spans[:, 1] + self._valid[overall]
        ids = opened.ids[start:stop]
        placement = opened.placement and opened.placement.part(slice(start, stop))
        part = dumps.part(dump, slabs, rows)
        block = Block(
            tuple(map(for_kernels, part.columns)),
            part.scores,
            spans,
            lambda image, row: f"{dump.name}, image {ids[image]}, row {row - spans[image, 1]}",
            None
            if part.labels is None
            else label_codes.encode(_in_use(part.labels, spans, self._valid is not None), dump.name),
            part.objectness,
            None if self._limits is None else self._limits[overall],
            placement.bounds() if placement and self._settings.clip_boxes == "before" else None,
            part.models,
        )
        outcome = rule.apply(block, engine)
        kept = base.arrange(outcome, block.labels, self._settings.order)
        piece = self._emit(part, rule, outcome, kept, spans, ids, placement, opened, overall.start)
        if whole_images:
            for array in dump.stored:
                arrays.release(array[slabs])
        unused = scores - int((spans[:, 2] - spans[:, 1]).sum()) * self._scores_a_row(dump)
        return Result(piece, count_block(outcome.tallies, scores, unused), outcome.seconds, share_done)

    def _emit(
        self,
        part: Dump,
        rule: Rule,
        outcome: Outcome,
        kept: Kept,
        spans: Array,
        ids: Array,
        placement: "Placement | None",
        opened: _Opened,
        first_image: int,
    ) -> dict[str, Array]:
        settings = self._settings
        at = (spans[kept.images, 0], kept.rows)
        index = kept.rows - spans[kept.images, 1]
        if settings.emit == "indices":
            return base.indices(kept, ids[kept.images] if ids.dtype.kind in "iu" else kept.images + first_image, index)
        boxes, scores = base.final_boxes(outcome, kept, placement), outcome.scores[kept.positions]
        carried = {name: values[at] for name, values in part.carried.items()}
        for name, values in carried.items():
            carried[name] = checks.dequantized(
                values, quantization(settings, "keypoints" if name == part.keypoints else "all")
            )
        if (name := part.keypoints or "") and (
            rule.anchors is not None or placement or outcome.merges or part.columns[4:]
        ):

            def points_of(positions: Array, images: Array) -> Array:
                rows = outcome.rows[positions]
                values = checks.dequantized(
                    part.carried[name][spans[images, 0], rows], quantization(settings, "keypoints")
                )
                points = keypoints.decoded(
                    values, settings, part.y_first, None if rule.anchors is None else rule.anchors.table[rows]
                )

                for axis, tiles in enumerate(part.columns[4:]):
                    points[..., axis] += tiles[spans[images, 0], rows, None]
                return points

            moved = keypoints.following_boxes(points_of, settings, outcome, kept, placement)
            carried[name] = moved.reshape(carried[name].shape)
        if settings.emit == "padded":
            base.require_numbered_labels(kept)
            rows = (
                np.column_stack([kept.labels.astype(boxes.dtype), scores, boxes])
                if part.packed is None
                else part.packed[at]
            )
            if part.packed is not None and settings.method != "greedy":
                raise UsageError(
                    "--emit padded leaves packed rows unchanged, so it cannot show new scores. Use --emit detections"
                )
            return _padded(rows, index, kept, self._padded_length)
        if self._coco is not None:
            return self._coco.columns(ids, kept.images, kept.labels, boxes, scores, carried.get(part.keypoints or ""))
        columns = (
            {"source": np.full(len(index), opened.source, object)}
            if len(self._files) > 1 and not self._files_are_images
            else {}
        )
        if outcome.merges:
            carried = {"merged": outcome.merges.sums(None, kept.positions)} | carried
        columns |= {"image": ids[kept.images], "label": kept.labels, "score": scores}
        columns |= (
            dict(zip(("x1", "y1", "x2", "y2"), np.ascontiguousarray(boxes.T), strict=True)) | {"index": index} | carried
        )
        if self._names:
            columns["name"] = base.look_up(self._names, kept.labels, "--class-names")
        return columns


def _in_use(labels: Array, spans: Array, some_unused: bool) -> Array:
    """Rows past the valid count may hold anything, so their labels are not to be checked."""
    if not some_unused or labels.dtype.kind != "f" or len(labels) != len(spans):
        return labels
    return np.where(np.arange(labels.shape[1]) < spans[:, 2:], labels, -1)


def _padded(rows: Array, index: Array, kept: Kept, length: int) -> dict[str, Array]:
    shape = (len(kept.counts), length)
    at = (kept.images, np.arange(len(index)) - (kept.counts.cumsum() - kept.counts)[kept.images])
    padded = {
        "rows": np.full((*shape, rows.shape[1]), -1, np.result_type(rows.dtype, np.int8)),
        "indices": np.full(shape, -1, np.int32),
    }
    padded["rows"][at], padded["indices"][at] = rows, index
    return padded | {"count": kept.counts.astype(np.int32)}
