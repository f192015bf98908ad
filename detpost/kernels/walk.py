"""Greedy NMS: the walk through an image's ordered candidates."""

import cython
from cython.cimports import numpy as cnp
from cython.cimports.libc.math import INFINITY, exp2, log2
from cython.cimports.libc.stdint import int32_t, int64_t, uint8_t
from cython.cimports.libc.stdlib import free

from detpost.kernels.arrays import data_of, int32s, int64s, is_double, new_vector, real, uint8s
from detpost.kernels.kept import FLAT_BUCKETS, LANES, NO_SUPPRESSOR, RUNGS, Kept, add, clear, find_suppressor
from detpost.kernels.order import bit_length

# Verdicts, as in `detpost.engines.contract`. Any other is the position of a suppressor.
KEPT = cython.declare(cython.const[int32_t], -2)
SKIPPED = cython.declare(cython.const[int32_t], -3)
UNDECIDED = cython.declare(cython.const[int32_t], -1)

# A kept box's tag is its position. An undecided box has this added, so that a sure suppressor wins.
UNSURE = cython.declare(cython.const[int32_t], 1 << 30)
LONGEST_FLAT_CHAIN = cython.declare(cython.const[cython.int], 3)

Walk = cython.struct(
    groups=cython.pointer[int32_t],
    verdicts=cython.pointer[int32_t],
    shared=cython.pointer[uint8_t],  # marks the boxes that reach into another strip, or NULL
    most_undecided=int64_t,
    group_limit=int64_t,
    group_counts=cython.pointer[int32_t],  # NULL where no group can reach the limit
    enough=int32_t,
)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def has_area(box: cython.pointer[real]) -> cython.bint:
    """Any other box has an IoU of 0 or NaN with every box."""
    area: real = (box[2] - box[0]) * (box[3] - box[1])
    return (box[2] > box[0]) & (area > 0) & (area < INFINITY)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def bucket_bits_for(count: int64_t) -> cython.int:
    return bit_length(max(count // 8, FLAT_BUCKETS - 1))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def move_to_grid(
    walk: cython.pointer[Walk],
    kept: cython.pointer[Kept],
    boxes: cython.pointer[real],
    start: int64_t,
    done: int64_t,
    stop: int64_t,
) -> cython.void:
    """Files the boxes kept so far anew, with a sample's typical size in the middle of the middle rung."""
    i: int64_t
    axis: cython.int
    for axis in range(2):
        log_sum: cython.double = 0
        sampled: cython.int = 0
        i = done - 1  # just kept, so the sample is never empty
        while i < stop:
            if has_area(boxes + 4 * i):
                log_sum += log2(boxes[4 * i + 2 + axis] - boxes[4 * i + axis])
                sampled += 1
            i += (stop - done) // 24 + 1
        kept.lowest_rung[axis] = max(exp2(log_sum / sampled - RUNGS - 1), 1e-300)
    clear(kept, bucket_bits_for(stop - start), True)
    for i in range(start, done):
        if (walk.verdicts[i] == KEPT or walk.verdicts[i] == UNDECIDED) and has_area(boxes + 4 * i):
            add(kept, boxes + 4 * i, walk.groups[i], i if walk.verdicts[i] == KEPT else i + UNSURE)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def walk_image(
    walk: cython.pointer[Walk],
    kept: cython.pointer[Kept],
    boxes: cython.pointer[real],
    start: int64_t,
    stop: int64_t,
    limit: int64_t,
) -> cython.void:
    groups: cython.pointer[int32_t] = walk.groups
    verdicts: cython.pointer[int32_t] = walk.verdicts
    counts: cython.pointer[int32_t] = walk.group_counts
    i: int64_t
    for i in range(start, stop):
        verdicts[i] = SKIPPED
    if counts != cython.NULL:
        for i in range(start, stop):
            counts[max(groups[i], 0)] = 0
    clear(kept, bucket_bits_for(0), False)
    kept_count: int64_t = 0
    for i in range(start, stop):
        group: int32_t = groups[i]
        if group < 0 or (counts != cython.NULL and counts[group] >= walk.group_limit):
            continue
        if kept_count >= limit or walk.most_undecided < 0:
            return
        box: cython.pointer[real] = boxes + 4 * i
        overlaps: cython.bint = has_area(box) and kept.threshold < 1  # no IoU exceeds 1
        tag: int32_t = find_suppressor(kept, box, group, walk.enough) if overlaps else NO_SUPPRESSOR
        if tag < UNSURE:
            verdicts[i] = tag
            continue
        if walk.shared != cython.NULL and (walk.shared[i] or tag != NO_SUPPRESSOR):
            verdicts[i], tag = UNDECIDED, i + UNSURE
            walk.most_undecided -= 1
        else:
            verdicts[i], tag = KEPT, i
            kept_count += 1
            if counts != cython.NULL:
                counts[group] += 1
        # Refiling does not pay for the last few boxes.
        if overlaps and add(kept, box, group, tag) > LONGEST_FLAT_CHAIN and stop - i > 4 * LANES:
            move_to_grid(walk, kept, boxes, start, i + 1, stop)


def walk(
    boxes: cnp.ndarray,
    groups: cnp.ndarray,
    group_count: int64_t,
    offsets: cnp.ndarray,
    threshold: cython.double,
    reach: object,
    group_limit: int64_t,
    image_limits: cnp.ndarray,
    best_suppressor: cython.bint,
    shared: cnp.ndarray | None,
    most_undecided: int64_t,
) -> cnp.ndarray:
    starts, limits = int64s(offsets), int64s(image_limits)
    limit_step: cython.int = cnp.PyArray_DIM(image_limits, 0) > 1
    images: int64_t = cnp.PyArray_DIM(offsets, 0) - 1
    longest: int64_t = 0
    image: int64_t
    for image in range(images):
        longest = max(longest, starts[image + 1] - starts[image])
    verdicts = new_vector(cnp.PyArray_DIM(boxes, 0), cnp.NPY_INT32)
    heads = new_vector(1 << bucket_bits_for(longest), cnp.NPY_INT32)
    counts = new_vector(group_count, cnp.NPY_INT32) if group_limit < longest else None
    state: Walk = Walk(
        int32s(groups),
        int32s(verdicts),
        uint8s(shared),
        most_undecided,
        group_limit,
        int32s(counts),
        0 if best_suppressor else UNSURE,
    )
    kept: Kept
    kept.threshold, kept.lanes, kept.heads = threshold, LANES, int32s(heads)
    kept.least_ratio, kept.kept_inset, kept.query_inset = reach[0], reach[2], reach[3]
    kept.memory, kept.links, kept.block_room, kept.out_of_memory = cython.NULL, cython.NULL, 0, False
    singles: cython.p_float = cython.cast(cython.p_float, data_of(boxes))
    doubles: cython.p_double = cython.cast(cython.p_double, data_of(boxes))
    wide: cython.bint = is_double(boxes)
    with cython.nogil:
        for image in range(images):
            limit: int64_t = limits[image * limit_step]
            if wide:
                walk_image(
                    cython.address(state),
                    cython.address(kept),
                    doubles,
                    starts[image],
                    starts[image + 1],
                    limit,
                )
            else:
                walk_image(
                    cython.address(state),
                    cython.address(kept),
                    singles,
                    starts[image],
                    starts[image + 1],
                    limit,
                )
        free(kept.memory)
        free(kept.links)
    if kept.out_of_memory:
        raise MemoryError
    return verdicts if state.most_undecided >= 0 else None
