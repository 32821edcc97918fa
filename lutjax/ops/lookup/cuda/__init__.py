"""The CUDA kernels of the lookup ops."""
