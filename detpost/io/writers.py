"""Writing pieces of a table, one after another, in each format.

A piece is a pyarrow table, or a dict of NumPy columns, which spares .npy and .npz the import of pyarrow.
There is always a first piece, even an empty one, and it fixes the columns.
"""

import importlib
from collections.abc import Iterable
from typing import Any, BinaryIO

Piece = Any

_MODULES = {"npy": "write_arrays", "npz": "write_arrays", "parquet": "write_arrow", "arrow": "write_arrow"}


def write(kind: str, pieces: Iterable[Piece], stream: BinaryIO) -> None:
    module = importlib.import_module(f"detpost.io.{_MODULES.get(kind, 'write_text')}")
    getattr(module, f"write_{kind}")(pieces, stream)
