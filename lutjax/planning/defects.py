"""Detects weights that make precomputed data inaccurate, in `optimize` and in `prepare`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lutjax.planning.plan import PlanEntry
from lutjax.planning.rules import RewriteGroup
from lutjax.sharding.arrays import is_traced


def find_defect(group: RewriteGroup, precomputed: Any) -> str | None:
    """Returns why the concrete data `precomputed` is inaccurate, or None."""
    defects = group.find_defects(precomputed)
    return next((reason for reason, has_defect in defects.items() if has_defect), None)


def check_precomputed(entry: PlanEntry, precomputed: Any) -> Any:
    """Returns `precomputed`, after checking it for defects.

    Raises:
        ValueError: if it has a defect. If it is traced, the error is raised at run time.
    """
    for reason, has_defect in entry.rewrite_group.find_defects(precomputed).items():
        message = (
            f"With these weights, {entry.rule.name} would be inaccurate for "
            f"{', '.join(entry.layer_names.values())}: {reason}. Call optimize again with them."
        )
        if is_traced(has_defect):
            precomputed = _raise_at_run_time(has_defect, message, precomputed)
        elif has_defect:
            raise ValueError(message)
    return precomputed


def _raise_at_run_time(flag: jax.Array, message: str, precomputed: Any) -> Any:
    def raise_if_set(flag: np.ndarray) -> np.ndarray:
        # Under `vmap`, both branches of the `cond` run.
        if np.any(flag):
            raise ValueError(message)
        return np.zeros_like(flag)

    def call_host() -> jax.Array:
        return jax.pure_callback(raise_if_set, jax.typeof(flag), flag, vmap_method="expand_dims")

    # The result depends on the callback, which XLA would otherwise remove.
    zero = lax.cond(flag, call_host, lambda: jnp.zeros_like(flag))
    return jax.tree.map(lambda array: array + zero.astype(array.dtype), precomputed)
