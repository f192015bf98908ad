"""How the index in `kept` stores boxes: in chains of blocks, coordinate by coordinate, so that one vector
operation tests a whole block."""

import cython
from cython.cimports.libc.stdint import int32_t, int64_t, uint64_t
from cython.cimports.libc.stdlib import free, malloc, realloc
from cython.cimports.libc.string import memcpy, memset

from detpost.kernels.arrays import cache_aligned, real
from detpost.kernels.overlap import overlap_of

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
