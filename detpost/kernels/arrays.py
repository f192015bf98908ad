"""Reading NumPy arrays of any stride and stored type without the GIL, and making new ones."""

import cython
from cython.cimports import numpy as cnp
from cython.cimports.libc.stdint import int8_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t

cnp.import_array()

real = cython.fused_type(cython.float, cython.double)

# An array of shape [rows], [images, rows] or [images, rows, classes]. Steps are in bytes.
View = cython.struct(
    data=cython.p_char,
    image_step=int64_t,
    row_step=int64_t,
    class_step=int64_t,
    kind=cython.int,
    scale=cython.float,
    zero_point=cython.float,
)

# The rows of one image: which image of the array holds them, and their range.
Span = cython.struct(slab=int64_t, start=int64_t, stop=int64_t)


@cython.cfunc
@cython.exceptval(check=True)
def view_of(array: cnp.ndarray | None, quantization: object) -> View:
    view: View
    view.data = cython.NULL
    view.image_step = view.row_step = view.class_step = view.kind = 0
    view.scale, view.zero_point = (1, 0) if quantization is None else quantization
    if array is not None:
        rank: cython.int = cnp.PyArray_NDIM(array)
        view.data = cnp.PyArray_BYTES(array)
        view.kind = cnp.PyArray_TYPE(array)
        view.image_step = cnp.PyArray_STRIDE(array, 0) if rank > 1 else 0
        view.row_step = cnp.PyArray_STRIDE(array, 1 if rank > 1 else 0)
        view.class_step = cnp.PyArray_STRIDE(array, 2) if rank > 2 else 0
    return view


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def element(view: cython.pointer[View], slab: int64_t, row: int64_t, label: int64_t) -> cython.p_char:
    return view.data + slab * view.image_step + row * view.row_step + label * view.class_step


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def float_from_bits(bits: uint32_t) -> cython.float:
    return cython.cast(cython.p_float, cython.address(bits))[0]


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def bits_of_float(value: cython.float) -> uint32_t:
    return cython.cast(cython.pointer[uint32_t], cython.address(value))[0]


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def widen_half(half: uint16_t) -> cython.float:
    """Exact, branch-free, and with no subnormal arithmetic, which is slow on some processors."""
    magnitude: uint32_t = half & 0x7FFF
    rebias: uint32_t = (224 << 23) if magnitude >= 0x7C00 else (112 << 23)
    step: cython.float = 1.0 / 16777216
    subnormal: uint32_t = bits_of_float(cython.cast(cython.float, cython.cast(int32_t, magnitude)) * step)
    bits: uint32_t = subnormal if magnitude < 0x400 else (magnitude << 13) + rebias
    return float_from_bits(bits | (cython.cast(uint32_t, half & 0x8000) << 16))


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def convert(
    view: cython.pointer[View], at: cython.p_char, step: int64_t, count: cython.int, out: cython.pointer[real]
) -> cython.void:
    i: cython.int
    scale: real = view.scale
    zero_point: real = view.zero_point
    if view.kind == cnp.NPY_FLOAT:
        for i in range(count):
            out[i] = cython.cast(cython.p_float, at + i * step)[0]
    elif view.kind == cnp.NPY_DOUBLE:
        for i in range(count):
            out[i] = cython.cast(cython.p_double, at + i * step)[0]
    elif view.kind == cnp.NPY_FLOAT16:
        for i in range(count):
            out[i] = widen_half(cython.cast(cython.pointer[uint16_t], at + i * step)[0])
    elif view.kind == cnp.NPY_INT8:
        for i in range(count):
            out[i] = (cython.cast(cython.pointer[int8_t], at + i * step)[0] - zero_point) * scale
    else:
        for i in range(count):
            out[i] = (cython.cast(cython.pointer[uint8_t], at + i * step)[0] - zero_point) * scale


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def is_stored_as(view: cython.pointer[View], example: cython.pointer[real]) -> cython.bint:
    kind: cython.int = cnp.NPY_FLOAT if cython.sizeof(example[0]) == 4 else cnp.NPY_DOUBLE
    return view.kind == kind


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def read_run(
    view: cython.pointer[View], at: cython.p_char, step: int64_t, count: cython.int, spare: cython.pointer[real]
) -> cython.pointer[real]:
    """`count` values side by side: in place when they are stored so, and otherwise in `spare`."""
    if is_stored_as(view, spare) and step == cython.sizeof(spare[0]):
        return cython.cast("real *", at)
    # A constant step lets the compiler vectorise the conversion.
    if step == 2:
        convert(view, at, 2, count, spare)
    elif step == 1:
        convert(view, at, 1, count, spare)
    else:
        convert(view, at, step, count, spare)
    return spare


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def cache_aligned(memory: cython.p_void) -> cython.p_char:
    """The first start of a cache line, at most 63 bytes on."""
    return cython.cast(cython.p_char, memory) + (-cython.cast(cython.size_t, memory) & 63)


@cython.cfunc
def new_vector(length: cnp.npy_intp, kind: cython.int) -> cnp.ndarray:
    return cnp.PyArray_EMPTY(1, cython.address(length), kind, 0)


@cython.cfunc
def new_matrix(rows: cnp.npy_intp, columns: cnp.npy_intp, kind: cython.int) -> cnp.ndarray:
    shape = cython.declare(cnp.npy_intp[2], [rows, columns])
    return cnp.PyArray_EMPTY(2, shape, kind, 0)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def data_of(array: cnp.ndarray | None) -> cython.p_void:
    return cython.NULL if array is None else cnp.PyArray_DATA(array)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def int32s(array: cnp.ndarray | None) -> cython.pointer[int32_t]:
    return cython.cast(cython.pointer[int32_t], data_of(array))


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def int64s(array: cnp.ndarray | None) -> cython.pointer[int64_t]:
    return cython.cast(cython.pointer[int64_t], data_of(array))


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def uint8s(array: cnp.ndarray | None) -> cython.pointer[uint8_t]:
    return cython.cast(cython.pointer[uint8_t], data_of(array))


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def is_double(array: cnp.ndarray | None) -> cython.bint:
    return cnp.PyArray_TYPE(array) == cnp.NPY_DOUBLE


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def longest_image(offsets: cython.pointer[int64_t], images: int64_t) -> int64_t:
    longest: int64_t = 0
    image: int64_t
    for image in range(images):
        longest = max(longest, offsets[image + 1] - offsets[image])
    return longest
