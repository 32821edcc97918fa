"""The CPU kernels of convolutions: blocks are staged in cache, multiplied, and stored."""
