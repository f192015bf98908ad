"""Soft-NMS: each kept box lowers the scores of the candidates that it overlaps.

Here the index holds the candidates still alive. Scores only fall, so a candidate's place in the queue is
corrected only when it comes to the front.
"""

import cython
from cython.cimports import numpy as cnp
from cython.cimports.libc.stdint import int32_t, int64_t

from detpost.kernels.activation import exponential
from detpost.kernels.arrays import data_of, int32s, int64s, is_double, longest_image, new_vector, real
from detpost.kernels.blocks import Kept
from detpost.kernels.kept import add, clear, close_index, collect_overlaps, open_index
from detpost.kernels.overlap import can_overlap
from detpost.kernels.walk import KEPT, SKIPPED, UNDECIDED

Entry = cython.struct(score=cython.double, position=int64_t)

Softening = cython.struct(
    groups=cython.pointer[int32_t],
    verdicts=cython.pointer[int32_t],
    first_scores=cython.p_double,
    scores=cython.p_double,
    floors=cython.p_double,  # each candidate's lowest score that stays alive
    sigma=cython.double,  # 0 for linear decay
    narrow=cython.bint,  # scores are float32
    heap=cython.pointer[Entry],  # the candidates whose scores have fallen
    alive=cython.pointer[Kept],
)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def comes_first(one: Entry, other: Entry) -> cython.bint:
    return (one.score > other.score) | ((one.score == other.score) & (one.position < other.position))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def place_in_heap(heap: cython.pointer[Entry], size: int64_t, hole: int64_t, entry: Entry) -> cython.void:
    while 2 * hole + 1 < size:
        child: int64_t = 2 * hole + 1
        child += child + 1 < size and comes_first(heap[child + 1], heap[child])
        heap[hole], hole = heap[child], child
    while hole > 0 and comes_first(entry, heap[(hole - 1) // 2]):
        heap[hole], hole = heap[(hole - 1) // 2], (hole - 1) // 2
    heap[hole] = entry


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def index_alive(state: Softening, boxes: cython.pointer[real], start: int64_t, stop: int64_t) -> int64_t:
    clear(state.alive, boxes + 4 * start, stop - start)
    count: int64_t = 0
    i: int64_t
    for i in range(start, stop):
        if state.verdicts[i] == UNDECIDED and can_overlap(boxes + 4 * i, state.alive.plus_one):
            add(state.alive, boxes + 4 * i, state.groups[i], i)
            count += 1
    return count


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def decay_around(state: Softening, boxes: cython.pointer[real], keeper: int64_t) -> int64_t:
    """Returns how many candidates died."""
    died: int64_t = 0
    hit: int64_t
    for hit in range(collect_overlaps(state.alive, boxes + 4 * keeper, state.groups[keeper])):
        other: int32_t = state.alive.hits[hit].tag
        if state.verdicts[other] == UNDECIDED:
            overlap: cython.double = state.alive.hits[hit].overlap
            exponent: cython.double = -overlap * overlap / state.sigma if state.sigma else 0
            score: cython.double = state.scores[other] * (exponential(exponent) if state.sigma else 1 - overlap)
            state.scores[other] = cython.cast(cython.float, score) if state.narrow else score
            if not state.scores[other] >= state.floors[other]:
                state.verdicts[other] = keeper
                died += 1
    return died


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def soften_image(
    state: Softening, boxes: cython.pointer[real], start: int64_t, stop: int64_t, limit: int64_t
) -> cython.void:
    i: int64_t
    for i in range(start, stop):
        state.verdicts[i] = SKIPPED if state.groups[i] < 0 else UNDECIDED
    indexed: int64_t = index_alive(state, boxes, start, stop)
    gone: int64_t = 0
    waiting: int64_t = 0
    i = start
    while limit > 0 and (i < stop or waiting):
        entry: Entry
        if i < stop and (not waiting or comes_first(Entry(state.first_scores[i], i), state.heap[0])):
            entry = Entry(state.first_scores[i], i)
            i += 1
        else:
            entry = state.heap[0]
            waiting -= 1
            place_in_heap(state.heap, waiting, 0, state.heap[waiting])
        if state.verdicts[entry.position] != UNDECIDED:
            continue
        if entry.score != state.scores[entry.position]:
            waiting += 1
            place_in_heap(state.heap, waiting, waiting - 1, Entry(state.scores[entry.position], entry.position))
            continue
        state.verdicts[entry.position] = KEPT
        limit -= 1
        if can_overlap(boxes + 4 * entry.position, state.alive.plus_one):
            gone += 1 + decay_around(state, boxes, entry.position)
        if 2 * gone > indexed + 64:
            indexed, gone = index_alive(state, boxes, start, stop), 0


def soften(
    batch: object, reach: object, scores: cnp.ndarray, floors: cnp.ndarray, sigma: cython.double, narrow: cython.bint
) -> tuple:
    starts, limits = int64s(batch.offsets), int64s(batch.image_limits)
    images: int64_t = len(batch.offsets) - 1
    limit_step: cython.int = len(batch.image_limits) > 1
    new_scores, verdicts = scores.copy(), new_vector(len(scores), cnp.NPY_INT32)
    heap = new_vector(2 * longest_image(starts, images) + 2, cnp.NPY_INT64)
    alive: Kept
    held = open_index(cython.address(alive), batch, reach, True)
    state: Softening = Softening(
        groups=int32s(batch.groups),
        verdicts=int32s(verdicts),
        first_scores=cython.cast(cython.p_double, data_of(scores)),
        scores=cython.cast(cython.p_double, data_of(new_scores)),
        floors=cython.cast(cython.p_double, data_of(floors)),
        sigma=sigma,
        narrow=narrow,
        heap=cython.cast(cython.pointer[Entry], data_of(heap)),
        alive=cython.address(alive),
    )
    data: cython.p_void = data_of(batch.boxes)
    wide: cython.bint = is_double(batch.boxes)
    image: int64_t
    with cython.nogil:
        for image in range(images):
            if wide:
                soften_image(
                    state,
                    cython.cast(cython.p_double, data),
                    starts[image],
                    starts[image + 1],
                    limits[image * limit_step],
                )
            else:
                soften_image(
                    state,
                    cython.cast(cython.p_float, data),
                    starts[image],
                    starts[image + 1],
                    limits[image * limit_step],
                )
    close_index(cython.address(alive), held)
    return new_scores, verdicts
