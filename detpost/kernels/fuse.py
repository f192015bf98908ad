"""Weighted boxes fusion: each candidate joins the fused box that it overlaps most, which then moves."""

import cython
from cython.cimports import numpy as cnp
from cython.cimports.libc.stdint import int32_t, int64_t

from detpost.kernels.arrays import data_of, int32s, int64s, is_double, new_matrix, new_vector, real
from detpost.kernels.blocks import Hit, Kept
from detpost.kernels.kept import add, clear, close_index, collect_overlaps, open_index, remove
from detpost.kernels.overlap import can_overlap
from detpost.kernels.walk import KEPT, SKIPPED

Fusing = cython.struct(
    groups=cython.pointer[int32_t],
    verdicts=cython.pointer[int32_t],
    weights=cython.p_double,
    sums=cython.p_double,  # for each cluster's first candidate: four weighted sides, and the weight
    fused=cython.pointer[Kept],
)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def fuse_image(state: Fusing, boxes: cython.pointer[real], start: int64_t, stop: int64_t) -> cython.void:
    """A cluster's fused box takes the place of its first candidate's."""
    fused: cython.pointer[Kept] = state.fused
    clear(fused, boxes + 4 * start, stop - start)
    i: int64_t
    hit: int64_t
    side: cython.int
    for i in range(start, stop):
        group: int32_t = state.groups[i]
        state.verdicts[i] = SKIPPED if group < 0 else KEPT
        if group < 0 or not can_overlap(boxes + 4 * i, fused.plus_one):
            continue
        best: Hit = Hit(0, i)
        for hit in range(collect_overlaps(fused, boxes + 4 * i, group)):
            found: Hit = fused.hits[hit]
            if found.overlap > best.overlap or (found.overlap == best.overlap and found.tag < best.tag):
                best = found
        box: cython.pointer[real] = boxes + 4 * cython.cast(int64_t, best.tag)
        sums: cython.p_double = state.sums + 5 * cython.cast(int64_t, best.tag)
        joins: cython.bint = best.tag != i
        if joins:
            state.verdicts[i] = best.tag
            remove(fused, box, group, best.tag)
        sums[4] = (sums[4] if joins else 0) + state.weights[i]
        for side in range(4):
            sums[side] = (sums[side] if joins else 0) + state.weights[i] * boxes[4 * i + side]
            if joins and sums[4] > 0:
                box[side] = sums[side] / sums[4]
        if can_overlap(box, fused.plus_one):
            add(fused, box, group, best.tag)


def fuse(batch: object, reach: object, weights: cnp.ndarray) -> cnp.ndarray:
    starts = int64s(batch.offsets)
    images: int64_t = len(batch.offsets) - 1
    verdicts, sums = new_vector(len(weights), cnp.NPY_INT32), new_matrix(len(weights), 5, cnp.NPY_DOUBLE)
    fused: Kept
    held = open_index(cython.address(fused), batch, reach, True)
    state: Fusing = Fusing(
        groups=int32s(batch.groups),
        verdicts=int32s(verdicts),
        weights=cython.cast(cython.p_double, data_of(weights)),
        sums=cython.cast(cython.p_double, data_of(sums)),
        fused=cython.address(fused),
    )
    data: cython.p_void = data_of(batch.boxes)
    wide: cython.bint = is_double(batch.boxes)
    image: int64_t
    with cython.nogil:
        for image in range(images):
            if wide:
                fuse_image(state, cython.cast(cython.p_double, data), starts[image], starts[image + 1])
            else:
                fuse_image(state, cython.cast(cython.p_float, data), starts[image], starts[image + 1])
    close_index(cython.address(fused), held)
    return verdicts
