"""Turning candidates' stored values into checked corner boxes, and applying the limits before NMS."""

import cython
from cython.cimports import numpy as cnp
from cython.cimports.libc.math import INFINITY
from cython.cimports.libc.stdint import int32_t, int64_t, uint8_t
from cython.cimports.libc.string import memset

from detpost.kernels.activation import exponential
from detpost.kernels.arrays import (
    Span,
    View,
    convert,
    data_of,
    element,
    int32s,
    int64s,
    is_stored_as,
    new_matrix,
    new_vector,
    real,
    uint8s,
    view_of,
)

# These three lists follow the enums of the same names in `detpost.boxes`.
# Encoding
CORNERS = cython.declare(cython.const[cython.int], 0)
CORNER_SIZE = cython.declare(cython.const[cython.int], 1)
CENTER_SIZE = cython.declare(cython.const[cython.int], 2)
LOG_OFFSETS = cython.declare(cython.const[cython.int], 3)
DISTANCES = cython.declare(cython.const[cython.int], 4)  # the last, LINEAR_OFFSETS, is what remains
# Flipped
REFUSE = cython.declare(cython.const[cython.int], 0)
SORT = cython.declare(cython.const[cython.int], 1)
# Flag. A candidate above FLIPPED_ALLOWED takes no part in NMS.
FLIPPED_ALLOWED = cython.declare(cython.const[uint8_t], 1)
PAST_TOP_K = cython.declare(cython.const[uint8_t], 2)
NOT_FINITE = cython.declare(cython.const[uint8_t], 3)
FLIPPED = cython.declare(cython.const[uint8_t], 4)

Decoding = cython.struct(
    columns=View[6],  # the last two, if they have data, say where the box's tile lies
    encoding=cython.int,
    flipped=cython.int,
    priors=cython.p_void,  # centre and size, then four variances
    max_log_size=cython.double,
    bounds=cython.p_double,  # corners to clip the current image's boxes to, or NULL
    agnostic=cython.bint,
    plus_one=cython.bint,
)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def to_corners(decoding: cython.pointer[Decoding], box: cython.pointer[real], row: int64_t) -> cython.void:
    half: real = 0.5
    axis: cython.int
    for axis in range(2):
        center: real = box[axis]
        size: real = box[axis + 2]
        if decoding.encoding == CORNER_SIZE:
            box[axis + 2] = box[axis] + size
            continue
        if decoding.encoding != CENTER_SIZE:
            prior: cython.pointer[real] = cython.cast("real *", decoding.priors) + 8 * row + axis
            center, size = center * prior[4], size * prior[6]
            if decoding.encoding == DISTANCES:
                box[axis], box[axis + 2] = prior[0] - center * prior[2], prior[0] + size * prior[2]
                continue
            if decoding.encoding == LOG_OFFSETS:
                size = decoding.max_log_size if size > decoding.max_log_size else size
                size = exponential(size)
            center, size = center * prior[2] + prior[0], size * prior[2]
        box[axis], box[axis + 2] = center - size * half, center + size * half
        if decoding.plus_one and decoding.encoding == LOG_OFFSETS:  # the far corner is the last pixel inside
            box[axis + 2] -= 1


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def gather_boxes(
    columns: cython.pointer[View],
    slab: int64_t,
    count: int64_t,
    rows: cython.pointer[int64_t],
    labels: cython.pointer[int32_t],
    boxes: cython.pointer[real],
) -> cython.void:
    i: int64_t
    side: cython.int
    starts: cython.p_char[4]
    alike: cython.bint = True
    for side in range(4):
        starts[side] = element(columns + side, slab, 0, 0)
        alike &= is_stored_as(columns + side, boxes) and columns[side].row_step == columns[0].row_step
    if alike and columns[0].class_step == 0:  # so short a loop keeps many cache misses in flight
        step: int64_t = columns[0].row_step
        for i in range(count):
            at: int64_t = rows[i] * step
            for side in range(4):
                boxes[4 * i + side] = cython.cast("real *", starts[side] + at)[0]
        return
    for i in range(count):
        for side in range(4):
            convert(columns + side, element(columns + side, slab, rows[i], labels[i]), 0, 1, boxes + 4 * i + side)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def decode_image(
    decoding: cython.pointer[Decoding],
    slab: int64_t,
    count: int64_t,
    rows: cython.pointer[int64_t],
    labels: cython.pointer[int32_t],
    flags: cython.pointer[uint8_t],
    groups: cython.pointer[int32_t],
    boxes: cython.pointer[real],
) -> cython.void:
    i: int64_t
    side: cython.int
    gather_boxes(decoding.columns, slab, count, rows, labels, boxes)
    if decoding.encoding != CORNERS:
        for i in range(count):
            to_corners(decoding, boxes + 4 * i, rows[i])
    shift: real = 0
    for side in range(2 if decoding.columns[4].data != cython.NULL else 0):
        tiles: cython.pointer[View] = decoding.columns + 4 + side
        for i in range(count):
            convert(tiles, element(tiles, slab, rows[i], 0), 0, 1, cython.address(shift))
            boxes[4 * i + side] += shift
            boxes[4 * i + side + 2] += shift
    # Nearly always nothing is wrong, which a loop with no branches can tell.
    infinity: real = INFINITY
    doubts: int32_t = decoding.bounds != cython.NULL
    label_mask: int32_t = 0 if decoding.agnostic else -1
    for i in range(count):
        width: real = boxes[4 * i + 2] - boxes[4 * i]
        height: real = boxes[4 * i + 3] - boxes[4 * i + 1]
        doubts |= ((width >= 0) & (height >= 0) & (width + height < infinity)) ^ 1 | flags[i]
        groups[i] = labels[i] & label_mask
    if not doubts:
        return
    for i in range(count):
        box: cython.pointer[real] = boxes + 4 * i
        flag: uint8_t = flags[i]
        if flag != PAST_TOP_K:
            if (box[0] - box[0]) + (box[1] - box[1]) + (box[2] - box[2]) + (box[3] - box[3]) != 0:
                flag = NOT_FINITE
            elif box[2] < box[0] or box[3] < box[1]:
                flag = FLIPPED if decoding.flipped == REFUSE else FLIPPED_ALLOWED
                if decoding.flipped == SORT and decoding.encoding == CORNERS:
                    box[0], box[2] = min(box[0], box[2]), max(box[0], box[2])
                    box[1], box[3] = min(box[1], box[3]), max(box[1], box[3])
            if decoding.bounds != cython.NULL and flag <= FLIPPED_ALLOWED:
                for side in range(4):
                    box[side] = min(max(box[side], decoding.bounds[side & 1]), decoding.bounds[2 + (side & 1)])
        flags[i] = flag
        groups[i] = -1 if flag > FLIPPED_ALLOWED else groups[i]


def decode(
    columns: tuple,
    quantization: object,
    spans: cnp.ndarray,
    offsets: cnp.ndarray,
    rows: cnp.ndarray,
    labels: cnp.ndarray,
    flags: cnp.ndarray | None,
    wide: cython.bint,
    encoding: cython.int,
    flipped: cython.int,
    agnostic: cython.bint,
    plus_one: cython.bint,
    priors: cnp.ndarray | None,
    max_log_size: cython.double,
    bounds: cnp.ndarray | None,
) -> tuple:
    decoding: Decoding
    side: cython.int
    for side in range(6):
        decoding.columns[side] = view_of(columns[side] if side < len(columns) else None, quantization)
    decoding.encoding, decoding.flipped, decoding.agnostic = encoding, flipped, agnostic
    decoding.priors, decoding.max_log_size, decoding.plus_one = data_of(priors), max_log_size, plus_one
    count: int64_t = cnp.PyArray_DIM(rows, 0)
    boxes = new_matrix(count, 4, cnp.NPY_DOUBLE if wide else cnp.NPY_FLOAT)
    groups = new_vector(count, cnp.NPY_INT32)
    if flags is None:
        flags = new_vector(count, cnp.NPY_UINT8)
        memset(data_of(flags), 0, count)
    singles: cython.p_float = cython.cast(cython.p_float, data_of(boxes))
    doubles: cython.p_double = cython.cast(cython.p_double, data_of(boxes))
    all_bounds: cython.p_double = cython.cast(cython.p_double, data_of(bounds))
    span: cython.pointer[Span] = cython.cast(cython.pointer[Span], data_of(spans))
    starts, row, label, flag, group = (int64s(offsets), int64s(rows), int32s(labels), uint8s(flags), int32s(groups))
    images: int64_t = cnp.PyArray_DIM(spans, 0)
    image: int64_t
    with cython.nogil:
        for image in range(images):
            decoding.bounds = cython.NULL if all_bounds == cython.NULL else all_bounds + 4 * image
            at: int64_t = starts[image]
            count = starts[image + 1] - at
            if wide:
                decode_image(
                    cython.address(decoding),
                    span[image].slab,
                    count,
                    row + at,
                    label + at,
                    flag + at,
                    group + at,
                    doubles + 4 * at,
                )
            else:
                decode_image(
                    cython.address(decoding),
                    span[image].slab,
                    count,
                    row + at,
                    label + at,
                    flag + at,
                    group + at,
                    singles + 4 * at,
                )
    return boxes, groups, flags


def flag_past_top_k(
    offsets: cnp.ndarray, keys: cnp.ndarray | None, key_count: int64_t, limit: int64_t, flags: cnp.ndarray
) -> None:
    counters = new_vector(key_count, cnp.NPY_INT64)
    seen, starts, key, flag = int64s(counters), int64s(offsets), int32s(keys), uint8s(flags)
    images: int64_t = cnp.PyArray_DIM(offsets, 0) - 1
    image: int64_t
    i: int64_t
    with cython.nogil:
        for image in range(images):
            for i in range(starts[image], starts[image + 1]):
                seen[key[i] if key else 0] = 0
            for i in range(starts[image], starts[image + 1]):
                if flag[i] != PAST_TOP_K:
                    seen[key[i] if key else 0] += 1
                    if seen[key[i] if key else 0] > limit:
                        flag[i] = PAST_TOP_K
