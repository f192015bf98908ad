"""The overlap of two boxes."""

import cython
from cython.cimports.libc.math import INFINITY

from detpost.kernels.arrays import real


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def overlap_of(
    left: real,
    top: real,
    right: real,
    bottom: real,
    x1: real,
    y1: real,
    x2: real,
    y2: real,
    plus_one: cython.bint,
    ios: cython.bint,
) -> real:
    """The rule's steps in the rule's order. Any other order rounds differently at the threshold."""
    zero: real = 0
    extra: real = 1 if plus_one else -zero  # the one value whose addition a compiler may leave out
    width: real = min(right, x2) - max(left, x1)
    height: real = min(bottom, y2) - max(top, y1)
    shared: real = (zero if width < zero else width + extra) * (zero if height < zero else height + extra)
    one: real = (right - left + extra) * (bottom - top + extra)
    other: real = (x2 - x1 + extra) * (y2 - y1 + extra)
    return shared / (min(one, other) if ios else (one + other) - shared)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def has_area(box: cython.pointer[real]) -> cython.bint:
    """Any other box has an IoU of 0 or NaN with every box."""
    area: real = (box[2] - box[0]) * (box[3] - box[1])
    return (box[2] > box[0]) & (area > 0) & (area < INFINITY)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def can_overlap(box: cython.pointer[real], plus_one: cython.bint) -> cython.bint:
    if plus_one:
        return (box[2] >= box[0]) & (box[3] >= box[1]) & ((box[2] - box[0]) * (box[3] - box[1]) < INFINITY)
    return has_area(box)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def is_tiny(box: cython.pointer[real]) -> cython.bint:
    """Near underflow the computed IoU can far exceed the true one, so `Reach` does not hold."""
    return (box[2] - box[0]) * (box[3] - box[1]) < (1e-28 if cython.sizeof(box[0]) == 4 else 1e-290)
