"""JAX transformations that make trained models faster by removing work they need not do."""

from lutjax import ops
from lutjax._version import __version__
from lutjax.api.loading import load
from lutjax.api.optimization import optimize
from lutjax.api.saving import save
from lutjax.api.split_strides import split_strides
from lutjax.methods.head.rule import PruneHead
from lutjax.methods.lookup.rule import Lookup
from lutjax.methods.strides.rule import SplitStrides
from lutjax.methods.zeros.rule import SkipZeros

__all__ = [
    "Lookup",
    "PruneHead",
    "SkipZeros",
    "SplitStrides",
    "__version__",
    "load",
    "ops",
    "optimize",
    "save",
    "split_strides",
]
