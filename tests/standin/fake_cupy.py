"""The parts of the `cupy` module that the engine uses, and the ways in which they fail."""

from types import ModuleType, SimpleNamespace

import numpy as np

from tests.standin import arrays, kernels

_RUNTIME_ERRORS = {
    "driver": "cudaErrorInsufficientDriver: CUDA driver version is insufficient for CUDA runtime version",
    "device": "cudaErrorNoDevice: no CUDA-capable device is detected",
}


class FakeCupy(ModuleType):
    """
    schedule: one of SCHEDULES; by default each block draws its own.
    seed: for the scheduler and the junk.
    memory_limit: bytes that may be allocated at once.
    fail_after: launches that succeed; all later ones raise a RuntimeError.
    missing: "cupy", "driver", "device" or "nvrtc".
    transform: rewrites the text of each .cu file before it is built.
    """

    __version__ = "14.0.0+standin"
    ndarray = arrays.ndarray

    def __init__(self, schedule=None, seed=0, memory_limit=None, fail_after=None, missing=None, transform=str):
        super().__init__("cupy")
        assert missing in (None, "cupy", "nvrtc", *_RUNTIME_ERRORS)
        self.schedule, self.fail_after, self.missing, self._transform = (schedule, fail_after, missing, transform)
        self.launches = 0
        self.random_source = np.random.default_rng(seed)
        self.memory = arrays.Memory(memory_limit, self.random_source)
        stream = SimpleNamespace(synchronize=self._need_device)
        runtime = SimpleNamespace(
            getDeviceCount=lambda: self._need_device() or 1,
            getDevice=lambda: self._need_device() or 0,
            getDeviceProperties=lambda device: {"name": b"CPU stand-in"},
        )
        self.cuda = SimpleNamespace(runtime=runtime, get_current_stream=lambda: stream)

    def empty(self, shape, dtype=float):
        self._need_device()
        return self.memory.empty(shape, dtype)

    def asarray(self, array):
        self._need_device()
        return array if isinstance(array, self.ndarray) else self.memory.copy(np.asarray(array))

    def from_dlpack(self, array):
        if not isinstance(array, self.ndarray):
            raise TypeError(f"expected a device array, not {type(array).__name__}")
        return array

    def ascontiguousarray(self, array, dtype=None):
        dtype = np.dtype(self.from_dlpack(array).dtype if dtype is None else dtype)
        if array.flags.c_contiguous and array.dtype == dtype:
            return array
        return self.memory.copy(array.get().astype(dtype, order="C"))

    def RawModule(self, *, code, options=()):
        def get_function(name):  # as in CuPy, nothing is built before this
            self._need_device()
            if self.missing == "nvrtc":
                raise RuntimeError('Failure finding "libnvrtc.so": No such file: libnvrtc.so*')
            defines = tuple(option for option in options if option.startswith("-D"))
            return kernels.Kernel(kernels.build(self._transform(code), defines), name, self)

        return SimpleNamespace(get_function=get_function)

    def count_launch(self):
        if self.fail_after is not None and self.launches >= self.fail_after:
            raise RuntimeError("CUDA_ERROR_LAUNCH_FAILED: unspecified launch failure")
        self.launches += 1

    def _need_device(self):
        if self.missing in _RUNTIME_ERRORS:
            raise RuntimeError(_RUNTIME_ERRORS[self.missing])
