"""Expression graphs that are built during the analysis, and evaluated later."""

import itertools
from collections.abc import Callable
from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import Array

from lutjax.graph.fingerprint import compute_fingerprint
from lutjax.graph.nodes import Node, Value
from lutjax.ops.common.hashing import compute_digest

_CREATION_COUNTER = itertools.count()


class LazyExpression(Value):
    """A deferred call of `function` on other expressions and on graph values.

    It is a value without an `aval`, and also the node that produces that value, so
    `evaluate_values` computes it and `get_backward_slice` traverses it.

    `label` must distinguish `function` from every other function of the same inputs, because
    expressions with equal keys are assumed to have equal elements. None means that it only
    reshapes.

    Attributes:
        key: a digest. If all of `graph_inputs` are input-independent, it is the same in every
            trace that contains this computation.
        graph_inputs: the graph values that the expression depends on, transitively.
    """

    def __init__(self, label: object, function: Callable[..., object], *inputs: Value) -> None:
        super().__init__(None, all(v.is_input_independent for v in inputs), cast(Node, self))
        self.function, self.inputs, self.outputs = function, inputs, (self,)
        self.index = next(_CREATION_COUNTER)
        keys = [_get_key(source) for source in inputs]
        self.key: str = keys[0] if label is None else compute_digest(label, keys)
        values = (s.graph_inputs if isinstance(s, LazyExpression) else (s,) for s in inputs)
        self.graph_inputs: tuple[Value, ...] = tuple(dict.fromkeys(itertools.chain(*values)))

    def run(self, *arrays: Array) -> list[object]:
        """Calls `function`. Constants, which can be Python scalars, are converted to arrays."""
        arguments = (
            array if value.constant is None else jnp.asarray(array, value.dtype)
            for value, array in zip(self.inputs, arrays, strict=True)
        )
        return [self.function(*arguments)]

    def astype(self, dtype: np.dtype) -> "LazyExpression":
        return LazyExpression(("cast", str(dtype)), lambda array: array.astype(dtype), self)


def _get_key(source: Value) -> str:
    if isinstance(source, LazyExpression):
        return source.key
    return compute_fingerprint([source]) if source.is_input_independent else f"value {id(source)}"


# Placeholders for the two integers that a table row is a function of. They count as inputs, so the
# input-independent subexpressions of a row are those that all rows share.
ID, CHANNEL = LazyExpression("id", int), LazyExpression("channel", int)
ID.is_input_independent = CHANNEL.is_input_independent = False


def make_unit_row(dtype: np.dtype) -> LazyExpression:
    return LazyExpression(("ones", str(dtype)), lambda: jnp.ones(1, dtype))
