"""For crowds and awkward sizes: an index of kept boxes, so that a candidate meets only its likely suppressors.

A box is filed in hash buckets chosen by its group, its size level and the grid cells near its centre (see
`detpost.engines.contract.Reach`). Every box met gets the exact test, so a hash collision costs time and never
changes a result.
"""

import cython
from cython.cimports import numpy as cnp
from cython.cimports.libc.float import DBL_MAX
from cython.cimports.libc.math import INFINITY, exp2, fabs, log2, sqrt
from cython.cimports.libc.stdint import int32_t, int64_t, uint64_t
from cython.cimports.libc.stdlib import free
from cython.cimports.libc.string import memset

from detpost.kernels.arrays import data_of, int32s, int64s, longest_image, new_vector, real
from detpost.kernels.blocks import LANES, NO_SUPPRESSOR, RUNGS, Hit, Kept, Level, lowest_tag_in_block, pull, push
from detpost.kernels.order import bit_length
from detpost.kernels.overlap import has_area, is_tiny


@cython.cfunc
def open_index(kept: cython.pointer[Kept], batch: object, reach: object, collecting: cython.bint) -> tuple:
    """Gives the arrays that it uses, which must be held until `close_index`."""
    longest: int64_t = longest_image(int64s(batch.offsets), len(batch.offsets) - 1)
    heads = new_vector(1 << bucket_bits_for(longest), cnp.NPY_INT32)
    hits = new_vector(2 * longest, cnp.NPY_INT64) if collecting else None
    last_hit = new_vector(len(batch.groups), cnp.NPY_INT32) if collecting else None
    if collecting:
        last_hit.fill(0)
    kept.threshold, kept.lanes, kept.heads = batch.threshold, LANES, int32s(heads)
    kept.ios, kept.plus_one, _ = batch.variant
    kept.hits, kept.last_hit, kept.searches = cython.cast(cython.pointer[Hit], data_of(hits)), int32s(last_hit), 0
    kept.least_ratio, _, _, kept.kept_inset, kept.query_inset = reach
    kept.memory, kept.links, kept.block_room, kept.out_of_memory = cython.NULL, cython.NULL, 0, False
    return heads, hits, last_hit


@cython.cfunc
def close_index(kept: cython.pointer[Kept], held: tuple) -> None:
    free(kept.memory)
    free(kept.links)
    if kept.out_of_memory:
        raise MemoryError


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def bucket_bits_for(count: int64_t) -> cython.int:
    return bit_length(count // 8 + 1)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def spacing_of(boxes: cython.pointer[real], count: int64_t) -> cython.double:
    """About the distance between neighbours where boxes are densest, from the closest pairs of a sample."""
    closest: cython.double[3] = [INFINITY, INFINITY, INFINITY]
    step: int64_t = 4 * (count // 64)
    i: int64_t
    j: int64_t
    rank: cython.int
    for i in range(64):
        for j in range(i):
            apart: cython.double = fabs(boxes[i * step] - boxes[j * step]) + fabs(
                boxes[i * step + 1] - boxes[j * step + 1]
            )
            for rank in range(3 if apart < closest[2] else 0):
                closest[rank], apart = min(apart, closest[rank]), max(apart, closest[rank])
    return 37 * closest[2] / sqrt(count) if closest[2] < 1e300 else 0  # 37 makes it so for evenly strewn boxes


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def clear(kept: cython.pointer[Kept], boxes: cython.pointer[real], count: int64_t) -> cython.void:
    """Readies it for these candidates, with their typical size in the middle of the middle rung."""
    bucket_bits: cython.int = bucket_bits_for(count)
    memset(kept.heads, 0xFF, cython.sizeof(int32_t) << bucket_bits)
    kept.bucket_shift = 64 - bucket_bits
    kept.block_count = kept.level_count = 0
    kept.free_block = -1
    # A query that covers an area would probe many empty cells if they were much finer than the boxes are dense.
    kept.finest = 1.5 * spacing_of(boxes, count) if kept.query_inset < 0.5 and count > 512 else 0
    axis: cython.int
    for axis in range(2):
        log_sum: cython.double = 0
        sampled: cython.int = 0
        i: int64_t = 0
        while i < count:
            usable: cython.bint = has_area(boxes + 4 * i)
            log_sum += log2(boxes[4 * i + 2 + axis] - boxes[4 * i + axis]) if usable else 0
            sampled += usable
            i += count // 32 + 1 if usable else 1
        kept.lowest_rung[axis] = max(exp2(log_sum / max(sampled, 1) - RUNGS - 1), 1e-300)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def cell_of(coordinate: cython.double, per_cell: cython.double) -> int64_t:
    """Never falls as the coordinate rises, which is all that exactness needs."""
    coordinate = min(max(coordinate, -DBL_MAX), DBL_MAX)  # a reach can overflow
    return cython.cast(int64_t, min(max(coordinate * per_cell, -1e18), 1e18))


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def bucket_of(kept: cython.pointer[Kept], group: int64_t, level: int64_t, x: uint64_t, y: uint64_t) -> uint64_t:
    mixed: uint64_t = x * cython.cast(uint64_t, 0x1E3779B97F4A7C15) * 5 + y * cython.cast(uint64_t, 0x6C8E9CF570932BD5)
    mixed += cython.cast(uint64_t, group * 256 + level) * cython.cast(uint64_t, 0x2545F4914F6CDD1D)
    return mixed >> kept.bucket_shift


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def level_for(kept: cython.pointer[Kept], size: cython.p_double) -> cython.pointer[Level]:
    rungs = cython.declare(cython.int[2])
    axis: cython.int
    for axis in range(2):
        ratio: cython.double = max(size[axis], kept.finest) / kept.lowest_rung[axis]
        exponent: cython.int = (cython.cast(cython.pointer[uint64_t], cython.address(ratio))[0] >> 52) - 1023
        rungs[axis] = min(max(exponent, 0) // 2, RUNGS - 1)
    number: cython.int = rungs[0] * RUNGS + rungs[1]
    place: cython.int
    for place in range(kept.level_count):
        if kept.levels[place].number == number:
            return kept.levels + place
    # Where a query covers an area, coarse levels come first: a hit there spares the many probes of a fine
    # level. Where it is a point, the earliest level is likely the fullest, and so the best first try.
    place = kept.level_count
    kept.level_count += 1
    while place > 0 and kept.query_inset < 0.5 and kept.levels[place - 1].coarseness < rungs[0] + rungs[1]:
        kept.levels[place] = kept.levels[place - 1]
        place -= 1
    level: cython.pointer[Level] = kept.levels + place
    level.number, level.coarseness = number, rungs[0] + rungs[1]
    level.least_area, level.most_area = INFINITY, 0
    for axis in range(2):
        longest: cython.double = kept.lowest_rung[axis] * (cython.cast(int64_t, 4) << (2 * rungs[axis]))
        cell: cython.double = 1.5 * longest * (1 - 2 * kept.kept_inset)
        # The top rung has no longest size, so it is one cell.
        level.per_cell[axis] = 0 if rungs[axis] == RUNGS - 1 else min(1 / cell, 1e300)
        level.smallest[axis], level.largest[axis] = INFINITY, 0
    return level


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def visit_cells(
    kept: cython.pointer[Kept], box: cython.pointer[real], group: int32_t, tag: int32_t, adding: cython.bint
) -> cython.void:
    size = cython.declare(cython.double[2], [box[2] - box[0], box[3] - box[1]])
    level: cython.pointer[Level] = level_for(kept, size)
    level.least_area = min(level.least_area, size[0] * size[1])
    level.most_area = max(level.most_area, size[0] * size[1])
    first = cython.declare(int64_t[2])
    last = cython.declare(int64_t[2])
    axis: cython.int
    for axis in range(2):
        level.smallest[axis] = min(level.smallest[axis], size[axis])
        level.largest[axis] = max(level.largest[axis], size[axis])
        first[axis] = cell_of(box[axis] + size[axis] * kept.kept_inset, level.per_cell[axis])
        last[axis] = cell_of(box[axis + 2] - size[axis] * kept.kept_inset, level.per_cell[axis])
    x: int64_t
    y: int64_t
    for y in range(first[1], last[1] + 1):
        for x in range(first[0], last[0] + 1):
            if adding:
                push(kept, bucket_of(kept, group, level.number, x, y), box, group, tag)
            else:
                pull(kept, bucket_of(kept, group, level.number, x, y), box, tag)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def add(kept: cython.pointer[Kept], box: cython.pointer[real], group: int32_t, tag: int32_t) -> cython.void:
    """Only for a box that `can_overlap`."""
    visit_cells(kept, box, group, tag, True)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def remove(kept: cython.pointer[Kept], box: cython.pointer[real], group: int32_t, tag: int32_t) -> cython.void:
    visit_cells(kept, box, group, tag, False)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def search_chain(
    kept: cython.pointer[Kept], bucket: uint64_t, box: cython.pointer[real], group: int32_t, enough: int32_t
) -> int32_t:
    lowest: int32_t = NO_SUPPRESSOR
    block: int32_t = kept.heads[bucket]
    while block >= 0 and lowest >= enough:
        lowest = min(lowest, lowest_tag_in_block(kept, block, box, group))
        block = kept.links[block].next
    return lowest


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def search_everything(
    kept: cython.pointer[Kept], box: cython.pointer[real], group: int32_t, enough: int32_t
) -> int32_t:
    lowest: int32_t = NO_SUPPRESSOR
    block: int64_t
    for block in range(kept.block_count):
        lowest = min(lowest, lowest_tag_in_block(kept, block, box, group))
        if lowest < enough:
            break
    return lowest


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def find_suppressor(kept: cython.pointer[Kept], box: cython.pointer[real], group: int32_t, enough: int32_t) -> int32_t:
    """The lowest tag among the box's suppressors, or the first one found that is below `enough`."""
    if kept.least_ratio > 0 and is_tiny(box):
        return search_everything(kept, box, group, enough)
    width: cython.double = box[2] - box[0]
    height: cython.double = box[3] - box[1]
    ratio: cython.double = kept.least_ratio
    inset: cython.double = kept.query_inset
    lowest: int32_t = NO_SUPPRESSOR
    place: cython.int
    x: int64_t
    y: int64_t
    for place in range(kept.level_count):
        level: cython.pointer[Level] = kept.levels + place
        if (
            (level.largest[0] < width * ratio)
            | (level.largest[1] < height * ratio)
            | (level.most_area < width * height * ratio)
            | (level.smallest[0] * ratio > width)
            | (level.smallest[1] * ratio > height)
            | (level.least_area * ratio > width * height)
        ):
            continue
        left: int64_t = cell_of(box[0] + width * inset, level.per_cell[0])
        top: int64_t = cell_of(box[1] + height * inset, level.per_cell[1])
        if inset == 0.5:
            lowest = min(
                lowest, search_chain(kept, bucket_of(kept, group, level.number, left, top), box, group, enough)
            )
            if lowest < enough:
                return lowest
            continue
        right: int64_t = cell_of(box[2] - width * inset, level.per_cell[0])
        bottom: int64_t = cell_of(box[3] - height * inset, level.per_cell[1])
        if (right - left + 1.0) * (bottom - top + 1.0) > kept.block_count:
            return search_everything(kept, box, group, enough)
        for y in range(top, bottom + 1):
            for x in range(left, right + 1):
                lowest = min(lowest, search_chain(kept, bucket_of(kept, group, level.number, x, y), box, group, enough))
                if lowest < enough:
                    return lowest
    return lowest


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def collect_overlaps(kept: cython.pointer[Kept], box: cython.pointer[real], group: int32_t) -> int64_t:
    """Puts every box above the threshold in `hits`, and returns their number."""
    kept.hit_count = 0
    kept.searches += 1
    find_suppressor(kept, box, group, 0)
    return kept.hit_count
