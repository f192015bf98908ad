"""Greedy NMS: the walk through an image's ordered candidates."""

import cython
from cython.cimports import numpy as cnp
from cython.cimports.libc.stdint import int32_t, int64_t, uint8_t

from detpost.kernels.arrays import (
    cache_aligned,
    data_of,
    int32s,
    int64s,
    is_double,
    longest_image,
    new_vector,
    real,
    uint8s,
)
from detpost.kernels.blocks import LANES, NO_SUPPRESSOR, Kept
from detpost.kernels.kept import add, clear, close_index, find_suppressor, open_index
from detpost.kernels.overlap import can_overlap
from detpost.kernels.sweep import Bins, Sweep, lay_out, mark_suppressed

# Verdicts, as in `detpost.engines.contract`. Any other is the position of a suppressor.
UNDECIDED = cython.declare(cython.const[int32_t], -1)
KEPT = cython.declare(cython.const[int32_t], -2)
SKIPPED = cython.declare(cython.const[int32_t], -3)

# A kept box's tag is its position. An undecided box has this added, so that a sure suppressor wins.
UNSURE = cython.declare(cython.const[int32_t], 1 << 30)
MOST_SWEPT = cython.declare(cython.const[int64_t], 65536)  # candidates of one image; more would leave the cache

Walk = cython.struct(
    groups=cython.pointer[int32_t],
    verdicts=cython.pointer[int32_t],
    shared=cython.pointer[uint8_t],  # marks the boxes that reach into another strip, or NULL
    most_undecided=int64_t,
    group_limit=int64_t,
    group_counts=cython.pointer[int32_t],  # NULL where no group can reach the limit
    enough=int32_t,
    threshold=cython.double,
    eta=cython.double,
    thresholds=cython.p_double,  # each group's present one, or NULL where they do not fall
    sweep=Sweep,
    kept=cython.pointer[Kept],
)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def walk_image(walk: Walk, boxes: cython.pointer[real], start: int64_t, stop: int64_t, limit: int64_t) -> cython.bint:
    """False if it gave up, with too many boxes undecided."""
    groups: cython.pointer[int32_t] = walk.groups
    verdicts: cython.pointer[int32_t] = walk.verdicts
    counts: cython.pointer[int32_t] = walk.group_counts
    thresholds: cython.p_double = walk.thresholds
    threshold: real = walk.threshold
    eta: real = walk.eta
    plus_one: cython.bint = walk.kept.plus_one
    wants_best: cython.bint = walk.shared != cython.NULL and walk.enough == 0
    i: int64_t
    for i in range(start, stop):
        verdicts[i] = SKIPPED
    if counts != cython.NULL:
        for i in range(start, stop):
            counts[max(groups[i], 0)] = 0
    if thresholds != cython.NULL:
        for i in range(start, stop):
            thresholds[max(groups[i], 0)] = threshold
    is_plain: cython.bint = not (plus_one or walk.kept.ios or thresholds != cython.NULL)
    sweeping: cython.bint = (
        is_plain
        and stop - start <= MOST_SWEPT
        and lay_out(cython.address(walk.sweep), boxes + 4 * start, groups + start, stop - start)
    )
    if not sweeping:
        clear(walk.kept, boxes + 4 * start, stop - start)
    for i in range(start, stop):
        group: int32_t = groups[i]
        if group < 0 or (counts != cython.NULL and counts[group] >= walk.group_limit):
            continue
        box: cython.pointer[real] = boxes + 4 * i
        tag: int32_t = NO_SUPPRESSOR
        if thresholds != cython.NULL:
            walk.kept.threshold = threshold = thresholds[group]
        if sweeping:
            tag = walk.sweep.suppressors[walk.sweep.slots[i - start]]
        elif can_overlap(box, plus_one):
            tag = find_suppressor(walk.kept, box, group, walk.enough)
        if wants_best and tag < UNSURE and (walk.shared[i] or verdicts[tag] == UNDECIDED):
            tag += UNSURE  # its best suppressor may be in another strip, or may not be kept
        if tag < UNSURE:
            verdicts[i] = tag
            continue
        if walk.shared != cython.NULL and (walk.shared[i] or tag != NO_SUPPRESSOR):
            verdicts[i], tag = UNDECIDED, i if wants_best else i + UNSURE
            walk.most_undecided -= 1
        else:
            verdicts[i], tag = KEPT, i
            limit -= 1
            if counts != cython.NULL:
                counts[group] += 1
            if thresholds != cython.NULL and threshold > 0.5:
                threshold *= eta
                thresholds[group] = threshold
        if limit <= 0 or walk.most_undecided < 0:
            break
        if (threshold < 1 or eta < 1) and can_overlap(box, plus_one):  # no overlap exceeds 1
            if sweeping:
                mark_suppressed(cython.address(walk.sweep), box, group, tag, threshold)
            else:
                add(walk.kept, box, group, tag)
    return walk.most_undecided >= 0


def walk(
    batch: object,
    reach: object,
    longest_sweep: int64_t,
    best_suppressor: cython.bint,
    shared: cnp.ndarray | None,
    most_undecided: int64_t,
) -> cnp.ndarray | None:
    group_count: int64_t
    group_limit: int64_t
    boxes, groups, group_count, offsets, _, group_limit, image_limits, variant = batch
    starts, limits = int64s(offsets), int64s(image_limits)
    limit_step: cython.int = len(image_limits) > 1
    images: int64_t = len(offsets) - 1
    longest: int64_t = longest_image(starts, images)
    image: int64_t
    verdicts = new_vector(len(groups), cnp.NPY_INT32)
    eta: cython.double = variant[2]
    thresholds = new_vector(group_count, cnp.NPY_DOUBLE) if eta < 1 else None

    room: int64_t = (min(longest, MOST_SWEPT) + 2 * LANES) & -LANES | LANES  # an odd count of cache lines
    scratch = new_vector(16 + 13 * room + 3 * group_count, cnp.NPY_INT32)
    words: cython.pointer[int32_t] = cython.cast(cython.pointer[int32_t], cache_aligned(data_of(scratch)))
    by_group: cython.pointer[int32_t] = words + 13 * room
    sweep: Sweep
    sweep.longest, sweep.group_count, sweep.room, sweep.sides = longest_sweep, group_count, room, words
    sweep.groups, sweep.suppressors, sweep.slots = words + 8 * room, words + 9 * room, words + 10 * room
    sweep.bin_starts, sweep.bins = words + 11 * room, cython.cast(cython.pointer[Bins], by_group)
    counts: cython.pointer[int32_t] = by_group + 2 * group_count if group_limit < longest else cython.NULL
    sweep.inset = reach[2]
    kept: Kept
    held = open_index(cython.address(kept), batch, reach, False)
    state: Walk = Walk(
        groups=int32s(groups),
        verdicts=int32s(verdicts),
        shared=uint8s(shared),
        most_undecided=most_undecided,
        group_limit=group_limit,
        group_counts=counts,
        enough=0 if best_suppressor else UNSURE,
        threshold=kept.threshold,
        eta=eta,
        thresholds=cython.cast(cython.p_double, data_of(thresholds)),
        sweep=sweep,
        kept=cython.address(kept),
    )
    singles: cython.p_float = cython.cast(cython.p_float, data_of(boxes))
    doubles: cython.p_double = cython.cast(cython.p_double, data_of(boxes))
    wide: cython.bint = is_double(boxes)
    finished: cython.bint = True
    with cython.nogil:
        for image in range(images):
            if wide:
                finished &= walk_image(state, doubles, starts[image], starts[image + 1], limits[image * limit_step])
            else:
                finished &= walk_image(state, singles, starts[image], starts[image + 1], limits[image * limit_step])
    close_index(cython.address(kept), held)
    return verdicts if finished else None
