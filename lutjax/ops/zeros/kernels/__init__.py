"""The CPU kernels that compute only some tiles of a convolution."""
