"""The CPU kernels of the lookup ops: gather, sum of taps, epilogue and pooling in one pass."""
