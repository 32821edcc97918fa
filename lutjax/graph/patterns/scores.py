"""Finds the floating-point scores from which a result is selected."""

import jax.numpy as jnp

from lutjax.graph.nodes import Value


def find_scores(result: Value) -> Value | None:
    """Returns `result` if it is floating-point, else the scores before its argmax, or None."""
    while not jnp.issubdtype(result.dtype, jnp.floating):
        node = result.node
        if not node or not (node.is_reshape or node.name in ("argmax", "convert_element_type")):
            return None
        result = node.inputs[0]
    return result
