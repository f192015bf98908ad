"""The stand-in notices what it claims to notice."""

import numpy as np
import pytest

from tests.standin import KernelFault, simulated_gpu

SOURCE = """
extern "C" __global__ void fill(int* out, long long count) { if (threadIdx.x < count) out[threadIdx.x] = 7; }
extern "C" __global__ void early_exit(int* out) { if (threadIdx.x != 5) __syncthreads(); }
extern "C" __global__ void two_barriers(int* out) {
    if (threadIdx.x < 32) __syncthreads();
    else __syncthreads();
}
extern "C" __global__ void half_ballot(int* out) { if (threadIdx.x % 2) __ballot_sync(~0u, 1); }
extern "C" __global__ void spin(int* out) { while (threadIdx.x) __nanosleep(1); }
extern "C" __global__ void overrun(int* out) { out[threadIdx.x + 1] = 0; }
extern "C" __global__ void unset(int* out) {
    __shared__ int values[64];
    out[threadIdx.x] = values[threadIdx.x];
    values[threadIdx.x] = 0;
}
extern "C" __global__ void arrivals(int* out) {
    __shared__ int count;
    count = 0;
    __syncthreads();
    __syncwarp();
    out[atomicAdd(&count, 1)] = threadIdx.x / 32;
}
extern "C" __global__ void exchanges(int* out) {
    const int own = threadIdx.x;
    out[own] = __shfl_sync(~0u, own, 3) + 100 * __shfl_xor_sync(~0u, own, 1);
    out[own] += 10000 * __any_sync(~0u, own == 40);
}
"""


def run(name, blocks=1, **options):
    with simulated_gpu(**options) as cupy:
        out = cupy.empty(64, "int32")
        cupy.RawModule(code=SOURCE).get_function(name)((blocks,), (64,), (out,))
        return out.get()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("early_exit", "divergent barrier"),
        ("two_barriers", "divergent barrier"),
        ("half_ballot", "lacks lanes"),
        ("spin", "deadlock"),
        ("overrun", "wrote outside argument 0"),
    ],
)
def test_faulty_kernels(name, message):
    with pytest.raises(KernelFault, match=message):
        run(name)


def test_warp_operations():
    own = np.arange(64)
    assert (run("exchanges") == own // 32 * 32 + 3 + 100 * (own ^ 1) + 10000 * (own >= 32)).all()


def test_each_block_starts_with_junk_in_shared_memory():
    assert len(set(run("unset", blocks=2))) == 64


def test_schedules():
    assert np.count_nonzero(np.diff(run("arrivals", schedule="uniform"))) > 2
    assert np.count_nonzero(np.diff(run("arrivals", schedule="run ahead"))) == 1
    first, again, other = (run("arrivals", schedule="uniform", seed=seed).tolist() for seed in (1, 1, 2))
    assert first == again != other


def test_arguments_are_checked():
    with simulated_gpu() as cupy:
        fill, out = cupy.RawModule(code=SOURCE).get_function("fill"), cupy.empty(8, "int32")
        for arguments, message in [
            ((out,), "takes 2 arguments"),
            ((cupy.empty(8, "int64"), 1), "array of int64"),
            ((cupy.empty(8, "float32"), 1), "array of float32"),
            ((np.empty(8, np.int32), 1), "host ndarray"),
            ((out[::2], 1), "strided"),
            ((cupy.asarray(np.ones((2, 4), np.int32).T), 1), "strided"),
            ((out, 1.0), "scalar float64"),
            ((out, True), "scalar bool"),
            ((out, np.int32(1)), "scalar int32"),
            ((out, None), "None"),
            ((out, out.max()), "device array"),
        ]:
            with pytest.raises(KernelFault, match=message):
                fill((1,), (32,), arguments)
        with pytest.raises(KernelFault, match="0 blocks"):
            fill((0,), (32,), (out, 1))
        fill((1,), (32,), (out, 4))
        assert (out.get() == 7).tolist() == [True] * 4 + [False] * 4


def test_device_arrays_do_not_mix_with_host_arrays():
    with simulated_gpu() as cupy:
        array = cupy.empty(3, "int32")
        for mix in (np.asarray, np.ones(3).__radd__, np.negative, list):
            with pytest.raises(TypeError):
                mix(array)


def test_memory_is_freed_with_its_last_view():
    with simulated_gpu(memory_limit=100) as cupy:
        view = cupy.empty(60, "uint8")[:1]
        with pytest.raises(MemoryError):
            cupy.empty(60, "uint8")
        del view
        cupy.empty(100, "uint8")
