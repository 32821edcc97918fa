"""The CUDA target: grids of threads, compiled to PTX by LLVM and launched by XLA."""
