"""The usual way to find suppressors: each kept box marks those it suppresses, in one vector loop.

Candidates are laid out by group, and within it in bins along one axis, so the loop covers only those whose
centres are in reach. It has no searching and no branches. Where the loops would be long, `kept` takes over.
"""

import cython
from cython.cimports.libc.math import INFINITY
from cython.cimports.libc.stdint import int32_t, int64_t
from cython.cimports.libc.string import memset

from detpost.kernels.arrays import real
from detpost.kernels.blocks import LANES, NO_SUPPRESSOR
from detpost.kernels.overlap import has_area, is_tiny, overlap_of

BIN_SIZE = cython.declare(cython.const[cython.int], 8)
SAMPLES = cython.declare(cython.const[cython.int], 16)

Bins = cython.struct(first=int32_t, count=int32_t)
Slots = cython.struct(first=int64_t, stop=int64_t)

Sweep = cython.struct(
    longest=int64_t,  # the typical loop, in boxes, up to which sweeping pays
    inset=cython.double,  # Reach.center_inset
    group_count=int64_t,
    room=int64_t,  # the length of each array by slot
    sides=cython.p_void,  # x1, y1, x2 and y2 of each slot
    groups=cython.pointer[int32_t],
    suppressors=cython.pointer[int32_t],
    slots=cython.pointer[int32_t],  # where each candidate lies
    bin_starts=cython.pointer[int32_t],
    bins=cython.pointer[Bins],  # by group
    axis=cython.int,
    origin=cython.double,
    scale=cython.double,
)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def bin_of(coordinate: real, origin: real, scale: real, bins: Bins) -> int32_t:
    """Never falls as the coordinate rises, which is all that exactness needs."""
    zero: real = 0
    almost_one: real = 0.999
    share: real = (coordinate - origin) * scale
    count: real = bins.count
    return bins.first + cython.cast(int32_t, min(share if share > zero else zero, almost_one) * count)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def slots_in_reach(sweep: cython.pointer[Sweep], box: cython.pointer[real], group: int32_t) -> Slots:
    low: real = box[sweep.axis]
    high: real = box[sweep.axis + 2]
    origin: real = sweep.origin
    scale: real = sweep.scale
    inset: real = sweep.inset
    inset *= high - low
    bins: Bins = sweep.bins[group]
    if is_tiny(box) or not inset > -INFINITY:
        return Slots(sweep.bin_starts[bins.first], sweep.bin_starts[bins.first + bins.count])
    low, high = low + inset, high - inset
    return Slots(
        sweep.bin_starts[bin_of(low, origin, scale, bins)], sweep.bin_starts[bin_of(high, origin, scale, bins) + 1]
    )


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def choose_axis(sweep: cython.pointer[Sweep], boxes: cython.pointer[real], count: int64_t) -> cython.void:
    """The one along which a sample is spread over more box lengths."""
    most_room: cython.double = 0
    sweep.axis, sweep.origin, sweep.scale = 0, 0, 0
    axis: cython.int
    for axis in range(2):
        low: cython.double = INFINITY
        high: cython.double = -INFINITY
        lengths: cython.double = 0
        i: int64_t = 0
        while i < count:
            if has_area(boxes + 4 * i):
                low, high = min(low, boxes[4 * i + axis]), max(high, boxes[4 * i + 2 + axis])
                lengths += boxes[4 * i + 2 + axis] - boxes[4 * i + axis]
            i += count // (4 * SAMPLES if count > 2000 else SAMPLES) + 1
        if lengths > 0 and (high - low) / lengths > most_room and 1e-30 < high - low < 1e30:
            most_room = (high - low) / lengths
            sweep.axis, sweep.origin, sweep.scale = axis, low - (high - low) / 32, 0.94 / (high - low)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def share_out_bins(sweep: cython.pointer[Sweep], groups: cython.pointer[int32_t], count: int64_t) -> int32_t:
    """Gives each group that is present bins in proportion to its size, and returns how many in all."""
    bins: cython.pointer[Bins] = sweep.bins
    if sweep.group_count == 1:
        bins[0] = Bins(0, count // BIN_SIZE + 1)
        return bins[0].count
    i: int64_t
    for i in range(count):
        bins[max(groups[i], 0)] = Bins(-1, 0)
    for i in range(count):
        bins[max(groups[i], 0)].count += 1
    total: int32_t = 0
    for i in range(count):
        own: cython.pointer[Bins] = bins + max(groups[i], 0)
        if own.first < 0:
            own[0] = Bins(total, own.count // BIN_SIZE + 1)
            total += own.count
    return total


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def lay_out(
    sweep: cython.pointer[Sweep], boxes: cython.pointer[real], groups: cython.pointer[int32_t], count: int64_t
) -> cython.bint:
    """Fills the arrays, unless a sample shows that the loops would be too long."""
    choose_axis(sweep, boxes, count)
    bin_count: int32_t = share_out_bins(sweep, groups, count)
    slots: cython.pointer[int32_t] = sweep.slots
    starts: cython.pointer[int32_t] = sweep.bin_starts
    along: cython.pointer[real] = boxes + sweep.axis
    origin: real = sweep.origin
    scale: real = sweep.scale
    half: real = 0.5
    i: int64_t
    memset(starts, 0, (bin_count + 2) * cython.sizeof(int32_t))
    bins: cython.pointer[Bins] = sweep.bins
    for i in range(count):
        center: real = along[4 * i] + (along[4 * i + 2] - along[4 * i]) * half
        own: int32_t = bin_of(center, origin, scale, bins[max(groups[i], 0)])
        slots[i] = own
        starts[own + 2] += 1
    for i in range(bin_count):
        starts[i + 2] += starts[i + 1]
    for i in range(count):  # which moves each bin's start from its own entry + 1 into its own entry
        own = slots[i] + 1
        slot: int32_t = starts[own]
        starts[own], slots[i] = slot + 1, slot

    swept: int64_t = 0
    i = 0
    while i < count and count > sweep.longest:
        if groups[i] >= 0 and has_area(boxes + 4 * i):
            reach: Slots = slots_in_reach(sweep, boxes + 4 * i, groups[i])
            swept += reach.stop - reach.first
        i += count // SAMPLES + 1
    if swept > sweep.longest * SAMPLES:
        return False

    sides: cython.pointer[real] = cython.cast("real *", sweep.sides)
    own_groups: cython.pointer[int32_t] = sweep.groups
    suppressors: cython.pointer[int32_t] = sweep.suppressors
    room: int64_t = sweep.room
    side: cython.int
    for i in range(count):
        slot = slots[i]
        own_groups[slot] = groups[i]
        for side in range(4):
            sides[side * room + slot] = boxes[4 * i + side]
    for i in range(count, count + LANES):  # a loop runs on to a whole number of vectors
        own_groups[i] = -1
        for side in range(4):
            sides[side * room + i] = 0
    for i in range(count + LANES):
        suppressors[i] = NO_SUPPRESSOR
    return True


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def mark_suppressed(
    sweep: cython.pointer[Sweep], box: cython.pointer[real], group: int32_t, tag: int32_t, threshold: real
) -> cython.void:
    """Better boxes get marked too, but they already have their verdicts."""
    reach: Slots = slots_in_reach(sweep, box, group)
    first: int64_t = reach.first & -LANES
    sides: cython.pointer[real] = cython.cast("real *", sweep.sides) + first
    groups: cython.pointer[int32_t] = sweep.groups + first
    suppressors: cython.pointer[int32_t] = sweep.suppressors + first
    room: int64_t = sweep.room
    x1: real = box[0]
    y1: real = box[1]
    x2: real = box[2]
    y2: real = box[3]
    i: int64_t
    for i in range((reach.stop - first + LANES - 1) & -LANES):
        overlap: real = overlap_of(
            sides[i], sides[room + i], sides[2 * room + i], sides[3 * room + i], x1, y1, x2, y2, False, False
        )
        suppressors[i] = min(suppressors[i], tag if (overlap > threshold) & (groups[i] == group) else NO_SUPPRESSOR)
