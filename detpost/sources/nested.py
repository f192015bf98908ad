"""Flattening tables that have a row for each image into a row for each box."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from detpost.boxes import Array
from detpost.errors import DataError
from detpost.io import arrow
from detpost.io.tables import BATCH_BYTES, TableInput, in_batches
from detpost.sources import names

ROW_KEY = "image_row"  # numbers the input's rows, where nothing else names their images
_PER_BOX_ROLES = (*names.BOX_ROLES, "box", "score", "label", "name")


def flattened(source: TableInput, chosen: Mapping[str, str]) -> TableInput:
    nested = any(pa.types.is_nested(arrow.plain_type(field.type)) for field in source.schema)
    return _Flattened(source, chosen) if nested and _Finder(chosen).next_to_open(source.schema) else source


class _Finder:
    def __init__(self, chosen: Mapping[str, str]) -> None:
        self._chosen = {names.normal(column): role for role, column in chosen.items()}

    def role(self, name: str) -> str | None:
        return self._chosen.get(names.normal(name)) or names.role_of(name)

    def next_to_open(self, fields: Sequence[pa.Field]) -> str | None:
        """The column to unnest or explode next, or None if each row is one box or no box can be found."""
        kinds: dict[str, pa.DataType] = {field.name: arrow.plain_type(field.type) for field in fields}
        lists = [name for name, kind in kinds.items() if arrow.is_list(kind)]
        if self._has_sides([name for name, kind in kinds.items() if not pa.types.is_nested(kind)]):
            return None
        if self._has_sides(lists):
            return next(name for name in lists if self.role(name) in names.BOX_ROLES)
        for name in (name for name in lists if self.role(name) == "box"):
            listed_scores = any(self.role(other) == "score" for other in lists)
            return name if listed_scores or pa.types.is_nested(arrow.plain_type(kinds[name].value_type)) else None
        for name, kind in kinds.items():
            if pa.types.is_struct(kind) and self._is_one_box(kind):
                return None
            if self._holds_boxes(kind):
                return name
        return None

    def _has_sides(self, columns: Sequence[str]) -> bool:
        return len({self.role(name) for name in columns} & set(names.BOX_ROLES)) >= 4

    def _is_one_box(self, kind: pa.StructType) -> bool:
        scalars = [field.name for field in kind if not pa.types.is_nested(field.type)]
        return self._has_sides(scalars) and "score" not in map(self.role, scalars)

    def _holds_boxes(self, kind: pa.DataType) -> bool:
        kind = arrow.plain_type(kind)
        if arrow.is_list(kind):
            return self._holds_boxes(kind.value_type)
        return bool(pa.types.is_struct(kind)) and (
            self._has_sides([field.name for field in kind])
            or any(self.role(field.name) == "box" or self._holds_boxes(field.type) for field in kind)
        )


class _Flattened(TableInput):
    def __init__(self, source: TableInput, chosen: Mapping[str, str]) -> None:
        self._source, self._finder = source, _Finder(chosen)
        self.name, self.is_live, self.is_coco = source.name, source.is_live, source.is_coco
        self.partitions, self.file_column = source.partitions, source.file_column
        self.types_are_guessed, self.model_of_file = source.types_are_guessed, source.model_of_file
        scalars = [field.name for field in source.schema if not pa.types.is_nested(arrow.plain_type(field.type))]
        self._numbers_rows = not {"image", "frame"} & set(map(names.role_of, scalars))
        self._alongside: dict[str, list[str]] = {}  # the lists that run parallel to a list of boxes
        self._unread = source.batches()
        self._first = next(self._unread, None) or arrow.empty_table(source.schema)
        self.schema = next(self._flatten(self._first, 0)).schema

    def batches(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        place = 0
        for tables in ([self._first], self._unread) if self.is_live else (self._source.batches(),):
            for table in tables:
                for flat in self._flatten(table, place):
                    yield from in_batches(flat, columns)
                place += table.num_rows

    def describe(self, place: int) -> str:
        return f"{self.name}, box {place}"

    def _flatten(self, table: pa.Table, place: int, is_top: bool = True) -> Iterator[pa.Table]:
        """At least one table."""
        name = self._finder.next_to_open(table.schema)
        if name is None:
            yield table
        elif pa.types.is_struct(arrow.plain_type(table[name].type)):
            yield from self._flatten(self._unnest(table, name), place, is_top)
        else:
            if is_top and self._numbers_rows:
                table = table.add_column(0, ROW_KEY, arrow.from_numpy(np.arange(place, place + table.num_rows)))
            for part in self._explode(table, name, place):
                yield from self._flatten(part, place, is_top=False)

    def _unnest(self, table: pa.Table, name: str) -> pa.Table:
        struct = arrow.plain(table[name])
        columns = {key: table[key] for key in table.column_names if key != name}
        for field, values in zip(struct.type, struct.flatten(), strict=True):
            if field.name in columns and self._finder.role(field.name) in _PER_BOX_ROLES:
                columns[f"outer_{field.name}"] = columns.pop(field.name)
            columns[f"{name}_{field.name}" if field.name in columns else field.name] = values
        return pa.table(columns)

    def _explode(self, table: pa.Table, name: str, place: int) -> Iterator[pa.Table]:
        lists = {
            key: arrow.plain(table[key])
            for key in table.column_names
            if arrow.is_list(arrow.plain_type(table[key].type))
        }
        lengths = {key: arrow.list_lengths(values) for key, values in lists.items()}
        # A tensor of boxes arrives as one run of numbers.
        is_run = self._finder.role(name) == "box" and not pa.types.is_nested(
            arrow.plain_type(lists[name].type.value_type)
        )
        counts = lengths[name] // 4 if is_run else lengths[name]
        if name not in self._alongside:
            of_structs = self._finder.role(name) not in _PER_BOX_ROLES and pa.types.is_struct(
                lists[name].type.value_type
            )
            self._alongside[name] = [
                key
                for key in lists
                if key == name
                or (
                    not of_structs
                    and (self._finder.role(key) in _PER_BOX_ROLES or np.array_equal(lengths[key], counts))
                )
            ]
        alongside = self._alongside[name]
        for key in alongside:
            if (wrong := lengths[key] != counts * (4 if is_run and key == name else 1)).any():
                row = int(wrong.argmax())
                raise DataError(
                    f"{self._source.describe(place + row)}: {key!r} has {lengths[key][row]} values, "
                    f"but {name!r} has {counts[row]} boxes. Make the lists as long as each other"
                )
        # An image's other columns, which may hold the photo itself, are repeated for each of its boxes.
        row_bytes = table.drop_columns(alongside).nbytes // max(table.num_rows, 1) + 1
        parents: Array = np.repeat(np.arange(table.num_rows), counts)
        items = {key: lists[key].flatten() for key in alongside}
        if is_run:
            items[name] = pa.FixedSizeListArray.from_arrays(items[name], 4)
        step = max(1, BATCH_BYTES // row_bytes)
        for start in range(0, max(len(parents), 1), step):
            rows = arrow.from_numpy(parents[start : start + step])
            yield pa.table(
                {
                    key: items[key].slice(start, step) if key in items else arrow.take_column(table[key], rows)
                    for key in table.column_names
                }
            )
