"""Which columns of a table hold the box, the score, the label and the image key."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from detpost.errors import DataError, UsageError
from detpost.io import arrow
from detpost.io.tables import TableInput
from detpost.settings import Settings
from detpost.sources import names

# Measures of a box, which may repeat without naming anything.
_NEVER_KEYS = ("area", "iscrowd", "objectness", "merged")


class Roles(NamedTuple):
    box: names.Box
    score: str
    label: str | None
    keys: list[str]


def find(source: TableInput, settings: Settings) -> Roles:
    columns, where, chosen = source.schema.names, source.name, settings.column or {}
    if len(set(columns)) < len(columns):
        twice = next(name for name in columns if columns.count(name) > 1)
        raise DataError(f"{where} has two columns named {twice!r}. Rename one")
    for name in chosen.values():
        if name != "none":
            names.named(name, columns, "--column", where)
    override = settings.box_format if "box_format" in settings.typed else None
    box = names.find_box(
        columns,
        chosen,
        override,
        where,
        settings.box_format
        if "box_format" in settings.stated and settings.box_format not in ("xyxy", "yxyx")
        else None,
    )
    score = names.only("score", columns, chosen, where)
    if score is None:
        raise UsageError(f"{where} has no score among: {', '.join(columns)}. Name it with --column score=COL")
    label = _label(source, settings)
    claimed = {*box.columns, score, label, *names.having("name", columns)}
    free = [name for name in columns if name not in claimed and _could_be_key(source.schema.field(name).type)]
    if "group_by" in settings.stated:
        keys = [names.named(key, columns, "--group-by", where) for key in settings.group_by or ()]
    else:
        keys = _image_key(source, free)
    missing = ["image"] * (not keys and "group_by" not in settings.stated) + ["label"] * (
        not label and "label" not in chosen
    )
    if missing:
        unclaimed = [name for name in free if name not in keys and names.normal(name) not in _NEVER_KEYS]
        if keys:  # whatever else describes the image is no label
            unclaimed = [
                name for name in unclaimed if names.role_of(name) not in ("image", "frame", "sequence", "w", "h")
            ]
        if suspect := _first_varying(source, unclaimed, must_repeat=True):
            raise names.ask_for_key(missing[0], suspect, where)
    return Roles(box, score, label, keys)


def _label(source: TableInput, settings: Settings) -> str | None:
    """A class id wins over a class name."""
    columns, chosen = source.schema.names, settings.column or {}
    if "label" in chosen:
        return names.only("label", columns, chosen, source.name)
    found = [
        name for name in names.having("label", columns) + names.having("name", columns) if name not in chosen.values()
    ]
    ids = [name for name in found if arrow.is_number(source.schema.field(name).type)]
    if len(ids) > 1:
        raise UsageError(
            f"{source.name}: both {ids[0]!r} and {ids[1]!r} could be the label. Choose with --column label=COL"
        )
    return next(iter(ids + found), None)


def _image_key(source: TableInput, free: list[str]) -> list[str]:
    images, frames = names.having("image", free), names.having("frame", free)
    keys = (images + frames)[:1]
    # Frame numbers start again in each video, and ids in each partition.
    beside = [*images, *frames, *names.having("sequence", free), *source.partitions] if frames else source.partitions
    if keys and (
        varying := _first_varying(
            source,
            [name for name in dict.fromkeys(beside) if name in free and name not in keys],
            must_repeat=False,
        )
    ):
        raise UsageError(
            f"{source.name}: {varying!r} varies beside {keys[0]!r}, so one {keys[0]} may stand for several images. "
            f"Give --group-by {varying},{keys[0]} if so, or --group-by {keys[0]} if not"
        )
    return keys


def _could_be_key(kind: pa.DataType) -> bool:
    return not (
        pa.types.is_nested(kind)
        or pa.types.is_boolean(kind)
        or pa.types.is_null(kind)
        or (isinstance(kind, pa.BaseExtensionType) and pa.types.is_nested(kind.storage_type))
    )


def _first_varying(source: TableInput, columns: Sequence[str], must_repeat: bool) -> str | None:
    """A column with several values, none of them a fraction, and on request with one that repeats."""
    firsts: dict[str, pa.Scalar] = {}
    several, repeated, measures = set[str](), set[str](), set[str]()
    for table in source.batches(columns) if columns else ():
        for name in columns if table.num_rows else ():
            if name in measures:
                continue
            column = arrow.plain(table[name])
            if (
                pa.types.is_floating(column.type)
                and (np.nan_to_num(arrow.numbers(column)) % 1).any()
                and names.normal(name) not in ("time", "timestamp", "t", "ts")
            ):
                measures.add(name)
                continue
            distinct = column.drop_null().unique()
            if len(distinct) > 1 or (len(distinct) and not firsts.setdefault(name, distinct[0]).equals(distinct[0])):
                several.add(name)
            if len(distinct) < len(column) - column.null_count or not must_repeat:
                repeated.add(name)
            if name in several and name in repeated:
                return name
    return None
