"""NVRTC builds every kernel as CuPy would, and the PTX keeps the CPU's arithmetic. No GPU is needed."""

import ctypes
import importlib.metadata
import itertools
import re
from pathlib import Path

import pytest

from detpost.engines.gpu import device

SOURCES = {path.name: path.read_text() for path in sorted(Path(device.__file__).parent.glob("*.cu"))}
ARCHITECTURES = (60, 75, 80, 90, 120)


def variants():
    for file, source in SOURCES.items():
        names = sorted(set(re.findall(r"(?:#ifn?def |defined\()([A-Z]\w*)", source)))
        for count in range(len(names) + 1):
            for chosen in itertools.combinations(names, count):
                yield pytest.param(file, [f"-D{name}" for name in chosen], id="-".join([file, *chosen]))


@pytest.fixture(scope="module")
def nvrtc():
    try:
        files = importlib.metadata.files("nvidia-cuda-nvrtc-cu12")
    except importlib.metadata.PackageNotFoundError:
        files = []
    paths = [file.locate() for file in files if file.name == "libnvrtc.so.12"]
    if not paths:
        pytest.skip("needs the nvidia-cuda-nvrtc-cu12 wheel for Linux")
    return ctypes.CDLL(str(paths[0]))


def _output(nvrtc, program, name):
    size = ctypes.c_size_t()
    nvrtc[f"nvrtcGet{name}Size"](program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    nvrtc[f"nvrtcGet{name}"](program, text)
    return text.value.decode()


def ptx_of(nvrtc, source, options, architecture=80):
    """A real architecture makes NVRTC assemble the PTX too, which is what checks the inline instructions."""
    options = [*options, "-ftz=true", f"-arch=sm_{architecture}"]  # CuPy appends these two
    program = ctypes.c_void_p()
    assert not nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    try:
        encoded = (ctypes.c_char_p * len(options))(*map(str.encode, options))
        failed = nvrtc.nvrtcCompileProgram(program, len(options), encoded)
        assert not failed, _output(nvrtc, program, "ProgramLog")
        return _output(nvrtc, program, "PTX")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def inexact(ptx):
    """The instructions that fuse, flush to zero or approximate."""
    return set(re.findall(r"\b(?:(?:fma|mad)[.\w]*\.f\d+|\w[.\w]*\.(?:ftz|approx|full)\b[.\w]*)", ptx))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(("file", "defines"), list(variants()))
def test_kernels_build_with_exact_arithmetic(nvrtc, file, defines, architecture):
    ptx = ptx_of(nvrtc, SOURCES[file], [*device.NVRTC_OPTIONS, *defines], architecture)
    assert ptx.count(".entry ") == SOURCES[file].count("__global__") > 0
    assert not inexact(ptx)


def test_fusing_would_be_noticed(nvrtc):
    options = [option for option in device.NVRTC_OPTIONS if option != "--fmad=false"]
    assert "fma.rn.f64" in inexact(ptx_of(nvrtc, SOURCES["suppress.cu"], [*options, "-DWIDE"]))


def test_flushing_would_be_noticed(nvrtc):
    plain_operators = SOURCES["suppress.cu"].replace("#if defined(__CUDA_ARCH__)", "#if 0")
    assert "div.rn.ftz.f32" in inexact(ptx_of(nvrtc, plain_operators, device.NVRTC_OPTIONS))


def test_a_wrong_inline_instruction_would_be_noticed(nvrtc):
    with pytest.raises(AssertionError, match="ptxas"):
        ptx_of(nvrtc, SOURCES["suppress.cu"].replace('"div.rn"', '"divide.rn"'), device.NVRTC_OPTIONS)
