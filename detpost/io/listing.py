"""Expanding folders and patterns into files, in an order that does not depend on the file system."""

import os
import re
from typing import NamedTuple

from detpost.errors import DataError
from detpost.io import arrays, formats


class Listed(NamedTuple):
    path: str
    source: str  # what the output calls it: its path, or the folder of the dataset that it is a shard of
    partitions: dict[str, str]
    matched: str | None = None  # what a pattern's wildcards stood for


def _natural(path: str) -> list[tuple[int, str]]:
    """Puts frame_2 before frame_10."""
    return [
        (len(part.lstrip("0")), part.lstrip("0")) if part.isdecimal() else (-1, part)
        for part in re.split(r"(\d+)", path)
    ]


def is_pattern(name: str) -> bool:
    return "*" in name and not os.path.exists(arrays.path_of(name))


def matching(name: str) -> list[Listed]:
    """`name` is a pattern with `*` or `**`, and perhaps `:KEY`."""
    import glob

    pattern = arrays.path_of(name)
    parts = re.split(r"(\*\*/|\*+)", os.path.normpath(pattern).replace(os.sep, "/"))
    escaped = "".join(part if place % 2 else glob.escape(part) for place, part in enumerate(parts))
    # From the first wildcard to the last, as one piece.
    between = re.compile(f"{re.escape(parts[0])}(.*){re.escape(parts[-1])}", re.DOTALL)
    found = []
    for path in sorted(sorted(glob.glob(escaped, recursive=True)), key=_natural):
        if os.path.isfile(path) and (match := between.fullmatch(path.replace(os.sep, "/"))):
            found.append(Listed(path + name[len(pattern) :], path, {}, match[1]))
    if not found:
        raise DataError(f"no file matches {pattern}. Check the pattern")
    return found


def expand(name: str, any_extension: bool = False) -> list[Listed]:
    if is_pattern(name):
        return matching(name)
    if not os.path.isdir(name):
        return [Listed(name, name, {})]
    found = []
    for folder, subfolders, files in os.walk(name, onerror=_refuse, followlinks=True):
        subfolders[:] = [sub for sub in subfolders if sub[0] != "." and (sub[0] != "_" or "=" in sub)]
        steps = os.path.relpath(folder, name).split(os.sep)
        partitions = {key: value for key, is_pair, value in (step.partition("=") for step in steps) if is_pair}
        for file in files:
            is_shard = bool(partitions) or re.match(r"part[-._]\d", file) is not None
            if file[0] not in "._" and (any_extension or is_shard or formats.format_of(formats.uncompressed(file))):
                dataset = os.path.normpath(os.path.join(name, *(step for step in steps if "=" not in step)))
                path = os.path.join(folder, file)
                found.append(Listed(path, dataset if is_shard else path, partitions))
    if not found:
        raise DataError(f"{name} holds no file of a known format. Check the folder, or give --from")
    return sorted(sorted(found, key=lambda listed: listed.path), key=lambda listed: _natural(listed.path))


def _refuse(error: OSError) -> None:
    raise DataError(f"cannot list {error.filename}: {error.strerror}. Check its permissions")
