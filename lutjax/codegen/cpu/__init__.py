"""The CPU target: compiles kernels for the host, and runs them through XLA's FFI."""
