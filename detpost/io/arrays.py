"""Reading .npy and .npz files, by memory map where they allow it. Pickles are never loaded."""

import contextlib
import mmap
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from detpost.boxes import Array
from detpost.errors import DataError

_ARRAY_NAME = re.compile(r"(.*\.np[yz])|(.*?\.npz):(.+)", re.IGNORECASE | re.DOTALL)
_MAPPED_FROM = 2**26  # bytes; a smaller member is read, which checks its CRC too


def is_array_file(name: str) -> bool:
    return _ARRAY_NAME.fullmatch(name) is not None


def is_whole_archive(name: str) -> bool:
    return name.lower().endswith(".npz")


def path_of(name: str) -> str:
    """The file in `FILE` or `FILE.npz:KEY`."""
    found = _ARRAY_NAME.fullmatch(name)
    return found[2] if found and found[2] else name


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except OSError as error:
        raise DataError(f"cannot read {name}: {error.strerror or error}. Check the path and the file") from None
    except Exception as error:  # a damaged header or archive fails in many ways, from zlib to tokenize
        if "Python objects" in str(error) or "Object arrays" in str(error):
            raise DataError(
                f"{name} holds pickled objects, which are never loaded. Save it as a plain numeric array"
            ) from None
        raise DataError(
            f"{name} is cut short, damaged or not a NumPy file ({error}). Export it again with numpy.save"
        ) from None


def keys_of(path: str) -> list[str]:
    import zipfile

    with _reading(path), zipfile.ZipFile(path) as archive:
        return [member.removesuffix(".npy") for member in archive.namelist()]


def load(source: Any, what: str = "the input") -> Array:
    """`source` is `FILE.npy`, `FILE.npz:KEY`, an .npz of one array, or the values themselves."""
    if not isinstance(source, str):
        try:
            return np.asarray(source)
        except (ValueError, TypeError) as error:
            raise DataError(f"{what} cannot be read as an array ({error})") from None
    path = path_of(source)
    if not is_whole_archive(path):
        with _reading(path):
            return np.asarray(np.lib.format.open_memmap(path, "r"))
    keys, key = keys_of(path), source[len(path) + 1 :]
    if key not in keys and (key or len(keys) != 1):
        start = f"{path} has no array {key!r}" if key else f"{path} holds {len(keys)} arrays"
        raise DataError(f"{start}. Name one as {path}:KEY, where KEY is one of: {', '.join(keys)}")
    with _reading(source):
        return _load_member(path, key or keys[0])


def _load_member(path: str, key: str) -> Array:
    import zipfile

    with zipfile.ZipFile(path) as archive, open(path, "rb") as file:
        member = archive.getinfo(f"{key}.npy")
        with archive.open(member) as stream:
            version = np.lib.format.read_magic(stream)
            read_header: Any = (
                np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
            )
            shape, fortran, dtype = read_header(stream)
            header_size = stream.tell()
            if not dtype.hasobject and np.prod(shape, dtype=float) * dtype.itemsize > member.file_size - header_size:
                raise ValueError(f"its header claims shape {list(shape)}, more than it holds")
            if member.compress_type != zipfile.ZIP_STORED or member.file_size < _MAPPED_FROM or dtype.hasobject:
                stream.seek(0)
                return np.asarray(np.lib.format.read_array(stream, allow_pickle=False))
        file.seek(member.header_offset + 26)  # the local header's two lengths, after which it ends
        start = member.header_offset + 30 + int(np.frombuffer(file.read(4), "<u2").sum()) + header_size
    return np.asarray(np.memmap(path, dtype, "r", start, shape, "F" if fortran else "C"))


def release(view: Array) -> None:
    """Unmaps the pages under a finished part of a mapped file, so that they do not pile up in the process."""
    owner: Any = view
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, mmap.mmap) and view.flags.c_contiguous and view.nbytes and hasattr(mmap, "MADV_DONTNEED"):
        start = view.__array_interface__["data"][0] - np.frombuffer(owner, np.uint8).__array_interface__["data"][0]
        owner.madvise(mmap.MADV_DONTNEED, start - start % mmap.PAGESIZE, view.nbytes)
