"""Device arrays, with only the operations that the engine needs, so that they cannot pass for NumPy's."""

import contextlib
import math
import weakref

import numpy as np

GUARD = 256  # bytes on either side of a buffer, and its alignment


class OutOfMemoryError(MemoryError):
    pass


class Memory:
    def __init__(self, limit, random):
        self.limit, self.used, self.peak, self._random = limit, 0, 0, random

    def empty(self, shape, dtype=float):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        if self.used + size > (math.inf if self.limit is None else self.limit):
            raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes (allocated so far: {self.used:,} bytes).")
        buffer = _Buffer(size, self._random)
        self._count(size)
        weakref.finalize(buffer, self._count, -size)
        return ndarray(buffer.bytes.view(dtype).reshape(shape), buffer, self)

    def copy(self, values):
        if values.dtype.kind not in "fiub":
            raise ValueError(f"Unsupported dtype {values.dtype}")
        if values.flags.fnc:  # CuPy keeps Fortran order, which a kernel would misread
            transposed = self.copy(values.T)
            return ndarray(transposed._values.T, transposed._buffer, self)
        array = self.empty(values.shape, values.dtype)
        array._values[...] = values
        return array

    def _count(self, size):
        self.used += size
        self.peak = max(self.peak, self.used)


class _Buffer:
    """Junk, between two margins that show a stray write."""

    def __init__(self, size, random):
        junk = np.frombuffer(bytearray(random.bytes(size + 3 * GUARD)), np.uint8)
        start = GUARD + -junk.ctypes.data % GUARD
        self.bytes, self._margins = junk[start : start + size], (junk[:start], junk[start + size :])
        self._untouched = [margin.tobytes() for margin in self._margins]

    def overrun(self):
        return self._untouched != [margin.tobytes() for margin in self._margins]


class _Device(contextlib.nullcontext):
    id = 0


class _Pointer:
    def __init__(self, array):
        self._array, self.ptr = array, array._values.ctypes.data

    def memset_async(self, value, size):
        memory = self._array._buffer.bytes
        start = self.ptr - memory.ctypes.data
        assert start + size <= len(memory), "memset past the end of a buffer"
        memory[start : start + size] = value


class ndarray:
    device = _Device()
    __array_ufunc__ = __bool__ = __eq__ = __iter__ = None

    def __init__(self, values, buffer, memory):
        self._values, self._buffer, self._memory = values, buffer, memory
        self.shape, self.ndim, self.size = values.shape, values.ndim, values.size
        self.dtype, self.itemsize, self.nbytes = values.dtype, values.itemsize, values.nbytes
        self.flags = values.flags

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`")

    def __dlpack_device__(self):
        return 2, self.device.id

    def __len__(self):
        return len(self._values)

    def __int__(self):
        return int(self._values)

    def __getitem__(self, key):
        if not all(isinstance(part, slice | int) for part in (key if isinstance(key, tuple) else (key,))):
            raise TypeError("the stand-in's arrays take only slices and ints as indices")
        return ndarray(self._values[(*np.index_exp[key], ...)], self._buffer, self._memory)

    @property
    def data(self):
        return _Pointer(self)

    def get(self):
        return self._values.copy()

    def fill(self, value):
        self._values.fill(value)

    def max(self):
        return self._memory.copy(np.asarray(self._integers().max()))

    def argsort(self):
        return self._memory.copy(self._integers().argsort(kind="stable"))

    def _integers(self):
        assert self.dtype.kind in "iu", "CuPy's own kernels flush subnormal floats to zero"
        return self._values
