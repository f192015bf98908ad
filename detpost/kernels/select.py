"""Finding each image's candidates in one pass over its scores, and writing them out best first."""

import cython
from cython.cimports import numpy as cnp
from cython.cimports.libc.math import INFINITY, NAN
from cython.cimports.libc.stdint import int32_t, int64_t, uint32_t, uint64_t
from cython.cimports.libc.stdlib import free, llabs, malloc
from cython.cimports.libc.string import memset

from detpost.kernels.activation import sigmoid_run
from detpost.kernels.arrays import (
    Span,
    View,
    data_of,
    element,
    int32s,
    int64s,
    is_double,
    new_matrix,
    new_vector,
    read_run,
    real,
    view_of,
)
from detpost.kernels.order import Sorter, bar_for_best, bit_length, sort_candidates

RUN = cython.declare(cython.const[cython.int], 128)  # scores tested together before a closer look

# What became of one image's scores. The fields follow `detpost.report.TALLY`.
Tally = cython.struct(
    padding=int64_t,
    other_class=int64_t,
    invalid_score=int64_t,
    candidates=int64_t,
    past_top_k=int64_t,
    invalid_box=int64_t,
    suppressed=int64_t,
    past_class_limit=int64_t,
    past_limit=int64_t,
    kept=int64_t,
    flipped=int64_t,
)

# A floor is the lowest score that makes a candidate of one label. NaN shuts the label out.
Scan = cython.struct(
    scores=View,
    objectness=View,
    labels=View,
    classes=int64_t,
    label_bits=cython.int,  # a candidate's place is row << label_bits | label
    floors=cython.p_void,
    contest_floors=cython.p_void,  # set to choose each row's best class first, among those that reach these
    sigmoid=cython.bint,
    logit_floor=cython.double,  # no logit below it can reach any floor
    wanted=int64_t,
    span=Span,
    tally=cython.pointer[Tally],
    first_nan=int64_t,
    bar=cython.double,  # scores below it are counted, but are not among the `wanted` best
    found=int64_t,
    next_cut=int64_t,
    found_scores=cython.p_void,
    found_places=cython.pointer[uint32_t],
    best_scores=cython.p_void,
    best_labels=cython.pointer[int32_t],
)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def cut_to_best(scan: cython.pointer[Scan], scores: cython.pointer[real]) -> cython.void:
    bar: real = bar_for_best(scores, scan.found, scan.wanted)
    places: cython.pointer[uint32_t] = scan.found_places
    left: int64_t = 0
    i: int64_t
    for i in range(scan.found):
        score: real = scores[i]
        scores[left] = score
        places[left] = places[i]
        left += score >= bar
    scan.bar, scan.found, scan.next_cut = bar, left, 2 * left


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def take_run(
    scan: cython.pointer[Scan],
    values: cython.pointer[real],
    floors: cython.pointer[real],
    count: cython.int,
    place: uint32_t,
    place_step: uint32_t,
) -> cython.void:
    bar: real = scan.bar
    i: cython.int
    sums: int32_t = 0  # three counts of ten bits each, so that one reduction serves
    for i in range(count):
        passes: int32_t = values[i] >= floors[i]
        sums += passes + ((passes & (values[i] >= bar)) << 10) + ((values[i] != values[i]) << 20)
    scan.tally.candidates += sums & 1023
    if sums >> 20:
        for i in range(count):
            if values[i] != values[i] and floors[i] == floors[i]:
                scan.tally.invalid_score += 1
                scan.first_nan = min(scan.first_nan, (place + i * place_step) >> scan.label_bits)
    hits: cython.int = (sums >> 10) & 1023
    if hits == 0:
        return
    scores: cython.pointer[real] = cython.cast("real *", scan.found_scores) + scan.found
    places: cython.pointer[uint32_t] = scan.found_places + scan.found
    if hits == count:
        for i in range(count):
            scores[i] = values[i]
            places[i] = place + i * place_step
    else:
        taken: cython.int = 0
        i = 0
        while taken < hits:
            scores[taken] = values[i]
            places[taken] = place + i * place_step
            taken += (values[i] >= floors[i]) & (values[i] >= bar)
            i += 1
    scan.found += hits
    if scan.found > scan.next_cut:
        cut_to_best(scan, cython.cast("real *", scan.found_scores))


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def any_reaches(values: cython.pointer[real], count: cython.int, floor: real) -> cython.bint:
    """NaN counts as reaching, so that it is noticed."""
    i: cython.int
    below: int32_t = 0
    for i in range(count):
        below += values[i] < floor
    return below != count


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def contest_run(
    scan: cython.pointer[Scan],
    values: cython.pointer[real],
    floors: cython.pointer[real],
    count: cython.int,
    place: uint32_t,
    place_step: uint32_t,
) -> cython.void:
    """Labels arrive in rising order for every row, so a tie stays with the lowest. NaN beats all."""
    best: cython.pointer[real] = cython.cast("real *", scan.best_scores)
    i: cython.int
    for i in range(count):
        if not values[i] < floors[i] and floors[i] == floors[i]:
            row: int64_t = (place + i * place_step) >> scan.label_bits
            if scan.best_labels[row] < 0 or values[i] > best[row] or values[i] != values[i]:
                best[row] = values[i]
                scan.best_labels[row] = place + i * place_step - (row << scan.label_bits)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def read_scores(
    scan: cython.pointer[Scan],
    row: int64_t,
    label: int64_t,
    count: cython.int,
    along_rows: cython.bint,
    spare: cython.pointer[real],
) -> cython.pointer[real]:
    """A run of final scores, or NULL where the logits show that none can be a candidate."""
    view: cython.pointer[View] = cython.address(scan.scores)
    at: cython.p_char = element(view, scan.span.slab, scan.span.start + row, label)
    values: cython.pointer[real] = read_run(view, at, view.row_step if along_rows else view.class_step, count, spare)
    if scan.sigmoid:
        logit_floor: real = scan.logit_floor
        if not any_reaches(values, count, logit_floor):
            return cython.NULL
        sigmoid_run(values, count, spare)
        values = spare
    if scan.objectness.data != cython.NULL:
        buffer: real[128]
        view = cython.address(scan.objectness)
        at = element(view, scan.span.slab, scan.span.start + row, 0)
        factors: cython.pointer[real] = cython.address(buffer[0])
        factors = read_run(view, at, view.row_step, count if along_rows else 1, factors)
        if scan.sigmoid:
            sigmoid_run(factors, count if along_rows else 1, cython.address(buffer[0]))
            factors = buffer
        i: cython.int
        if along_rows:
            for i in range(count):
                spare[i] = values[i] * factors[i]
        else:
            factor: real = factors[0]
            for i in range(count):
                spare[i] = values[i] * factor
        values = spare
    return values


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def scan_matrix(scan: cython.pointer[Scan], floors: cython.pointer[real], by_class: cython.bint) -> cython.void:
    """Visits one image's scores in the order in which they are stored."""
    spare_run: real[128]
    same_floor: real[128]
    spare: cython.pointer[real] = spare_run
    rows: int64_t = scan.span.stop - scan.span.start
    outer: int64_t
    i: int64_t
    lowest: real = INFINITY
    for i in range(scan.classes):
        lowest = floors[i] if floors[i] < lowest else lowest
    length: int64_t = rows if by_class else scan.classes
    place_step: uint32_t = 1 << scan.label_bits if by_class else 1
    for outer in range(scan.classes if by_class else rows):
        if by_class:
            if floors[outer] != floors[outer]:
                continue
            for i in range(min(RUN, rows)):
                same_floor[i] = floors[outer]
        inner: int64_t = 0
        while inner < length:
            count: cython.int = min(RUN, length - inner)
            row: int64_t = inner if by_class else outer
            label: int64_t = outer if by_class else inner
            inner += count
            values: cython.pointer[real] = read_scores(scan, row, label, count, by_class, spare)
            if values == cython.NULL or not any_reaches(values, count, lowest):
                continue
            run_floors: cython.pointer[real] = cython.address(same_floor[0]) if by_class else floors + label
            if scan.contest_floors != cython.NULL:
                contest_run(scan, values, run_floors, count, row << scan.label_bits | label, place_step)
            else:
                take_run(scan, values, run_floors, count, row << scan.label_bits | label, place_step)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def scan_labelled(
    scan: cython.pointer[Scan], labels: cython.pointer[int32_t], floors: cython.pointer[real]
) -> cython.void:
    """Visits one score and label a row: the input's own, or the winners of the best-class contest."""
    spare: real[128]
    run_floors: real[128]
    values: cython.pointer[real]
    contested: cython.bint = scan.contest_floors != cython.NULL
    rows: int64_t = scan.span.stop - scan.span.start
    row: int64_t = 0
    i: cython.int
    while row < rows:
        count: cython.int = min(RUN, rows - row)
        if contested:
            values = cython.cast("real *", scan.best_scores) + row
        else:
            values = read_scores(scan, row, 0, count, True, cython.address(spare[0]))
        unlabelled: int32_t = 0
        shut_out: int32_t = 0
        for i in range(count):
            label: int32_t = labels[row + i]
            floor: real = NAN if label < 0 else floors[label]
            if label >= 0 and values != cython.NULL and values[i] != values[i]:
                floor = 0  # a NaN is reported whatever its label
            unlabelled += label < 0
            shut_out += floor != floor
            run_floors[i] = floor
        scan.tally.other_class += shut_out - unlabelled
        scan.tally.padding += 0 if contested else unlabelled
        if values != cython.NULL and shut_out < count:
            take_run(scan, values, cython.address(run_floors[0]), count, row << scan.label_bits, 1 << scan.label_bits)
        row += count


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def select_image(
    scan: cython.pointer[Scan],
    sorter: cython.pointer[Sorter],
    out_rows: cython.pointer[int64_t],
    out_labels: cython.pointer[int32_t],
    out_scores: cython.pointer[real],
) -> int64_t:
    floors: cython.pointer[real] = cython.cast("real *", scan.floors)
    scores: cython.pointer[real] = cython.cast("real *", scan.found_scores)
    rows: int64_t = scan.span.stop - scan.span.start
    labels: cython.pointer[int32_t] = cython.NULL
    # Runs along a few classes would be too short to vectorise.
    by_class: cython.bint = scan.classes < 12 or llabs(scan.scores.row_step) < llabs(scan.scores.class_step)
    i: int64_t
    scan.bar, scan.found, scan.next_cut = -INFINITY, 0, 2 * scan.wanted
    if scan.contest_floors != cython.NULL:
        labels = scan.best_labels
        memset(labels, 0xFF, rows * 4)
        memset(scan.best_scores, 0, rows * cython.sizeof(scores[0]))
        scan_matrix(scan, cython.cast("real *", scan.contest_floors), by_class)
    elif scan.labels.data != cython.NULL:
        first: cython.p_char = element(cython.address(scan.labels), scan.span.slab, scan.span.start, 0)
        labels = cython.cast(cython.pointer[int32_t], first)
    if labels != cython.NULL:
        scan_labelled(scan, labels, floors)
    else:
        scan_matrix(scan, floors, by_class)
        for i in range(scan.classes):
            scan.tally.other_class += rows if floors[i] != floors[i] else 0
    if scan.found > scan.wanted + scan.wanted // 4:
        cut_to_best(scan, scores)

    found: int64_t = scan.found
    sorter.count = found
    places: cython.pointer[uint32_t] = scan.found_places
    sort_candidates(sorter, scores, places, labels != cython.NULL or scan.classes == 1 or not by_class)
    items: cython.pointer[uint64_t] = sorter.items
    start: int64_t = scan.span.start
    bits: cython.int = scan.label_bits
    every_row: cython.bint = found == rows and scan.classes == 1  # then a number is its own place
    for i in range(found):
        number: uint32_t = items[i]
        place: uint32_t = number if every_row else places[number]
        out_rows[i] = start + (place >> bits)
        out_labels[i] = place & ((1 << bits) - 1) if labels == cython.NULL else labels[place >> bits]
        out_scores[i] = scores[number]
    return found


def select(
    scores: cnp.ndarray,
    objectness: cnp.ndarray | None,
    labels: cnp.ndarray | None,
    spans: cnp.ndarray,
    floors: cnp.ndarray,
    contest_floors: cnp.ndarray | None,
    logit_floor: object,
    quantization: object,
    wanted: int64_t,
) -> tuple:
    scan: Scan
    scan.scores = view_of(scores, quantization)
    scan.objectness = view_of(objectness, quantization)
    scan.labels = view_of(labels, None)
    scan.classes = cnp.PyArray_DIM(scores, 2) if cnp.PyArray_NDIM(scores) == 3 else 1
    scan.label_bits = bit_length(scan.classes - 1)
    scan.floors, scan.contest_floors = data_of(floors), data_of(contest_floors)
    scan.sigmoid = logit_floor is not None
    scan.logit_floor = logit_floor if scan.sigmoid else 0
    scan.wanted = wanted

    images: int64_t = cnp.PyArray_DIM(spans, 0)
    span: cython.pointer[Span] = cython.cast(cython.pointer[Span], data_of(spans))
    per_row: int64_t = scan.classes if contest_floors is None else 1
    longest: int64_t = 0
    total: int64_t = 0
    image: int64_t
    for image in range(images):
        longest = max(longest, span[image].stop - span[image].start)
        total += (span[image].stop - span[image].start) * per_row

    # Sized for every score being a candidate. Pages that stay untouched cost nothing.
    rows, found_labels = new_vector(total, cnp.NPY_INT64), new_vector(total, cnp.NPY_INT32)
    found_scores = new_vector(total, cnp.PyArray_TYPE(floors))
    offsets = new_vector(images + 1, cnp.NPY_INT64)
    tallies = new_matrix(images, cython.sizeof(Tally) // 8, cnp.NPY_INT64)
    room: int64_t = longest * per_row + 1
    scratch: cython.pointer[uint64_t] = cython.cast(cython.pointer[uint64_t], malloc(room * 28 + longest * 12))
    if scratch == cython.NULL:
        raise MemoryError
    sorter: Sorter = Sorter(scratch, scratch + room, 0)
    scan.found_scores = scratch + 2 * room
    scan.best_scores = scratch + 3 * room
    scan.found_places = cython.cast(cython.pointer[uint32_t], scratch + 3 * room + longest)
    scan.best_labels = cython.cast(cython.pointer[int32_t], scan.found_places + room)

    out_rows, out_labels, out_offsets = int64s(rows), int32s(found_labels), int64s(offsets)
    singles: cython.p_float = cython.cast(cython.p_float, data_of(found_scores))
    doubles: cython.p_double = cython.cast(cython.p_double, data_of(found_scores))
    tally: cython.pointer[Tally] = cython.cast(cython.pointer[Tally], data_of(tallies))
    wide: cython.bint = is_double(floors)
    nan_image: int64_t = -1
    nan_row: int64_t = 0
    at: int64_t = 0
    with cython.nogil:
        memset(tally, 0, images * cython.sizeof(Tally))
        for image in range(images):
            out_offsets[image] = at
            scan.span, scan.tally, scan.first_nan = span[image], tally + image, longest
            if wide:
                at += select_image(
                    cython.address(scan), cython.address(sorter), out_rows + at, out_labels + at, doubles + at
                )
            else:
                at += select_image(
                    cython.address(scan), cython.address(sorter), out_rows + at, out_labels + at, singles + at
                )
            if nan_image < 0 and scan.first_nan < longest:
                nan_image, nan_row = image, span[image].start + scan.first_nan
        out_offsets[images] = at
        free(scratch)
    first_nan = None if nan_image < 0 else (nan_image, nan_row)
    return rows[:at], found_labels[:at], found_scores[:at], offsets, tallies, first_nan
