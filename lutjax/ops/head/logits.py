"""Computes the promising outputs of a large layer exactly, and estimates the others."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from lutjax.ops.common.compilation import jit_op
from lutjax.ops.common.expressions import INPUT, Argument, Expression, Operation
from lutjax.ops.common.op import BatchAxis, Implementation, Op
from lutjax.ops.common.target import Target
from lutjax.ops.common.verification import can_launch_cuda_kernels
from lutjax.ops.head.clustered import ClusteredHead, Sketch
from lutjax.ops.head.kernels.calls import run_head_kernel
from lutjax.ops.head.ranking import Ranking
from lutjax.ops.head.xla import run_plain_head

# A GPU's costs, as bytes of weights that it reads meanwhile: for each output, and for each call.
_GPU_OUTPUT_BYTES, _GPU_LAUNCH_BYTES = 160, 2**24


@jit_op("head", "hidden", "mask")
def head_logits(head: ClusteredHead, hidden: ArrayLike, mask: ArrayLike | None = None) -> Array:
    """Computes the selected outputs of `hidden @ weights.T + bias`, and estimates the others.

    If `head.slack` is set, the largest output is always an exact one.

    Args:
        head: from `cluster_head` or `sketch_head`.
        hidden: `[..., features]`.
        mask: booleans that broadcast to `[..., outputs]`. The largest output whose mask is true is
            then exact too. The result is not masked. Requires `head.slack`.
    """
    hidden, (output_count, feature_count) = jnp.asarray(hidden), head.weights.shape
    if hidden.shape[-1:] != (feature_count,):
        raise ValueError(
            f"hidden must have shape [..., {feature_count}] for this head; got {hidden.shape}."
        )
    shape = *hidden.shape[:-1], output_count
    offsets = []
    if mask is not None:
        if head.slack is None:
            raise ValueError(
                "mask requires a head with a slack, but this head has a threshold. Build the head "
                "with sketch_head."
            )
        offsets.append(convert_mask_to_offsets(mask, shape))
    op = PrunedHeadOp(offset_count=len(offsets))
    logits, _ = op(head, hidden.reshape(-1, feature_count), offsets, [])
    return logits.reshape(shape)


def convert_mask_to_offsets(mask: ArrayLike, logits_shape: tuple[int, ...]) -> Array:
    """Validates a caller's mask, and returns it as `[rows or 1, outputs]` of 0 and -inf."""
    mask = jnp.asarray(mask)
    size_pairs = zip(mask.shape[::-1], logits_shape[::-1], strict=False)
    is_broadcastable = mask.ndim <= len(logits_shape) and all(
        mask_size in (1, size) for mask_size, size in size_pairs
    )
    if not (is_broadcastable and mask.shape[-1:] == logits_shape[-1:]):
        raise ValueError(
            f"mask must broadcast to the logits' shape {logits_shape}, with one element for each "
            f"output in its last axis; got mask.shape={mask.shape}."
        )
    if jnp.issubdtype(mask.dtype, jnp.inexact):
        raise ValueError(
            f"mask must be boolean, true for the allowed outputs; got dtype {mask.dtype}. For an "
            "additive mask, pass bias == 0."
        )
    return flatten_operand(jnp.where(mask, 0, jnp.float32(-jnp.inf)), logits_shape)


def flatten_operand(operand: Array, shape: tuple[int, ...]) -> Array:
    """Reshapes an array that broadcasts to `shape` to `[rows or 1, outputs or 1]`."""
    if math.prod(operand.shape[:-1]) != 1:
        operand = jnp.broadcast_to(operand, (*shape[:-1], operand.shape[-1]))
    return operand.reshape(-1, operand.shape[-1])


@dataclasses.dataclass(frozen=True)
class PrunedHeadOp(Op):
    """Runs a clustered head.

    Its operands are `(head, hidden, operands, exact_masks)`. `hidden` is `[rows, features]`, and
    each of `operands` is `[rows or 1, outputs or 1]`. Each of `exact_masks` is `[rows or 1,
    outputs]`, and true for outputs that must be exact. Its results are the logits before
    `transform`, and whether each is exact.

    Attributes:
        transform: logits and scores are compared as `transform(logits, *operands)`, which must be
            monotonic.
        output_dtype: the dtype that the logits are later rounded to.
        offset_count: the number of `operands`, at their start, that are offsets. The largest
            outputs are also exact after each of them is added to the transformed logits.
        max_pruned_rows: a call with more rows than this uses the dense product.
        max_plain_rows: the same on a CPU without the kernel, which is slower.
        is_forced: whether it prunes on an accelerator even where the dense product is faster.
        precision: the precision of the dense product.
    """

    implementations: ClassVar = {
        "kernel": Implementation(run_head_kernel, "cpu", is_kernel=True),
        "xla": Implementation(run_plain_head),
    }
    has_dynamic_loop = True

    transform: Expression | None = None
    output_dtype: DTypeLike = jnp.float32
    offset_count: int = 0
    max_pruned_rows: float = math.inf
    precision: jax.lax.PrecisionLike = None
    max_plain_rows: float = math.inf
    is_forced: bool = True

    @property
    def rankings(self) -> tuple[Ranking, ...]:
        """The orders in which the largest outputs are exact, as functions of all the operands."""
        transform, count = self.transform, self.offset_count
        if transform:
            arguments = (x for x in transform.walk() if isinstance(x, Argument) and x.index)
            transform = transform.substitute({x: Argument(x.index + count) for x in arguments})
        logits = Operation("convert_element_type", (transform or INPUT,), jnp.float32)
        sums = [Operation("add", (logits, Argument(1 + i)), jnp.float32) for i in range(count)]
        resolution = float(jnp.finfo(self.output_dtype).eps)
        return tuple(Ranking(expression, resolution) for expression in (transform, *sums))

    def get_result_types(self, *operands: Any) -> list[jax.ShapeDtypeStruct]:
        head, shape = operands[0], (operands[1].shape[0], *operands[0].bias.shape)
        return [jax.ShapeDtypeStruct(shape, dtype) for dtype in (head.front.dtype, bool)]

    def get_batch_axes(self, *operands: Any) -> tuple[BatchAxis, ...]:
        return BatchAxis.ABSENT, BatchAxis.PRESENT, *[BatchAxis.BROADCASTABLE] * 2

    def is_dense(self, row_count: int) -> bool:
        """Returns whether a call with `row_count` rows uses the dense product."""
        is_symbolic = jax.export.is_symbolic_dim(row_count)
        return not is_symbolic and not 0 < row_count <= self.max_pruned_rows

    def run_form(self, form: str, target: Target, *arrays: Any) -> list[Array]:
        head, hidden, operands, exact_masks = arrays
        head, hidden = _convert_settings(head, operands), hidden.astype(head.front.dtype)
        run_pruned = functools.partial(
            super().run_form, form, target, head, hidden, operands, exact_masks
        )

        def run_dense() -> list[Array]:
            logits = jnp.inner(hidden * head.gain, head.weights, precision=self.precision)
            return [logits + head.bias, jnp.ones_like(logits, bool)]

        row_count = hidden.shape[0]
        max_rows = self._get_max_jax_rows(head, target) if form == "xla" else math.inf
        if not jax.export.is_symbolic_dim(row_count):
            return run_dense() if self.is_dense(row_count) or row_count > max_rows else run_pruned()
        return jax.lax.cond(jnp.asarray(row_count) > max_rows, run_dense, run_pruned)

    def _get_max_jax_rows(self, head: ClusteredHead, target: Target) -> float:
        if not target.is_accelerator:
            return self.max_plain_rows
        if self.is_forced:
            return math.inf
        if not can_launch_cuda_kernels(target):
            return 0  # it would compute every output anyway
        # A GPU multiplies many rows in the time that it reads the weights.
        codes = [head.screen.codes[0]] if isinstance(head.screen, Sketch) else []
        row_bytes = sum(array.nbytes for array in codes) + _GPU_OUTPUT_BYTES * len(head.bias)
        return (head.weights.nbytes - head.front.nbytes - _GPU_LAUNCH_BYTES) / row_bytes


def _convert_settings(head: ClusteredHead, operands: Sequence[Array]) -> ClusteredHead:
    """Gives the head's scalars their dtypes, and adapts its screen to `operands`."""
    dtypes: dict[str, DTypeLike] = dict.fromkeys(("threshold", "slack", "gain"), head.front.dtype)
    dtypes |= dict.fromkeys(("candidate_count", "top_k"), jnp.int32)
    settings: dict[str, Any] = {
        name: jnp.asarray(value, dtype)
        for name, dtype in dtypes.items()
        if (value := getattr(head, name)) is not None
    }
    screen = head.screen
    if isinstance(screen, Sketch) and any(operand.shape[1] > 1 for operand in operands):
        # A mask can promote any output, and only the error after a plane is known to be normal.
        counts = jnp.asarray(screen.refined_counts).at[0].set(len(head.members))
        screen = screen._replace(refined_counts=counts)
    return head._replace(screen=screen, **settings)
