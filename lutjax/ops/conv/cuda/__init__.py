"""The CUDA kernels of depthwise convolutions. Dense ones are left to cuDNN and cuBLAS."""
