"""Calls the head's kernel, with its workspace."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lutjax.codegen.cpu.handler import call_kernel
from lutjax.codegen.kernel import Kernel, KernelUnavailableError, Stage
from lutjax.ops.head.clustered import ClusteredHead
from lutjax.ops.head.kernels.rescoring import Rescoring
from lutjax.ops.head.kernels.screening import STATISTIC_COUNT, Screening, Workspace
from lutjax.ops.head.ranking import Ranking

if TYPE_CHECKING:
    from lutjax.ops.head.logits import PrunedHeadOp


@dataclasses.dataclass(frozen=True)
class HeadKernel(Kernel):
    """Screens and rescores. It has the operands of `PrunedHeadOp`."""

    rankings: tuple[Ranking, ...]

    def list_stages(self, operands: Any, results: Any) -> list[Stage]:
        (head, hidden, arrays, masks), (logits, rounds, workspace) = operands, results
        rescoring = Rescoring(head, hidden, arrays, masks, self.rankings, workspace, logits, rounds)
        return Screening(head, hidden, workspace).list_stages() + rescoring.list_stages()


def run_head_kernel(
    op: "PrunedHeadOp",
    head: ClusteredHead,
    hidden: Array,
    operands: Sequence[Array],
    exact_masks: Sequence[Array],
) -> list[Array]:
    if head.front.dtype != np.float32:
        raise KernelUnavailableError(f"a head's kernel does not compute in {head.front.dtype}")
    row_count = hidden.shape[0]
    (cluster_count, cluster_size), front_size = head.members.shape, len(head.front)

    def make_type(dtype: Any, *shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((row_count, *shape), dtype)

    workspace = Workspace(
        projection=make_type(np.float32, front_size),
        query=make_type(np.int8, front_size - 1),
        statistics=make_type(np.float32, STATISTIC_COUNT),
        estimates=make_type(np.float32, cluster_count, cluster_size),
        maxima=make_type(np.float32, cluster_count),
        scores=make_type(np.float32, cluster_count),
        is_refined=make_type(bool, cluster_count),
        bounds=make_type(np.float32, len(op.rankings), cluster_count),
    )
    results = make_type(np.float32, len(head.bias)), make_type(np.uint8, len(head.bias)), workspace
    arrays = jax.tree.map(jnp.atleast_1d, head), hidden, list(operands), list(exact_masks)
    logits, rounds, _ = call_kernel(HeadKernel(op.rankings), arrays, results)
    return [logits, rounds > 0]
