"""Building CUDA source against cuda.h with g++, and launching it with checked arguments."""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from tests.standin.arrays import ndarray

# Under "run ahead", one warp goes as far as it can while the others starve.
SCHEDULES = ("uniform", "run ahead")

# Fortified longjmp and shadow stacks both refuse to jump from one stack to another.
_COMPILE = (
    "g++ -O2 -ffp-contract=off -fno-strict-aliasing -U_FORTIFY_SOURCE -fcf-protection=none "
    "-std=c++20 -w -shared -fPIC -Wl,-Bsymbolic -x c++ -"
)
_KERNEL = re.compile(r'extern "C" __global__ void\s+(?:__launch_bounds__\(.*?\)\s+)?(\w+)')
_AS_CUPY_PASSES = {bool: np.bool_, int: np.int64, float: np.float64}


class KernelFault(AssertionError):
    """A bug that a GPU might let pass. The engine would take a RuntimeError for a failed device."""


@functools.cache
def build(source, defines):
    exports = "".join(f"STANDIN_EXPORT({name})\n" for name in _KERNEL.findall(source))
    header = Path(__file__).with_name("cuda.h").read_text()
    # The namespace lets __shared__ variables of inline functions and of kernels share one section.
    text = f'{header}namespace {{\n#line 1 "kernel.cu"\n{source}\n}}\n{exports}'
    command = [*_COMPILE.split(), *defines]
    folder = Path(tempfile.gettempdir(), f"detpost-standin-{os.getuid()}")
    folder.mkdir(0o700, exist_ok=True)
    assert folder.stat().st_uid == os.getuid(), f"{folder} belongs to another user"
    library = folder / f"{hashlib.sha256(repr((command, text)).encode()).hexdigest()[:32]}.so"
    if not library.exists():
        partial = library.with_suffix(f".{os.getpid()}")
        done = subprocess.run([*command, "-o", partial], input=text, capture_output=True, text=True)
        if done.returncode:
            raise SyntaxError(done.stderr)
        partial.replace(library)
    # PyDLL holds the GIL during a launch, as there is only one set of fibers.
    return ctypes.PyDLL(str(library))


class Kernel:
    def __init__(self, library, name, gpu):
        self._name, self._gpu = name, gpu
        self._body, self._launch = library[f"call_{name}"], library["standin_launch"]
        signature = library[f"signature_{name}"]
        signature.restype = self._launch.restype = ctypes.c_char_p
        self._parameters = signature().decode().split()

    def __call__(self, grid, block, arguments):
        (blocks,), (threads,) = grid, block
        if blocks < 1 or not 1 <= threads <= 1024:
            raise self._fault(f"cannot launch {blocks} blocks of {threads} threads")
        if len(arguments) != len(self._parameters):
            raise self._fault(f"takes {len(self._parameters)} arguments, not {len(arguments)}")
        values = [self._value(place, argument) for place, argument in enumerate(arguments)]
        self._gpu.count_launch()
        random, schedule = self._gpu.random_source, self._gpu.schedule
        runs_ahead = random.random(blocks) < {None: 0.5, "uniform": 0, "run ahead": 1}[schedule]
        failure = self._launch(
            self._body,
            np.array([value.ctypes.data for value in values], np.uintp).ctypes,
            int(blocks),
            int(threads),
            random.permutation(blocks).ctypes,
            runs_ahead.ctypes,
            ctypes.c_uint64(random.integers(2**63)),
        )
        if failure:
            raise self._fault(failure.decode())
        for place, argument in enumerate(arguments):
            if isinstance(argument, ndarray) and argument._buffer.overrun():
                raise self._fault(f"wrote outside argument {place}")

    def _value(self, place, argument):
        """The bytes that CuPy would pass, if they are what the parameter expects."""
        wanted = self._parameters[place]
        if argument is None:
            found, value, fits = "None", np.uintp(0), wanted[0] == "*"
        elif isinstance(argument, ndarray):
            contiguous = argument.flags.c_contiguous
            found = f"a {'device' if contiguous else 'strided'} array of {argument.dtype}"
            value, fits = np.uintp(argument.data.ptr), contiguous and _points_to(wanted, argument)
        elif isinstance(argument, np.generic) or type(argument) in _AS_CUPY_PASSES:
            value = _AS_CUPY_PASSES.get(type(argument), type(argument))(argument)
            found, fits = f"a scalar {value.dtype}", value.dtype.str[1:] == wanted
        else:
            found, fits = f"a host {type(argument).__name__}", False
        if not fits:
            raise self._fault(f"argument {place} should be {wanted}, but is {found}")
        return np.array(value)

    def _fault(self, what):
        return KernelFault(f"{self._name}: {what}")


def _points_to(wanted, array):
    kind, size = wanted[:2], array.itemsize
    if kind == "*V":  # a struct is a row of floats
        return array.dtype.kind == "f" and array.ndim == 2 and wanted == f"*V{array.shape[1] * size}"
    as_bits = array.dtype.kind == "f" and wanted == f"*u{size}"
    return as_bits or wanted == f"*{array.dtype.kind}{size}"
