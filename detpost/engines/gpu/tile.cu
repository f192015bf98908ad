// Lays one cell's prior boxes over a grid: out[row][column] = across[column] + down[row], `values` floats each.
// One of the two terms is always zero, so taking the other is exact even under flush to zero.

extern "C" __global__ void tile(const unsigned* across, const unsigned* down, long long columns, long long values,
                                long long count, unsigned* out) {
    const long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= count) return;
    const long long cell = i / values, value = i % values;
    out[i] = across[cell % columns * values + value] | down[cell / columns * values + value];
}
