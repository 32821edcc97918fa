"""A convolution fused with its ReLU, which skips outputs that are predicted to be zero."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from lutjax.codegen.kernel import Kernel
from lutjax.ops.common.arguments import build_geometry
from lutjax.ops.common.compilation import jit_op
from lutjax.ops.common.expressions import INPUT, Argument, Constant, Expression, Operation
from lutjax.ops.common.geometry import ConvGeometry, get_accumulator_dtype
from lutjax.ops.common.op import BatchAxis, Implementation, Op
from lutjax.ops.common.target import CPU, Target
from lutjax.ops.common.xla_convolution import run_xla_conv
from lutjax.ops.conv.forward import ConvOperands, Packing, build_channels_last_spec
from lutjax.ops.conv.kernels.calls import OperandList
from lutjax.ops.zeros.kernels.masking import MaskingKernel
from lutjax.ops.zeros.repeats import SkipRepeatsOp
from lutjax.ops.zeros.sampling import (
    Phase,
    Sampling,
    compute_cell_scores,
    compute_predictor_scores,
    count_cells,
    slice_phase,
)
from lutjax.ops.zeros.tiles import (
    Indices,
    compute_tile_shape,
    convolve_live_tiles,
    expand_tiles,
    gather_positions,
    pool_tiles,
    subsample_geometry,
)

_OUTLIER_RATIO = 4  # applies to square roots, so an outlier exceeds 16 times the level


@jit_op("values", "threshold")
def predict_zeros(
    values: ArrayLike,
    sampling: Sampling | None = None,
    threshold: ArrayLike | Sequence[float] = 0.0,
) -> Array:
    """Returns a boolean mask of the outputs that would be skipped.

    Args:
        values: the ReLU's input, `[batch, *spatial, channels]`. Only sampled positions are read.
        sampling: the pattern and the criterion. The default is `Sampling()`.
        threshold: a scalar, or one value for each channel.
    """
    values = jnp.asarray(values)
    _check_rank("values", values)
    values = values.astype(jnp.promote_types(values.dtype, jnp.float32))
    scores = compute_predictor_scores(values, sampling or Sampling())
    return is_skipped(scores, jnp.asarray(threshold))


def is_skipped(scores: Array, thresholds: Array) -> Array:
    """Compares predictor scores with thresholds. NaN is not skipped, so that it propagates."""
    return (scores <= thresholds) & (scores < jnp.inf)


def measure_levels(samples: Array) -> Array:
    """Returns the typical difference between adjacent samples, as `[batch, 1, ..., channels]`.

    This level is proportional to the signal's amplitude. It is unaffected by a bias and by constant
    regions, and a second pass excludes the outliers that would dominate it.
    """

    def average_nonzero(roots: Array) -> Array:
        return roots.sum(1) / jnp.maximum(jnp.sign(roots).sum(1), 1)

    rows = samples.reshape(samples.shape[0], math.prod(samples.shape[1:-1]), samples.shape[-1])
    roots = jnp.sqrt(abs(rows[:, 1:] - rows[:, :-1]))
    is_outlier = roots > _OUTLIER_RATIO * average_nonzero(roots)[:, None]
    levels = jnp.square(average_nonzero(jnp.where(is_outlier, 0, roots)))
    return jnp.expand_dims(levels, range(1, samples.ndim - 1))


def resolve_thresholds(thresholds: Array, samples: Array) -> Array:
    """Returns the absolute thresholds for each item of the batch.

    Args:
        thresholds: `[channels]` if absolute. Otherwise `[3, channels]`: multiples of the item's
            level, and the minimum and the maximum mean level at which outputs may be skipped.
        samples: the ReLU's input at the start of each cell, `[batch, *cells, channels]`.
    """
    if thresholds.ndim < 2:
        return thresholds
    (factors, min_levels, max_levels), levels = thresholds, measure_levels(samples)
    # A single channel's level is too noisy to disable skipping for all.
    means = levels.mean(-1, keepdims=True)
    is_in_range = (means == 0) | ((means >= min_levels) & (means < max_levels))
    is_enabled = is_in_range & (factors > -jnp.inf)
    return jnp.where(is_enabled, jnp.nan_to_num(factors) * levels, -jnp.inf)


@jit_op("x", "kernel", "scale", "bias", "residual", "cap", "threshold")
def skip_zeros_conv(
    x: ArrayLike,
    kernel: ArrayLike,
    strides: int | Sequence[int] = 1,
    padding: str | Sequence[tuple[int, int]] = "SAME",
    *,
    dilation: int | Sequence[int] = 1,
    scale: ArrayLike | Sequence[float] = 1.0,
    bias: ArrayLike | Sequence[float] = 0.0,
    residual: ArrayLike | Sequence[float] = 0.0,
    cap: float = math.inf,
    sampling: Sampling | None = None,
    threshold: ArrayLike | Sequence[float] = 0.0,
    channel_groups: ArrayLike | Sequence[Sequence[int]] | None = None,
) -> Array:
    """Computes `clip(conv(x, kernel) * scale + bias + residual, 0, cap)`, skipping predicted zeros.

    Args:
        x: `[batch, *spatial, features]`, with one to three spatial axes.
        kernel: `[*taps, features, filters]`.
        strides, padding, dilation: as for `lax.conv_general_dilated`.
        scale, bias, residual: broadcast to the output's shape.
        cap: the upper bound of the activation, such as 6 for ReLU6.
        sampling: the pattern and the criterion. The default is `Sampling()`.
        threshold: an output is computed if the criterion over its references exceeds this value.
            A scalar, or one value for each filter.
        channel_groups: filter indices, `[group_count, group_size]`. The filters of a row are
            skipped or computed together, which affects only the speed. The default is one group.

    Raises:
        ValueError: if `x`, `kernel` or `channel_groups` has an invalid shape, or if
            `channel_groups` omits a filter.
    """
    x, kernel = jnp.asarray(x), jnp.asarray(kernel)
    _check_rank("x", x)
    if kernel.ndim != x.ndim or kernel.shape[-2] != x.shape[-1]:
        raise ValueError(
            f"kernel must be [*taps, {x.shape[-1]}, filters] for x.shape={x.shape}; "
            f"got kernel.shape={kernel.shape}."
        )
    filter_count = kernel.shape[-1]
    groups = None if channel_groups is None else np.asarray(channel_groups)
    if groups is not None and (groups.ndim != 2 or set(groups.flat) != {*range(filter_count)}):
        raise ValueError(
            "channel_groups must be [group_count, group_size], and contain exactly the filter "
            f"indices from 0 to {filter_count - 1}; got {groups.tolist()}."
        )
    geometry = build_geometry(x.shape, kernel.shape, strides, padding, dilation, groups=1)
    dtype, shape = jnp.result_type(x, kernel, 0.0), geometry.output_shape
    if 0 in shape:
        return jnp.zeros(shape, dtype)
    sum_dtype = get_accumulator_dtype(dtype)
    operands = [jnp.asarray(operand, sum_dtype) for operand in (scale, bias, residual, cap)]
    operands = [
        jnp.broadcast_to(operand, shape if operand.ndim > 1 else shape[-1:]) for operand in operands
    ]
    preactivation: Expression = INPUT
    for index, name in enumerate(("mul", "add", "add"), 1):
        preactivation = Operation(name, (preactivation, Argument(index)), sum_dtype)
    relu = Operation("max", (INPUT, Constant(0, sum_dtype)), sum_dtype)
    activation = Operation("min", (relu, Argument(4)), sum_dtype)
    op = SkipZerosOp(geometry, sampling or Sampling(), preactivation, activation, dtype)
    thresholds = jnp.broadcast_to(jnp.asarray(threshold), (filter_count,))
    return op.with_groups(groups)(
        ZerosOperands(x.astype(dtype), kernel.astype(dtype), thresholds, operands)
    )[0]


def _check_rank(name: str, array: Array) -> None:
    if not 3 <= array.ndim <= 5:
        raise ValueError(
            f"{name} must be [batch, *spatial, channels], with 1 to 3 spatial axes; "
            f"got {name}.shape={array.shape}."
        )


class ZerosOperands(NamedTuple):
    """The operands of a `SkipZerosOp`, with channels last.

    Attributes:
        thresholds: in the format of `resolve_thresholds`.
        others: those of the expressions. Each has the output's shape, or is `[filters]`.
        packed: the packed weights, if the op has a `packing`.
    """

    x: Array
    kernel: Array
    thresholds: Array
    others: Sequence[Array] = ()
    packed: Any = None


class Prediction(NamedTuple):
    """What the samples determine. The arrays are `[batch, *cells, channels or 1]`.

    Attributes:
        skip_masks: the outputs that are zero, unless they are samples, for each class of phases.
        phase_classes: each phase's index in `skip_masks`.
        is_live: whether a cell has an output to compute.
    """

    skip_masks: Sequence[Array]
    phase_classes: np.ndarray
    is_live: Array

    def gather_skip_mask(self, indices: Indices) -> Array:
        """Returns the masks at some positions of the output."""
        (batch_index, *position), period = indices, len(self.phase_classes)
        class_index = jnp.asarray(self.phase_classes)[tuple(index % period for index in position)]
        mask_indices = [batch_index, *(index // period for index in position), class_index]
        return gather_positions(jnp.stack(self.skip_masks, -2), mask_indices)


def predict_cells(
    samples: Mapping[Phase, Array],
    spatial_shape: Sequence[int],
    sampling: Sampling,
    thresholds: Array,
    keeps_live_tiles: bool,
) -> Prediction:
    """`samples` are the ReLU's input, as in `compute_cell_scores`."""
    class_scores, phase_classes = compute_cell_scores(samples, spatial_shape, sampling)
    thresholds = resolve_thresholds(thresholds, samples[(0,) * len(spatial_shape)])
    skip_masks = [is_skipped(scores, thresholds) for scores in class_scores]
    is_live = ~functools.reduce(operator.and_, skip_masks[1:]).all(-1, keepdims=True)
    if not keeps_live_tiles:
        return Prediction(skip_masks, phase_classes, is_live)
    tile_shape = count_cells(compute_tile_shape(spatial_shape, sampling.stride), sampling.stride)
    is_live = expand_tiles(pool_tiles(is_live, tile_shape), tile_shape, is_live.shape[1:-1])
    return Prediction([~is_live], np.zeros_like(phase_classes), is_live)


@dataclasses.dataclass(frozen=True)
class SkipZerosOp(Op):
    """Computes a convolution with its ReLU, and skips the outputs that are predicted to be zero.

    It takes one `ZerosOperands`. Its kernel also skips tiles that repeat, as `SkipRepeatsOp` does.

    Attributes:
        preactivation: computes the ReLU's input from `(convolution, *others)`.
        activation: computes the result, of type `dtype`, from that input and `others`.
        keeps_live_tiles: whether to keep all outputs of a live tile, even predicted zeros.
        groups: the indices of the filters that are computed together. Empty for one group.
        packing: describes the packed weights, which serve only one group.
        is_forced: whether it sets the predicted zeros on an accelerator, where that only adds work.
    """

    implementations: ClassVar = {
        "live tiles": Implementation(
            lambda op, x: op._run_groups(op._run_kernel, x), "cpu", is_kernel=True
        ),
        "loop": Implementation(lambda op, x: op._run_groups(op._run_loop, x), "cpu"),
        # A loop over the live tiles would make an accelerator wait for the host.
        "xla": Implementation(lambda op, x: op._run_groups(op._run_masked, x)),
    }
    has_dynamic_loop = True

    geometry: ConvGeometry
    sampling: Sampling
    preactivation: Expression
    activation: Expression
    dtype: DTypeLike
    keeps_live_tiles: bool = False
    groups: tuple[tuple[int, ...], ...] = ()
    packing: Packing | None = None
    is_forced: bool = True

    def with_groups(self, groups: np.ndarray | None) -> "SkipZerosOp":
        rows = [] if groups is None else groups.tolist()
        return dataclasses.replace(self, groups=tuple(map(tuple, rows)))

    def get_result_types(self, *operands: Any) -> list[jax.ShapeDtypeStruct]:
        shape = operands[0].x.shape[0], *self.geometry.output_shape[1:]
        return [jax.ShapeDtypeStruct(shape, self.dtype)]

    def get_batch_axes(self, *operands: Any) -> tuple[object, ...]:
        present, absent = BatchAxis.PRESENT, BatchAxis.ABSENT
        kinds = [present if array.ndim > 1 else absent for array in operands[0].others]
        return (ZerosOperands(present, absent, absent, kinds, absent),)  # type: ignore[arg-type]

    def run_form(self, form: str, target: Target, *operands: Any) -> list[Array]:
        if self.is_forced or not target.is_accelerator:
            return super().run_form(form, target, *operands)
        (x, kernel, _, others, _), geometry = operands[0], self.geometry
        dtype = jnp.promote_types(x.dtype, self.dtype)
        y = run_xla_conv(x, kernel, geometry.axes, geometry.precision, dtype=dtype)
        return [self._apply_epilogue(y.astype(get_accumulator_dtype(y.dtype)), others)]

    def _apply_epilogue(self, y: Array, others: Sequence[Array]) -> Array:
        return self.activation(self.preactivation(y, *others), *others).astype(self.dtype)

    def _run_groups(
        self, run_group: Callable[[ZerosOperands], Array], operands: ZerosOperands
    ) -> list[Array]:
        if not self.groups:
            return [run_group(operands)]
        groups, per_filter = np.array(self.groups), operands[1:4]
        outputs = [
            run_group(
                ZerosOperands(
                    operands.x, *jax.tree.map(operator.itemgetter((..., group)), per_filter)
                )
            )
            for group in groups
        ]
        inverse = (
            jnp.zeros(operands.kernel.shape[-1], int)
            .at[groups.ravel()]
            .set(jnp.arange(groups.size))
        )
        return [jnp.concatenate(outputs, -1).at[..., inverse].get(mode="promise_in_bounds")]

    def _predict_zeros(
        self, operands: ZerosOperands, convolve: Callable[[Phase], Array]
    ) -> tuple[dict[Phase, Array], Prediction]:
        """Returns the result at each sampled phase, and the prediction."""
        shape, period = self.geometry.output_sizes, self.sampling.stride
        preactivations, samples = {}, {}
        for phase in self.sampling.list_sampled_phases(len(shape)):
            others = [slice_phase(a, phase, period) if a.ndim > 1 else a for a in operands.others]
            preactivations[phase] = y = self.preactivation(convolve(phase), *others)
            samples[phase] = self.activation(y, *others).astype(self.dtype)
        settings = self.sampling, operands.thresholds, self.keeps_live_tiles
        return samples, predict_cells(preactivations, shape, *settings)

    def _run_kernel(self, operands: ZerosOperands) -> Array:
        x, period, packing = operands.x, self.sampling.stride, None if self.groups else self.packing
        sizes: dict[str, Any] = {
            "batch": x.shape[0],
            "filters": operands.kernel.shape[-1] // self.geometry.groups,
        }
        others = [jnp.expand_dims(a, range(x.ndim - a.ndim)) for a in operands.others]
        conv_operands = ConvOperands([[x]], operands.kernel, (), operands.packed)

        def build_op(
            geometry: ConvGeometry, dtype: DTypeLike, epilogue: Expression
        ) -> SkipRepeatsOp:
            layer = build_channels_last_spec(dataclasses.replace(geometry, **sizes), x.dtype, dtype)
            layer = dataclasses.replace(layer, epilogue=epilogue, packing=packing)
            form = layer.list_forms_for(CPU)[0]
            return SkipRepeatsOp(layer=dataclasses.replace(layer, form=form))

        def convolve(phase: Phase) -> Array:
            geometry = subsample_geometry(self.geometry, phase, period)
            return build_op(geometry, np.float32, INPUT).run_kernel(conv_operands, OperandList())[0]

        samples, (skip_masks, phase_classes, is_live) = self._predict_zeros(operands, convolve)
        phase_indices = ~phase_classes
        for index, phase in enumerate(samples):
            phase_indices[phase] = index
        op = build_op(
            self.geometry, self.dtype, self.activation.substitute({INPUT: self.preactivation})
        )
        is_live = expand_tiles(is_live, [period] * (x.ndim - 2), self.geometry.output_sizes)
        buffers = OperandList()
        views = [
            buffers.add_view(jnp.stack(arrays), range(x.ndim + 1))
            for arrays in ([*samples.values()], skip_masks)
        ]

        def add_masking(kernel: Kernel) -> Kernel:
            shape = tuple(op.layer.geometry.output_shape)
            return MaskingKernel(
                kernel, shape, period, tuple(phase_indices.ravel().tolist()), *views
            )

        is_required = pool_tiles(is_live, op.tile_shape)[..., 0]
        return op.run_kernel(
            conv_operands._replace(epilogue_operands=others), buffers, is_required, add_masking
        )[0]

    def _run_masked(self, operands: ZerosOperands) -> Array:
        """Computes every output, and then sets the predicted zeros."""
        (x, kernel, _, others, _), geometry = operands, self.geometry
        y, period = run_xla_conv(x, kernel, geometry.axes, geometry.precision), self.sampling.stride
        _, prediction = self._predict_zeros(operands, lambda phase: slice_phase(y, phase, period))
        indices = jnp.ix_(*(jnp.arange(size, dtype=np.int32) for size in y.shape[:-1]))
        is_sample = self.sampling.is_sampled(indices[1:])[..., None]
        is_zero = prediction.gather_skip_mask(indices) & ~is_sample
        return jnp.where(is_zero, 0, self._apply_epilogue(y, others))

    def _run_loop(self, operands: ZerosOperands) -> Array:
        (x, kernel, _, others, _), period = operands, self.sampling.stride

        def convolve(phase: Phase) -> Array:
            geometry = subsample_geometry(self.geometry, phase, period)
            return run_xla_conv(x, kernel, geometry.axes, geometry.precision)

        samples, prediction = self._predict_zeros(operands, convolve)

        def apply_epilogue(y: Array, indices: Indices) -> Array:
            y = self._apply_epilogue(y, [gather_positions(operand, indices) for operand in others])
            if self.keeps_live_tiles:
                return y
            return jnp.where(prediction.gather_skip_mask(indices), 0, y)

        def scatter_samples(phase: Phase, y: Array) -> Array:
            padding = [(offset, period - 1 - offset, period - 1) for offset in phase]
            y = lax.pad(y, y.dtype.type(0), [(0, 0, 0), *padding, (0, 0, 0)])
            return y[:, *map(slice, self.geometry.output_sizes)]

        # The initial output depends on the samples. XLA would write constant zeros for all layers
        # at once, before the first layer's input is ready.
        output = functools.reduce(operator.add, itertools.starmap(scatter_samples, samples.items()))
        tile_shape = compute_tile_shape(self.geometry.output_sizes, period)
        is_live = pool_tiles(prediction.is_live, count_cells(tile_shape, period))[..., 0]
        return convolve_live_tiles(
            output, x, kernel, self.geometry, tile_shape, is_live, apply_epilogue
        )
