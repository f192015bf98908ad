"""The GPU engine: CUDA kernels in the .cu files here, loaded through CuPy on first use."""
