"""Measures the rate at which all cores read an array in order, the limit for lookup kernels."""

import timeit

import torch


def main() -> None:
    for megabytes in (1, 16, 64, 1024):
        matrix, vector = torch.ones(megabytes * 2**10, 256), torch.ones(256)
        seconds = min(
            min(timeit.repeat(reduce, number=1, repeat=20_000 // megabytes))
            for reduce in (matrix.sum, lambda: matrix @ vector)  # noqa: B023
        )
        print(f"{megabytes} MiB: {matrix.nbytes / seconds / 1e9:.0f} GB/s")


main()
