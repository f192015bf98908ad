"""Reading table files."""

import contextlib
import os
from collections.abc import Iterator, Sequence

import pyarrow as pa

from detpost.errors import DataError, DetpostError, UsageError
from detpost.io.arrow import empty_table
from detpost.io.formats import format_of

BATCH_ROWS = 2**17
_BATCH_BYTES = 2**24


@contextlib.contextmanager
def reading(path: str, kind: str) -> Iterator[None]:
    try:
        yield
    except DetpostError:
        raise
    except (OSError, pa.ArrowException, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno:
            raise DataError(f"cannot read {path}: {os.strerror(error.errno)}. Check the path") from None
        cause = str(error).strip().split("\n")[0]
        raise DataError(f"{path} is cut short, damaged or not {kind} ({cause}). Export it again") from None


class TableInput:
    """Rows that can be read in batches, as often as needed."""

    name: str
    schema: pa.Schema
    rows: int | None = None
    partitions: Sequence[str] = ()  # columns that come from folder names

    def batches(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        raise NotImplementedError

    def describe(self, place: int) -> str:
        return f"{self.name}, row {place}"


class ParquetInput(TableInput):
    def __init__(self, path: str) -> None:
        import pyarrow.parquet as pq

        self.name = path
        with reading(path, "Parquet"):
            self._file = pq.ParquetFile(
                pa.OSFile(path), buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
            )
            self.schema = self._file.schema_arrow
            metadata = self._file.metadata
            size = sum(metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups))
        self.rows = metadata.num_rows
        self._batch_rows = max(1, min(BATCH_ROWS, _BATCH_BYTES * metadata.num_rows // max(size, 1)))

    def batches(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        with reading(self.name, "Parquet"):
            for batch in self._file.iter_batches(self._batch_rows, columns=columns, use_threads=False):
                yield pa.Table.from_batches([batch])


class MemoryInput(TableInput):
    def __init__(self, table: pa.Table, name: str = "the table") -> None:
        self.name, self.schema, self.rows, self._table = name, table.schema, table.num_rows, table

    def batches(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        table = self._table if columns is None else self._table.select(columns)
        return (table.slice(start, BATCH_ROWS) for start in range(0, table.num_rows, BATCH_ROWS))


def open_table(path: str) -> TableInput:
    if format_of(path) != "parquet":
        raise UsageError(f"cannot tell what {path} holds. Name a .parquet, .npy or .npz file")
    return ParquetInput(path)


def read_whole(path: str) -> pa.Table:
    source = open_table(path)
    return pa.concat_tables([empty_table(source.schema), *source.batches()])
