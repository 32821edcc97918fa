"""Benchmarks of lutjax against JAX and other libraries. Run `python -m benchmarks --help`."""
