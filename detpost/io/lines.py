"""Parsing CSV and JSON lines a block at a time. pyarrow does the parsing.

Blocks are cut here rather than by pyarrow's streaming readers, which fix each column's type from the first
block, wait for a full block from a slow pipe, and cannot be interrupted while they wait.
"""

import codecs
import csv
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from detpost.errors import DataError
from detpost.io import arrow, schemas
from detpost.io.text import parse_json

BLOCK_BYTES = 2**22
LONGEST_ROW = 2**26
DEEPEST_NESTING = 32
_DELIMITERS = ",;\t|"
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))

Parser = Callable[[bytes], pa.Table]


def blocks(read: Callable[[int], bytes], name: str, quoted: bool) -> Iterator[bytes]:
    """Whole rows. With `quoted`, a line break between quotes does not end a row."""
    held, started = b"", False
    while data := read(max(BLOCK_BYTES, len(held))):
        held += data
        if not started and len(held) >= 3:
            held, started = held.removeprefix(codecs.BOM_UTF8), True
        end = held.rfind(b"\n") + 1 or held.rfind(b"\r") + 1
        quotes = held.count(b'"', 0, end) if quoted else 0
        while quotes % 2:
            earlier = held.rfind(b"\n", 0, held.rfind(b'"', 0, end)) + 1
            quotes, end = quotes - held.count(b'"', earlier, end), earlier
        if end and not held[:end].isspace():
            yield held[:end]
        held = held[end:]
        if len(held) > LONGEST_ROW:
            raise DataError(f"{name} has a row of over {LONGEST_ROW >> 20} MB, or a quote that is never closed. Fix it")
    if held.strip():
        yield held


def csv_parser(
    first: bytes,
    name: str,
    given: Sequence[str | None] | None,
    is_key: Callable[[str], bool],
    keeps_text: Callable[[str], bool],
) -> tuple[Parser, bytes]:
    """A parser for the file that begins with this block, and the block without its header."""
    import pyarrow.csv

    found = re.match(rb"(?:[ ,;\t|]*[\r\n])*((?:[^\r\n\"]|\"[^\"]*\")*)", first)
    assert found is not None
    line = found[1].decode()
    unquoted = re.sub(r'"[^"]*"', "", line).strip(" ")
    delimiter = max(_DELIMITERS, key=unquoted.count) if set(unquoted) & set(_DELIMITERS) else " "
    if ";" in unquoted and given is not None:  # then any commas are decimal ones
        delimiter = ";"
    columns = [column or f"\0{place}" for place, column in enumerate(given or ())]
    if given is None:
        header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        if len(header) > 1 and all(re.fullmatch(r"\s*-?[\d.]+(e[-+]?\d+)?\s*", cell) for cell in header):
            raise DataError(f"{name} starts with numbers, not column names. Give --no-header and --fields")
        columns = [cell.strip() or f"unnamed_{place}" for place, cell in enumerate(header or [""])]
        first = first[found.end() :]
    schemas.require_distinct(columns, name)
    wanted, misfits = [column for column in columns if column[0] != "\0"], list[Any]()

    def on_misfit(row: Any) -> str:
        if row.text.strip(_DELIMITERS + " "):
            misfits.append(row)
        return "error" if misfits else "skip"

    read = pyarrow.csv.ReadOptions(use_threads=False, block_size=2 * LONGEST_ROW + BLOCK_BYTES, column_names=columns)
    split = pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True, invalid_row_handler=on_misfit)
    as_text = pyarrow.csv.ConvertOptions(
        column_types=dict.fromkeys(columns, pa.string()),
        null_values=[""],
        strings_can_be_null=True,
        quoted_strings_can_be_null=False,
    )

    def parse(block: bytes) -> pa.Table:
        if not block.isascii():
            block.decode()  # pyarrow's own complaint would not say what is wrong
        if delimiter == " " and b'"' not in block:
            block = re.sub(rb"(?m)^ +| +(?=[ \r]|$)", b"", block)
        try:
            table = pyarrow.csv.read_csv(pa.BufferReader(block or b"\n"), read, split, as_text)
        except pa.ArrowInvalid:
            if not misfits:
                raise
            remedy = (
                "Give --fields one for each"
                if given
                else "The names must be on the first line, with no title above them"
            )
            raise DataError(
                f"{name}: the row {misfits[0].text[:80]!r} has {misfits[0].actual_columns} values, but there are "
                f"{len(columns)} column names ({', '.join(wanted)[:80]}). {remedy}, "
                "and decimals need a point, not a comma"
            ) from None
        if all(column.null_count for column in table.columns):  # spreadsheets leave rows of empty cells
            filled = np.logical_or.reduce([arrow.numbers(column.is_valid()) for column in table.columns])
            table = arrow.take(table, np.flatnonzero(filled))
        typed = {column: _narrowest(arrow.whole(table[column]), is_key(column)) for column in wanted}
        doubtful = [column for column in wanted if typed[column].type == pa.float64() and keeps_text(column)]
        return pa.table(typed | {schemas.AS_WRITTEN + column: table[column] for column in doubtful})

    return parse, first


def _narrowest(texts: pa.Array, is_key: bool) -> pa.Array:
    """Numbers, unless that would lose something: `007`, a 20-digit id or the key `1.10` stay text."""
    if texts.null_count == len(texts):
        return pa.nulls(len(texts))
    for kind in (pa.int64(), pa.float64()):
        if (numbers := _cast(texts, kind)) is not None:
            if kind == pa.int64():
                return numbers
            if is_key and pc.all(pc.ends_with(texts, ".0")).as_py():  # pandas' way with whole numbers
                return _narrowest(pc.utf8_slice_codeunits(texts, 0, -2), is_key)
            values = arrow.numbers(numbers)
            is_exact = not (np.abs(values) > 2**53).any() or pc.any(pc.match_substring_regex(texts, "[.eEfF]")).as_py()
            return numbers if is_exact and not is_key else texts
    if not is_key and (filled := arrow.without_placeholders(texts)).null_count > texts.null_count:
        narrowed = _narrowest(filled, is_key)
        return narrowed if arrow.is_number(narrowed.type) else texts
    return texts


def _cast(texts: pa.Array, kind: pa.DataType) -> pa.Array | None:
    for trim in (False, True):
        try:
            (pc.ascii_trim_whitespace(texts[:64]) if trim else texts[:64]).cast(kind)  # failing is slow, so try a few
            texts = pc.ascii_trim_whitespace(texts) if trim else texts
            numbers = texts.cast(kind)
        except pa.ArrowInvalid:
            continue
        offsets = np.frombuffer(texts.buffers()[1], np.int32, len(texts) + 1, 4 * texts.offset)
        data, starts = np.frombuffer(texts.buffers()[2], np.uint8), offsets[:-1][np.diff(offsets) > 1]
        starts = starts + ((data[starts] == ord("-")) & (np.diff(offsets)[np.diff(offsets) > 1] > 2))
        second = data[starts[data[starts] == ord("0")] + 1]
        return numbers if np.isin(second, list(b".eE")).all() else None  # a leading zero marks an id
    return None


def json_parser(name: str) -> Parser:
    import pyarrow.json

    read = pyarrow.json.ReadOptions(use_threads=False, block_size=2 * LONGEST_ROW + BLOCK_BYTES)

    def parse(block: bytes) -> pa.Table:
        if not block.isascii():
            block.decode()
        if not block:
            return pa.table({})
        if not block.lstrip().startswith(b"{"):
            raise DataError(f"{name} must hold one JSON object a line. For a JSON list, give --from coco")
        # pyarrow's parser recurses without a limit. Brackets in strings are only ruled out if it matters.
        if _depth(block) > DEEPEST_NESTING and _depth(re.sub(rb'"(?:[^"\\]|\\.)*+"', b"", block)) > DEEPEST_NESTING:
            raise DataError(f"{name} nests more than {DEEPEST_NESTING} levels deep, or has unclosed brackets. Fix it")
        try:
            table = pyarrow.json.read_json(pa.BufferReader(block), read)
            if any(_lost_digits(column) for column in table.columns):
                raise pa.ArrowInvalid
        except pa.ArrowInvalid:
            # Only Python's parser takes NaN, huge ids and mixed types. It also says better what is wrong.
            remedy = "Each line must be one whole object"
            records = [
                parse_json(line, f"{name}: the line {line[:60].decode(errors='ignore')!r}", remedy)
                for line in block.splitlines()
                if line.strip()
            ]
            return arrow.from_records(records, name)
        schema = pa.schema(schemas.retyped(pa.struct(table.schema), pa.types.is_timestamp, pa.string()))
        if schema != table.schema:  # pyarrow turns text that looks like a date into a timestamp
            table = pyarrow.json.read_json(pa.BufferReader(block), read, pyarrow.json.ParseOptions(schema))
        return table

    return parse


def _lost_digits(column: pa.ChunkedArray) -> bool:
    """pyarrow rounds a whole number that int64 cannot hold to a float."""
    return column.type == pa.float64() and bool((np.abs(arrow.numbers(column)) >= 2.0**63).any())


def _depth(block: bytes) -> int:
    brackets = np.frombuffer(block.translate(None, _NOT_BRACKETS), np.uint8)
    return int(np.where(brackets & 2, 1, -1).cumsum().max(initial=0))  # bit 1 is set in [ and {, not in ] and }
