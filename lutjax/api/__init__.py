"""The public entry points: `optimize`, `split_strides`, `save` and `load`."""
