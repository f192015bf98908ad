"""A stand-in for CuPy that runs the engine's own kernels and host code on the CPU."""

import contextlib
import shutil
import sys

import pytest

from detpost.engines.gpu import device
from tests.standin.fake_cupy import FakeCupy
from tests.standin.kernels import SCHEDULES, KernelFault

__all__ = ["SCHEDULES", "KernelFault", "simulated_gpu"]


def _forget_the_device():
    for value in vars(device).values():
        if hasattr(value, "cache_clear"):
            value.cache_clear()


@contextlib.contextmanager
def simulated_gpu(**options):
    """Makes `import cupy` give a `FakeCupy` with these options, and yields it."""
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("the GPU stand-in needs g++ on Linux")
    cupy = FakeCupy(**options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", None if cupy.missing == "cupy" else cupy)
        _forget_the_device()
        try:
            yield cupy
        finally:
            _forget_the_device()
