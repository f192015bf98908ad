"""Laying one cell's prior boxes over a grid."""

import cython
from cython.cimports import numpy as cnp
from cython.cimports.libc.stdint import int64_t

from detpost.kernels.arrays import data_of


def tile(across: cnp.ndarray, down: cnp.ndarray, out: cnp.ndarray) -> None:
    columns: int64_t = cnp.PyArray_DIM(across, 0)
    rows: int64_t = cnp.PyArray_DIM(down, 0)
    values: int64_t = 4 * cnp.PyArray_DIM(down, 1)
    x_values: cython.p_float = cython.cast(cython.p_float, data_of(across))
    y_values: cython.p_float = cython.cast(cython.p_float, data_of(down))
    cell: cython.p_float = cython.cast(cython.p_float, data_of(out))
    row: int64_t
    column: int64_t
    i: int64_t
    with cython.nogil:
        for row in range(rows):
            for column in range(columns):
                for i in range(values):
                    cell[i] = x_values[column * values + i] + y_values[row * values + i]
                cell += values
