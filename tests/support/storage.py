"""One small model with a layer for each rule. The files in tests/data were saved from it."""

import flax.linen as nn
import jax
import numpy as np

import lutjax
from tests.support.common import assert_close, draw_ids, draw_params

RULES = [
    lutjax.Lookup(force=True),
    lutjax.SplitStrides(force=True),
    lutjax.SkipZeros(threshold=-0.5, pattern="grid", stride=2, radius=(1, 1), force=True),
    lutjax.PruneHead(threshold=1.0, preset=np.zeros(8), where="Dense", force=True),
]


class AllRulesModel(nn.Module):
    activation: object = nn.tanh
    stride: int = 2
    filters: int = 7

    @nn.compact
    def __call__(self, tokens, scale=1.0):
        x = self.activation(nn.Conv(self.filters, 3)(nn.Embed(23, 8)(tokens)) / 8)
        x = nn.ConvTranspose(8, (4,), (self.stride,))(x) / 4
        return nn.Dense(64)(nn.relu(nn.Conv(8, 3)(x)).mean(-2) * scale)


def optimize_with_all_rules(dtype=np.float32):
    params = jax.tree.map(lambda w: w.astype(dtype), draw_params(AllRulesModel(), draw_ids(2, 9)))
    return lutjax.optimize(
        AllRulesModel(), params, draw_ids(2, 9), rules=RULES, kwargs={"scale": 0.5}
    )


def assert_arrays_equal(actual, expected):
    assert jax.tree.map(lambda a: a.dtype, actual) == jax.tree.map(lambda a: a.dtype, expected)
    assert_close(actual, expected, 0)


def save_and_load(path, fn, optimized, *arguments, **options):
    """Saves `optimized`, an `(apply, state)` pair, and returns the pair that `load` restores.

    Asserts that both pairs give equal results for `arguments`. `options` are passed to `load`.
    """
    lutjax.save(path, *optimized)
    apply, state = lutjax.load(path, fn, **options)
    assert_arrays_equal(apply(state, *arguments), optimized[0](optimized[1], *arguments))
    return apply, state
