"""The IoU test."""

import cython
from cython.cimports.libc.math import INFINITY

from detpost.kernels.arrays import real


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def iou(left: real, top: real, right: real, bottom: real, x1: real, y1: real, x2: real, y2: real) -> real:
    """The rule's steps in the rule's order. Any other order rounds differently at the threshold."""
    zero: real = 0
    width: real = min(right, x2) - max(left, x1)
    height: real = min(bottom, y2) - max(top, y1)
    shared: real = max(zero, width) * max(zero, height)
    return shared / (((right - left) * (bottom - top) + (x2 - x1) * (y2 - y1)) - shared)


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
def is_tiny(box: cython.pointer[real]) -> cython.bint:
    """Near underflow the computed IoU can far exceed the true one, so `Reach` does not hold."""
    return (box[2] - box[0]) * (box[3] - box[1]) < (1e-28 if cython.sizeof(box[0]) == 4 else 1e-290)
