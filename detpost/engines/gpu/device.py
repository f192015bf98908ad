"""Opening the GPU through CuPy, and compiling and launching the kernels."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

from detpost.errors import EngineError

DeviceArray = Any
THREADS = 256
NVRTC_OPTIONS = ("--std=c++14", "--fmad=false")

_INSTALL = "Install detpost's `gpu` extra (CUDA 12) or `gpu-cuda13` extra, or use --engine cpu"


@functools.cache
def cupy() -> Any:
    """CuPy, once it has shown that it can reach a device."""
    try:
        import cupy
    except ImportError as error:
        cause = "CuPy is not installed" if error.name == "cupy" else f"CuPy does not load ({_first_line(error)})"
        raise EngineError(f"{cause}. {_INSTALL}") from error
    try:
        devices = cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        if "NoDevice" not in str(error):
            raise EngineError(
                f"the NVIDIA driver is missing or too old for this CuPy ({_first_line(error)}). "
                "Install a current driver, or use --engine cpu"
            ) from error
        devices = 0
    if not devices:
        raise EngineError("no CUDA device is visible. Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --engine cpu")
    return cupy


def card_name() -> str:
    runtime = cupy().cuda.runtime
    return str(runtime.getDeviceProperties(runtime.getDevice())["name"].decode())


@functools.cache
def _module(file: str, defines: tuple[str, ...]) -> Any:
    with open(os.path.join(os.path.dirname(__file__), f"{file}.cu"), encoding="utf-8") as source:
        return cupy().RawModule(code=source.read(), options=NVRTC_OPTIONS + tuple(f"-D{name}" for name in defines))


@functools.cache
def kernel(file: str, name: str, *defines: str) -> Any:
    module = _module(file, defines)
    try:
        return module.get_function(name)
    except MemoryError:
        raise
    except Exception as error:  # CuPy's compile errors share no narrower base
        raise EngineError(f"CuPy could not build the GPU kernels ({_first_line(error)}). {_INSTALL}") from error


def launch(function: Any, threads: int, *arguments: Any, block: int = THREADS) -> None:
    """Every scalar parameter is a `long long` or a `double`, which is how CuPy passes Python's numbers."""
    if threads:  # CuPy would run an empty grid as one block
        function((-(-threads // block),), (block,), arguments)


def minus_ones(count: int) -> DeviceArray:
    array = cupy().empty(count, "int32")
    array.data.memset_async(0xFF, 4 * count)
    return array


def wait() -> None:
    cupy().cuda.get_current_stream().synchronize()


@contextlib.contextmanager
def reporting_failures() -> Iterator[None]:
    try:
        yield
    except (EngineError, AssertionError):
        raise
    except Exception as error:  # CuPy's errors share no narrower base
        raise failure(error) from error


def failure(error: BaseException) -> EngineError:
    if isinstance(error, MemoryError):
        return EngineError(f"the GPU ran out of memory ({_first_line(error)}). Free some, or use --engine cpu")
    return EngineError(f"the GPU failed ({_first_line(error)}). Check nvidia-smi, or use --engine cpu")


def _first_line(error: BaseException) -> str:
    return next((line.strip() for line in str(error).splitlines() if line.strip(" =\t")), type(error).__name__)
