"""Compiles loops that are written in Python, with LLVM, to kernels that XLA calls.

`values`, `buffers`, `control` and `functions` are the language, which is the same for every target.
`cpu/` compiles it for the host, and `cuda/` for NVIDIA GPUs. Nothing here knows an op.
"""
