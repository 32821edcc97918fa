"""The CUDA kernels of the steps of a head that depend on its data."""
