"""For crowds and awkward sizes: an index of kept boxes, so that a candidate meets only its likely suppressors.

Boxes lie in blocks, coordinate by coordinate, so one vector operation tests a whole block. Blocks hang in
chains from hash buckets, chosen by a box's group, its size level and the grid cells near its centre (see
`detpost.engines.contract.Reach`). Every box met gets the exact test, so a hash collision costs time and never
changes a result.
"""

import cython
from cython.cimports import numpy as cnp
from cython.cimports.libc.float import DBL_MAX
from cython.cimports.libc.math import INFINITY, exp2, fabs, log2, sqrt
from cython.cimports.libc.stdint import int32_t, int64_t, uint64_t
from cython.cimports.libc.stdlib import free, malloc, realloc
from cython.cimports.libc.string import memcpy, memset

from detpost.kernels.arrays import cache_aligned, data_of, int32s, int64s, longest_image, new_vector, real
from detpost.kernels.order import bit_length
from detpost.kernels.overlap import has_area, is_tiny, overlap_of

LANES = cython.declare(cython.const[cython.int], 16)
RUNGS = cython.declare(cython.const[cython.int], 16)  # sizes an axis, each four times the last
NO_SUPPRESSOR = cython.declare(cython.const[int32_t], 0x7FFFFFFF)

Link = cython.struct(next=int32_t, filled=int32_t)
Hit = cython.struct(overlap=cython.double, tag=int32_t)

# The boxes whose width is on one rung and whose height is on another. Pairs are (x, y).
Level = cython.struct(
    number=cython.int,
    coarseness=cython.int,
    per_cell=cython.double[2],
    smallest=cython.double[2],
    largest=cython.double[2],
    least_area=cython.double,
    most_area=cython.double,
)

Kept = cython.struct(
    threshold=cython.double,
    plus_one=cython.bint,
    ios=cython.bint,
    hits=cython.pointer[Hit],  # receives every box above the threshold, or NULL if a search only wants the best
    hit_count=int64_t,
    searches=int32_t,
    last_hit=cython.pointer[int32_t],  # by tag: the search that last met it, since a box may lie in several cells
    lanes=cython.int,  # LANES, but as a run-time value: compilers unroll a constant loop instead of vectorising
    least_ratio=cython.double,
    kept_inset=cython.double,
    query_inset=cython.double,
    memory=cython.p_char,
    blocks=cython.p_char,  # `memory`, aligned to a cache line
    links=cython.pointer[Link],
    block_count=int64_t,
    block_room=int64_t,
    free_block=int32_t,
    out_of_memory=cython.bint,
    heads=cython.pointer[int32_t],
    bucket_shift=cython.int,
    lowest_rung=cython.double[2],
    finest=cython.double,  # smaller sizes share this size's rung
    levels=Level[256],  # those in use
    level_count=cython.int,
)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def block_at(kept: cython.pointer[Kept], block: int64_t, box: cython.pointer[real]) -> cython.pointer[real]:
    """LANES each of x1, y1, x2 and y2, then as many groups and tags. `box` only gives the type."""
    return cython.cast("real *", kept.blocks + block * LANES * (4 * cython.sizeof(box[0]) + 8))


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def test_lanes(
    kept: cython.pointer[Kept],
    sides: cython.pointer[real],
    box: cython.pointer[real],
    group: int32_t,
    plus_one: cython.bint,
    ios: cython.bint,
    overlaps: cython.pointer[real],
) -> int32_t:
    """The lowest tag above the threshold. `overlaps`, if given, gets 0 for the lanes that are not."""
    numbers: cython.pointer[int32_t] = cython.cast(cython.pointer[int32_t], sides + 4 * LANES)
    x1: real = box[0]
    y1: real = box[1]
    x2: real = box[2]
    y2: real = box[3]
    threshold: real = kept.threshold
    zero: real = 0
    lowest: int32_t = NO_SUPPRESSOR
    i: cython.int
    for i in range(kept.lanes):
        overlap: real = overlap_of(
            sides[i], sides[LANES + i], sides[2 * LANES + i], sides[3 * LANES + i], x1, y1, x2, y2, plus_one, ios
        )
        misses: int32_t = ((overlap > threshold) & (numbers[i] == group)) - 1
        lowest = min(lowest, numbers[LANES + i] | (misses & NO_SUPPRESSOR))
        if overlaps != cython.NULL:
            overlaps[i] = zero if misses else overlap
    return lowest


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def test_block_fully(
    kept: cython.pointer[Kept], sides: cython.pointer[real], box: cython.pointer[real], group: int32_t
) -> int32_t:
    overlaps: real[16]
    lowest: int32_t = test_lanes(kept, sides, box, group, kept.plus_one, kept.ios, cython.address(overlaps[0]))
    if kept.hits != cython.NULL and lowest != NO_SUPPRESSOR:
        tags: cython.pointer[int32_t] = cython.cast(cython.pointer[int32_t], sides + 4 * LANES) + LANES
        i: cython.int
        for i in range(LANES):
            if overlaps[i] > 0 and kept.last_hit[tags[i]] != kept.searches:
                kept.last_hit[tags[i]] = kept.searches
                kept.hits[kept.hit_count] = Hit(overlaps[i], tags[i])
                kept.hit_count += 1
    return lowest


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def lowest_tag_in_block(
    kept: cython.pointer[Kept], block: int64_t, box: cython.pointer[real], group: int32_t
) -> int32_t:
    if kept.plus_one | kept.ios | (kept.hits != cython.NULL):
        return test_block_fully(kept, block_at(kept, block, box), box, group)
    no_overlaps: cython.pointer[real] = cython.NULL
    return test_lanes(kept, block_at(kept, block, box), box, group, False, False, no_overlaps)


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
@cython.nogil
@cython.exceptval(check=False)
def grow(kept: cython.pointer[Kept], block_size: int64_t) -> cython.bint:
    room: int64_t = max(32, 2 * kept.block_room)
    links: cython.p_void = realloc(kept.links, room * cython.sizeof(Link))
    if links != cython.NULL:
        kept.links = cython.cast(cython.pointer[Link], links)
    memory: cython.p_char = cython.cast(cython.p_char, malloc(room * block_size + 64))
    if links == cython.NULL or memory == cython.NULL:
        free(memory)
        kept.out_of_memory = True
        return False
    blocks: cython.p_char = cache_aligned(memory)
    if kept.block_count:
        memcpy(blocks, kept.blocks, kept.block_count * block_size)
    free(kept.memory)
    kept.memory, kept.blocks, kept.block_room = memory, blocks, room
    return True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def push(
    kept: cython.pointer[Kept], bucket: uint64_t, box: cython.pointer[real], group: int32_t, tag: int32_t
) -> cython.void:
    block: int32_t = kept.heads[bucket]
    if block < 0 or kept.links[block].filled == LANES:
        block_size: int64_t = LANES * (4 * cython.sizeof(box[0]) + 8)
        fresh: int32_t = kept.free_block
        if fresh >= 0:
            kept.free_block = kept.links[fresh].next
        elif kept.block_count < kept.block_room or grow(kept, block_size):
            fresh = kept.block_count
            kept.block_count += 1
        else:
            return
        kept.links[fresh] = Link(block, 0)
        block = kept.heads[bucket] = fresh
        memset(block_at(kept, block, box), 0, block_size)
        memset(block_at(kept, block, box) + 4 * LANES, 0xFF, LANES * cython.sizeof(int32_t))  # of no group
    lane: int32_t = kept.links[block].filled
    kept.links[block].filled = lane + 1
    sides: cython.pointer[real] = block_at(kept, block, box)
    numbers: cython.pointer[int32_t] = cython.cast(cython.pointer[int32_t], sides + 4 * LANES)
    side: cython.int
    for side in range(4):
        sides[side * LANES + lane] = box[side]
    numbers[lane], numbers[LANES + lane] = group, tag


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def pull(kept: cython.pointer[Kept], bucket: uint64_t, box: cython.pointer[real], tag: int32_t) -> cython.void:
    """Takes a box out of a chain, and moves the chain's newest entry into its place."""
    head: int32_t = kept.heads[bucket]
    block: int32_t = head
    lane: cython.int
    side: cython.int
    while block >= 0:
        sides: cython.pointer[real] = block_at(kept, block, box)
        numbers: cython.pointer[int32_t] = cython.cast(cython.pointer[int32_t], sides + 4 * LANES)
        for lane in range(kept.links[block].filled):
            if numbers[LANES + lane] == tag:
                kept.links[head].filled -= 1
                last: cython.int = kept.links[head].filled
                newest: cython.pointer[real] = block_at(kept, head, box)
                newest_numbers: cython.pointer[int32_t] = cython.cast(cython.pointer[int32_t], newest + 4 * LANES)
                for side in range(4):
                    sides[side * LANES + lane] = newest[side * LANES + last]
                numbers[lane], numbers[LANES + lane] = newest_numbers[last], newest_numbers[LANES + last]
                newest_numbers[last] = -1
                if last == 0:
                    kept.heads[bucket] = kept.links[head].next
                    kept.links[head].next, kept.free_block = kept.free_block, head
                return
        block = kept.links[block].next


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
