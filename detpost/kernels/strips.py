"""Dealing one huge image's candidates into strips that threads can walk on their own."""

import cython
from cython.cimports import numpy as cnp
from cython.cimports.libc.stdint import int32_t, int64_t, uint8_t

from detpost.kernels.arrays import data_of, int32s, int64s, is_double, real, uint8s
from detpost.kernels.overlap import is_tiny
from detpost.kernels.walk import UNDECIDED

Dealing = cython.struct(
    axis=cython.int,
    origin=cython.double,
    per_strip=cython.double,
    last_strip=cython.double,
    inset=cython.double,
    groups=cython.pointer[int32_t],
    places=cython.pointer[int64_t],  # each strip's size when counting, and its next free place when dealing
    out_positions=cython.pointer[int32_t],  # NULL when counting
    out_shared=cython.pointer[uint8_t],
)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def strip_of(dealing: cython.pointer[Dealing], coordinate: cython.double) -> cython.int:
    strip: cython.double = (coordinate - dealing.origin) * dealing.per_strip
    return cython.cast(cython.int, min(strip, dealing.last_strip) if strip > 0 else 0)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def deal_range(dealing: Dealing, boxes: cython.pointer[real], start: int64_t, stop: int64_t) -> cython.void:
    """A box goes to every strip that its core touches, so two boxes that could suppress each other meet."""
    i: int64_t
    strip: cython.int
    for i in range(start, stop):
        if dealing.groups[i] < 0:
            continue
        box: cython.pointer[real] = boxes + 4 * i
        low: cython.double = box[dealing.axis]
        high: cython.double = box[dealing.axis + 2]
        inset: cython.double = 0 if is_tiny(box) else (high - low) * dealing.inset
        first: cython.int = strip_of(cython.address(dealing), low + inset)
        last: cython.int = max(first, strip_of(cython.address(dealing), high - inset))
        for strip in range(first, last + 1):
            place: int64_t = dealing.places[strip]
            dealing.places[strip] = place + 1
            if dealing.out_positions != cython.NULL:
                dealing.out_positions[place] = i
                dealing.out_shared[place] = first != last


def deal(
    boxes: cnp.ndarray,
    groups: cnp.ndarray,
    start: int64_t,
    stop: int64_t,
    cuts: object,
    places: cnp.ndarray,
    out: object,
) -> None:
    dealing: Dealing
    dealing.axis, dealing.origin, dealing.per_strip, dealing.inset = cuts
    dealing.last_strip = cnp.PyArray_DIM(places, 0) - 1
    dealing.groups, dealing.places, dealing.out_positions = int32s(groups), int64s(places), cython.NULL
    if out is not None:
        dealing.out_positions, dealing.out_shared = int32s(out[0]), uint8s(out[1])
    data: cython.p_void = data_of(boxes)
    wide: cython.bint = is_double(boxes)
    with cython.nogil:
        if wide:
            deal_range(dealing, cython.cast(cython.p_double, data), start, stop)
        else:
            deal_range(dealing, cython.cast(cython.p_float, data), start, stop)


def gather_verdicts(part_verdicts: cnp.ndarray, positions: cnp.ndarray, verdicts: cnp.ndarray) -> None:
    own, position, out = int32s(part_verdicts), int32s(positions), int32s(verdicts)
    count: int64_t = cnp.PyArray_DIM(positions, 0)
    i: int64_t
    with cython.nogil:
        for i in range(count):
            # Two strips can both settle a shared box only by suppressing it, and either suppressor will do.
            if own[i] != UNDECIDED:
                out[position[i]] = position[own[i]] if own[i] >= 0 else own[i]
