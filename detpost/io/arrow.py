"""Passing columns between NumPy and Arrow without copies. pyarrow's own ways import pandas, which is slow."""

from typing import Any

import numpy as np
import pyarrow as pa

from detpost.boxes import Array
from detpost.errors import DataError

Column = Any  # pa.Array or pa.ChunkedArray


def from_numpy(values: Array) -> pa.Array:
    """A row with several values becomes a list of fixed size."""
    if values.ndim > 1:
        return pa.FixedSizeListArray.from_arrays(from_numpy(values.reshape(-1)), int(np.prod(values.shape[1:])))
    if values.dtype.kind in "UO":
        # Text comes in runs, such as an image's name, and each run is encoded once.
        starts = np.concatenate([[True], values[1:] != values[:-1]])[: len(values)]
        return from_strings(values[starts].tolist()).take(from_numpy(starts.cumsum() - 1))
    values = np.ascontiguousarray(values, np.uint8 if values.dtype == bool else values.dtype.newbyteorder("="))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(values)])


def from_strings(texts: list[str]) -> pa.Array:
    encoded = [text.encode(errors="replace") for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    return pa.Array.from_buffers(
        pa.string(), len(texts), [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    )


def to_table(columns: Any) -> pa.Table:
    if isinstance(columns, dict):
        return pa.Table.from_arrays([from_numpy(values) for values in columns.values()], list(columns))
    return columns


def whole(column: Column) -> pa.Array:
    if isinstance(column, pa.ChunkedArray):
        return (
            column.chunk(0) if column.num_chunks == 1 else pa.concat_arrays(column.chunks or [pa.nulls(0, column.type)])
        )
    return column


def plain(column: Column) -> pa.Array:
    """One array, with any dictionary, extension or view encoding undone."""
    column = whole(column)
    if isinstance(column, pa.ExtensionArray):
        return plain(column.storage)
    if pa.types.is_dictionary(column.type):
        return plain(column.dictionary).take(column.indices)
    return column.cast(pa.large_string()) if pa.types.is_string_view(column.type) else column


def is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind))


def is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind))


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def numbers(column: Column, where: str = "a column") -> Array:
    """The column's values, with NaN for a null."""
    column = plain(column)
    if pa.types.is_decimal(column.type) or pa.types.is_null(column.type):
        column = column.cast(pa.float64())
    elif pa.types.is_boolean(column.type):
        column = column.cast(pa.uint8())
    if not is_number(column.type):
        raise DataError(f"{where} holds {column.type}, not numbers. Convert it, or name another with --column")
    letter = "f" if pa.types.is_floating(column.type) else "i" if pa.types.is_signed_integer(column.type) else "u"
    dtype = np.dtype(f"{letter}{column.type.byte_width}")
    if not len(column):
        return np.empty(0, dtype)
    values = np.frombuffer(column.buffers()[1], dtype, len(column), column.offset * dtype.itemsize)
    if column.null_count:
        values = values.astype(np.result_type(dtype, np.float32))
        values[numbers(column.is_null()).view(bool)] = np.nan
    return values


def first_null(column: Column) -> int:
    return int(numbers(column.is_null()).argmax())


def codes(column: Column) -> tuple[Array, pa.Array]:
    """A number for each row's value, counting up by first appearance, and the values so numbered."""
    encoded = plain(column).dictionary_encode(null_encoding="encode")
    return numbers(encoded.indices), encoded.dictionary


def take(table: pa.Table, rows: Array) -> pa.Table:
    indices = from_numpy(rows)
    columns = [
        # Arrow cannot take from the view types.
        plain(column).take(indices).cast(column.type) if pa.types.is_string_view(column.type) else column.take(indices)
        for column in table.columns
    ]
    return pa.Table.from_arrays(columns, schema=table.schema)


def empty_table(schema: pa.Schema) -> pa.Table:
    return pa.Table.from_arrays([pa.nulls(0, field.type) for field in schema], schema=schema)
