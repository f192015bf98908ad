"""Setting tables aside in a temporary file, which the system removes however the process ends."""

import os
import tempfile

import pyarrow as pa

from detpost.errors import DataError

Ticket = tuple[int, int]


class Spool:
    """Holds up to `in_memory` bytes before it touches the disk."""

    def __init__(self, in_memory: int) -> None:
        self._file = tempfile.SpooledTemporaryFile(in_memory)  # noqa: SIM115 - closed by close()
        self._size = 0

    def put(self, table: pa.Table) -> Ticket:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        try:
            self._file.seek(self._size)
            length = self._file.write(sink.getvalue())
            self._file.flush()
        except OSError as error:
            raise DataError(
                f"cannot set rows aside in {tempfile.gettempdir()}: {os.strerror(error.errno or 0)}. "
                "Free some space there, or point TMPDIR at another folder"
            ) from None
        self._size += length
        return self._size - length, length

    def get(self, ticket: Ticket) -> pa.Table:
        self._file.seek(ticket[0])
        return pa.ipc.open_stream(self._file.read(ticket[1])).read_all()

    def close(self) -> None:
        try:  # noqa: SIM105 - a write that failed is tried again on closing
            self._file.close()
        except OSError:
            pass

    __del__ = close
