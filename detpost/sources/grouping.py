"""Cutting a table into chunks of whole images, in order of first appearance and in bounded memory."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from detpost.boxes import Array
from detpost.errors import DataError
from detpost.io import arrow, schemas
from detpost.io.tables import BATCH_ROWS, TableInput

BUCKET_BYTES = 2**25  # of shuffled rows that are sorted in memory at one time


class Chunk(NamedTuple):
    table: pa.Table
    starts: Array  # each image's first row
    places: Array | int  # each row's place in the input, or the first row's if they follow on

    def places_of(self, rows: Array) -> Array:
        places: Array = rows + self.places if isinstance(self.places, int) else self.places[rows]
        return places


def chunks(source: TableInput, keys: Sequence[str]) -> Iterator[Chunk]:
    """Reads the keys first, to learn whether each image's rows are together."""
    images = _survey(source, keys)
    if images.are_together:
        return _from_runs(_runs(source.batches(), keys, source), source)
    return _from_shuffled(source, keys, images)


def grouped_chunks(source: TableInput, batches: Iterable[pa.Table], keys: Sequence[str]) -> Iterator[Chunk]:
    """In one pass, taking the user's word that each image's rows are together, and checking it on the way."""

    def checked() -> Iterator[_Runs]:
        images = _Images()
        for runs in _runs(batches, keys, source):
            if (back := images.count(runs)) is not None:
                key = "/".join(str(head[back].as_py()) for head in runs.heads)
                raise DataError(
                    f"{source.describe(runs.first_place + int(runs.starts[back]))}: image {key} comes back after "
                    "other images, so the rows are not grouped. Leave out --grouped, or sort the input"
                )
            yield runs

    return _from_runs(checked(), source)


def count_images(source: TableInput, keys: Sequence[str]) -> int:
    return _survey(source, keys).total


class KeyCounter:
    """Counts the distinct values that some columns take together, over many batches."""

    def __init__(self, columns: Sequence[str]) -> None:
        self._columns, self._seen = columns, _Images()

    def see(self, table: pa.Table) -> int:
        self._seen.numbers(_hashes([arrow.plain(table[name]) for name in self._columns], table.num_rows))
        return self._seen.total


def _survey(source: TableInput, keys: Sequence[str]) -> "_Images":
    images = _Images()
    for runs in _runs(source.batches(keys), keys, source) if keys else ():
        images.count(runs)
    return images


class _Runs(NamedTuple):
    """A batch, as runs of rows with one key."""

    table: pa.Table
    first_place: int
    starts: Array
    heads: list[pa.Array]  # each run's key
    continues: bool  # its first run goes on from the batch before

    @property
    def lengths(self) -> Array:
        return np.diff(self.starts, append=self.table.num_rows)

    def hashes(self) -> Array:
        return _hashes(self.heads, len(self.starts))


def _hashes(columns: Sequence[pa.Array], rows: int) -> Array:
    """Exact for one whole-number key. Otherwise a collision only makes two images travel together."""
    mixed = np.zeros(rows, np.uint64)
    for column in columns:
        if pa.types.is_integer(column.type):
            values = arrow.numbers(column.fill_null(0) if column.null_count else column).astype(np.uint64)
        else:
            numbers, distinct = arrow.codes(column)
            listed = (distinct.cast(pa.string()) if pa.types.is_temporal(distinct.type) else distinct).to_pylist()
            values = np.array([hash(repr(value)) for value in listed], np.int64).view(np.uint64)[numbers]
        mixed = mixed * np.uint64(0x9E3779B97F4A7C15)
        mixed = (mixed ^ (mixed >> np.uint64(29))) + values
    return mixed


def _runs(batches: Iterable[pa.Table], keys: Sequence[str], source: TableInput) -> Iterator[_Runs]:
    place, last_key = 0, None
    for table in batches:
        if not table.num_rows:
            continue
        changes = np.zeros(table.num_rows, bool)
        changes[0] = True
        columns = [_key_column(table, key, source, place) for key in keys]
        for column in columns:
            values = arrow.numbers(column) if pa.types.is_integer(column.type) else arrow.codes(column)[0]
            changes[1:] |= values[1:] != values[:-1]
        starts = np.flatnonzero(changes)
        heads = [column.take(arrow.from_numpy(starts)) for column in columns]
        yield _Runs(table, place, starts, heads, last_key == [head[0].as_py() for head in heads])
        place, last_key = place + table.num_rows, [head[-1].as_py() for head in heads]


def _key_column(table: pa.Table, key: str, source: TableInput, first_place: int) -> pa.Array:
    """The key's values, as whole numbers where they are stored so."""
    column = arrow.plain(table[key])
    if pa.types.is_nested(column.type):
        raise DataError(
            f"{source.name}: the image key {key!r} holds {column.type}, not single values. Give another --group-by"
        )
    missing = np.isnan(arrow.numbers(column)) if pa.types.is_floating(column.type) else None
    if column.null_count or (missing is not None and missing.any()):
        row = arrow.first_null(column) if missing is None else int(missing.argmax())
        raise DataError(
            f"{source.describe(first_place + row)}: the image key {key!r} is missing. Fill it in, "
            "or give another --group-by"
        )
    return column.view(f"int{column.type.bit_width}") if pa.types.is_temporal(column.type) else column


class _Images:
    """Numbers images by first appearance, in 24 bytes each, and counts their rows."""

    def __init__(self) -> None:
        self.are_together = True
        self.rows = np.zeros(1024, np.int64)
        self._known: list[
            tuple[Array, Array]
        ] = []  # sorted hashes and their numbers, each part far smaller than the last
        self.total = 0

    def numbers(self, hashes: Array) -> Array:
        inverse, listed = arrow.codes(arrow.from_numpy(hashes))
        distinct = arrow.numbers(listed)
        numbers = np.full(len(distinct), -1)
        for known, known_numbers in self._known:
            places = known.searchsorted(distinct).clip(max=len(known) - 1)
            numbers = np.where(known[places] == distinct, known_numbers[places], numbers)
        if len(new := np.flatnonzero(numbers < 0)):
            numbers[new] = np.arange(self.total, self.total + len(new))
            self.total += len(new)
            new = new[distinct[new].argsort()]
            self._known.append((distinct[new], numbers[new]))
            while len(self._known) > 1 and len(self._known[-2][0]) < 4 * len(self._known[-1][0]):
                (small, small_numbers), (large, large_numbers) = self._known.pop(), self._known.pop()
                places = large.searchsorted(small)
                self._known.append((np.insert(large, places, small), np.insert(large_numbers, places, small_numbers)))
        return numbers[inverse]

    def count(self, runs: _Runs) -> int | None:
        """Gives the first run whose image has come back, if any."""
        expected = np.arange(len(runs.starts)) + self.total - runs.continues
        numbers = self.numbers(runs.hashes())
        back = numbers != expected
        self.are_together &= not back.any()
        if self.total > len(self.rows):
            self.rows = np.concatenate([self.rows, np.zeros(self.total, np.int64)])
        np.add.at(self.rows, numbers, runs.lengths)
        return int(back.argmax()) if back.any() else None


def _from_runs(batches: Iterable[_Runs], source: TableInput) -> Iterator[Chunk]:
    """Holds back each batch's last image, which the next batch may continue."""
    held: list[pa.Table] = []
    held_place = held_rows = 0
    for runs in batches:
        starts = runs.starts[int(runs.continues) :]
        if len(starts) and held_rows + (cut := int(starts[-1])):
            own_starts = np.concatenate([np.zeros(int(held_rows > 0), np.int64), held_rows + starts[:-1]])
            held.append(runs.table.slice(0, cut))
            yield Chunk(_joined(held), own_starts, held_place)
            held, held_place, held_rows = ([runs.table.slice(cut)], runs.first_place + cut, runs.table.num_rows - cut)
        else:
            held.append(runs.table)
            held_rows += runs.table.num_rows
    yield Chunk(
        _joined(held) if held else arrow.empty_table(source.schema), np.zeros(int(held_rows > 0), np.int64), held_place
    )


def _joined(tables: list[pa.Table]) -> pa.Table:
    """Empties the list. A live input's types may have widened since its first table."""
    schema = tables[-1].schema
    columns = pa.concat_tables([schemas.conform(table, schema, "the input") for table in tables]).columns
    is_huge = len(tables) > 2
    tables.clear()
    for place in range(len(columns) if is_huge else 0):  # one at a time, so that the image is never held twice
        columns[place] = pa.Table.from_arrays([columns[place]], [""]).combine_chunks().column(0)
        pa.default_memory_pool().release_unused()
    return pa.Table.from_arrays(columns, schema=schema)


def _from_shuffled(source: TableInput, keys: Sequence[str], images: _Images) -> Iterator[Chunk]:
    """Deals the rows into buckets of consecutive images on disk, then sorts one bucket at a time."""
    from detpost.io.spool import Spool, Ticket

    spool = Spool(2 * BUCKET_BYTES)
    tickets: dict[int, list[Ticket]] = {}
    bucket_of = None
    try:
        for table, numbers in _numbered(source, keys, images):
            if bucket_of is None:
                bucket_rows = max(1, BUCKET_BYTES * table.num_rows // table.nbytes)
                bucket_of = (images.rows.cumsum() - images.rows) // bucket_rows
                bucket_of = bucket_of.astype(np.min_scalar_type(bucket_of.max()))  # a radix sort up to 16 bits
            order = bucket_of[numbers].argsort(kind="stable")
            table, buckets = arrow.take(table.combine_chunks(), order), bucket_of[numbers[order]]
            for start, stop in pairwise([0, *(np.flatnonzero(np.diff(buckets)) + 1).tolist(), len(order)]):
                tickets.setdefault(int(buckets[start]), []).append(spool.put(table.slice(start, stop - start)))
        for bucket in sorted(tickets):
            yield from _sorted_bucket(pa.concat_tables(map(spool.get, tickets[bucket])).combine_chunks(), keys)
    finally:
        spool.close()


def _numbered(source: TableInput, keys: Sequence[str], images: _Images) -> Iterator[tuple[pa.Table, Array]]:
    """About a bucket's worth of rows at a time, with their places as a last column, and their images' numbers."""
    tables: list[pa.Table] = []
    numbers: list[Array] = []
    for runs in _runs(source.batches(), keys, source):
        places = np.arange(runs.table.num_rows) + runs.first_place
        tables.append(runs.table.append_column("\0place", arrow.from_numpy(places)))
        numbers.append(np.repeat(images.numbers(runs.hashes()), runs.lengths))
        if sum(table.nbytes for table in tables) >= BUCKET_BYTES:
            yield pa.concat_tables(tables), np.concatenate(numbers)
            tables, numbers = [], []
    if tables:
        yield pa.concat_tables(tables), np.concatenate(numbers)


def _sorted_bucket(table: pa.Table, keys: Sequence[str]) -> Iterator[Chunk]:
    numbers = arrow.codes(table[keys[0]])[0]
    for key in keys[1:]:
        codes, distinct = arrow.codes(table[key])
        numbers = arrow.codes(arrow.from_numpy(numbers.astype(np.int64) * len(distinct) + codes))[0]
    sizes = np.bincount(numbers)
    order = numbers.astype(np.min_scalar_type(len(sizes))).argsort(kind="stable")  # a radix sort up to 16 bits
    starts = np.concatenate([[0], sizes.cumsum()])
    places, table = arrow.numbers(table.columns[-1]), table.remove_column(table.num_columns - 1)
    for first, last in pairwise([0, *(np.flatnonzero(np.diff(starts[:-1] // BATCH_ROWS)) + 1).tolist(), len(sizes)]):
        rows = order[starts[first] : starts[last]]
        yield Chunk(arrow.take(table, rows), starts[first:last] - starts[first], places[rows])
