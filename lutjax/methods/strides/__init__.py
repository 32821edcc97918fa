"""Stride splitting: transposed and backward convolutions, computed phase by phase."""
