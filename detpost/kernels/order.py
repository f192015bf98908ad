"""Putting one image's candidates in the rule's order, and cutting them to the best few.

A radix sort rather than NumPy's: it runs between other steps without the GIL, and it is stable.
"""

import cython
from cython.cimports.libc.stdint import int32_t, int64_t, uint32_t, uint64_t
from cython.cimports.libc.string import memset

from detpost.kernels.arrays import bits_of_float, float_from_bits, real

# An item is a sort key in the upper 32 bits and a candidate's number in the lower.
Sorter = cython.struct(items=cython.pointer[uint64_t], spare=cython.pointer[uint64_t], count=int64_t)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def bit_length(value: uint64_t) -> cython.int:
    bits: cython.int = 0
    while value >> bits:
        bits += 1
    return bits


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def insertion_sort(items: cython.pointer[uint64_t], count: int64_t) -> cython.void:
    i: int64_t
    for i in range(1, count):
        item: uint64_t = items[i]
        place: int64_t = i
        while place > 0 and items[place - 1] >> 32 > item >> 32:
            items[place] = items[place - 1]
            place -= 1
        items[place] = item


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def sort_items(sorter: cython.pointer[Sorter]) -> cython.void:
    """A stable sort by key that visits only the bits in which keys differ."""
    count: int64_t = sorter.count
    items: cython.pointer[uint64_t] = sorter.items
    spare: cython.pointer[uint64_t] = sorter.spare
    if count <= 32:
        insertion_sort(items, count)
        return
    i: int64_t
    lowest: uint32_t = items[0] >> 32
    highest: uint32_t = lowest
    first: uint32_t = lowest
    differing: uint32_t = 0
    for i in range(count):
        key: uint32_t = items[i] >> 32
        lowest = min(lowest, key)
        highest = max(highest, key)
        differing |= key ^ first
    if differing == 0:
        return
    low_bit: cython.int = bit_length(differing & (~differing + 1)) - 1
    bits: cython.int = bit_length(highest - lowest) - low_bit
    widest: cython.int = min(11, bit_length(count))
    passes: cython.int = (bits + widest - 1) // widest
    width: cython.int = (bits + passes - 1) // passes
    mask: uint64_t = (1 << width) - 1
    base: uint64_t = cython.cast(uint64_t, lowest) << 32
    places = cython.declare(uint32_t[2048])
    step: cython.int
    for step in range(passes):
        shift: cython.int = 32 + low_bit + step * width
        memset(places, 0, (mask + 1) * 4)
        for i in range(count):
            places[((items[i] - base) >> shift) & mask] += 1
        total: uint32_t = 0
        for i in range(1 << width):
            size: uint32_t = places[i]
            places[i] = total
            total += size
        for i in range(count):
            item: uint64_t = items[i]
            digit: uint64_t = ((item - base) >> shift) & mask
            place: uint32_t = places[digit]
            places[digit] = place + 1
            spare[place] = item
        items, spare = spare, items
    sorter.items, sorter.spare = items, spare


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def falling_key(score: real) -> uint64_t:
    """Bits that rise as the score falls, from the top bit down. Both zeros get one key."""
    zero: real = 0
    value: real = score + zero
    bits: uint64_t
    if real is cython.float:
        bits = cython.cast(uint64_t, bits_of_float(value)) << 32
    else:
        bits = cython.cast(cython.pointer[uint64_t], cython.address(value))[0]
    return bits if bits >> 63 else ~bits << 1 >> 1


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def sort_candidates(
    sorter: cython.pointer[Sorter],
    scores: cython.pointer[real],
    places: cython.pointer[uint32_t],
    in_place_order: cython.bint,
) -> cython.void:
    """Orders by falling score, then place: one stable sort per 32 bits of key, the least telling first."""
    i: int64_t
    number: uint32_t
    count: int64_t = sorter.count
    items: cython.pointer[uint64_t] = sorter.items
    if cython.sizeof(scores[0]) == 4 and in_place_order:
        for i in range(count):
            items[i] = falling_key(scores[i]) >> 32 << 32 | i
        sort_items(sorter)
        return
    for i in range(count):
        items[i] = cython.cast(uint64_t, places[i]) << 32 | i
    if not in_place_order:
        sort_items(sorter)
    half: cython.int
    for half in range(1 if cython.sizeof(scores[0]) == 4 else 0, 2):
        items = sorter.items
        for i in range(count):
            number = items[i]
            items[i] = falling_key(scores[number]) >> (32 * half) << 32 | number
        sort_items(sorter)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def bar_for_best(scores: cython.pointer[real], count: int64_t, wanted: int64_t) -> real:
    """A score that at least `wanted` of these reach, and few more. A bisection over float32's values."""
    low: int64_t = -0x7F800000
    high: int64_t = 0x7F800001
    i: int64_t
    while high - low > 1:
        middle: int64_t = (low + high) >> 1
        bar: real = float_at(middle)
        reaching: int32_t = 0
        for i in range(count):
            reaching += scores[i] >= bar
        if reaching < wanted:
            high = middle
        else:
            low = middle
            if reaching <= wanted + wanted // 8:
                break
    return float_at(low)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def float_at(step: int64_t) -> cython.float:
    """The float32 that lies `step` values from zero."""
    return float_from_bits(step) if step >= 0 else -float_from_bits(-step)
