"""A convolution that skips its constant regions, by computing each repeated tile once."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lutjax.codegen.kernel import Kernel
from lutjax.ops.common.op import BatchAxis, Op
from lutjax.ops.common.target import Target
from lutjax.ops.conv.base import DIRECT, KERNEL_FORMS
from lutjax.ops.conv.forward import ConvOperands, ForwardConvSpec
from lutjax.ops.conv.kernels.blocks import list_phases
from lutjax.ops.conv.kernels.calls import OperandList
from lutjax.ops.conv.kernels.layers import round_up
from lutjax.ops.conv.kernels.winograd import get_size_multiple
from lutjax.ops.zeros.kernels.convolution import build_live_tile_kernel
from lutjax.ops.zeros.kernels.repeats import InputSources

# Covers the rounding errors of earlier layers, which Winograd's algorithm varies by position.
ROUNDING_TOLERANCE = 2.0**-16
_TILE_SIZE_BY_RANK = {1: 8, 2: 4}
# A tile with fewer multiply-adds is lengthened, since locating it would take as long.
_MIN_TILE_MACS, _MAX_TILE_LENGTH = 2**17, 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class SkipRepeatsOp(Op):
    """Takes the `ConvOperands` of `layer`. Without a kernel it computes every tile.

    Its results are the layer's, whether each tile was computed, and each tile's source. The last
    two are `[batch, *tiles]`. Tiles of one item with equal sources are equal.

    Attributes:
        tolerance: the relative difference up to which inputs count as equal.
        input_tile_shape: if given, a second operand has the sources of the input's tiles.
    """

    layer: ForwardConvSpec
    tolerance: float = 0
    input_tile_shape: tuple[int, ...] = ()

    @property
    def _layer_form(self) -> str:
        return self.layer.form if self.layer.form in self.layer.list_kernel_forms() else DIRECT  # type: ignore[return-value]

    @functools.cached_property
    def _window_counts(self) -> list[int]:
        """The windows of a tile, along each spatial axis. They are the same on every machine."""
        geometry, transforms = (
            self.layer.split_geometry,
            self.layer.build_transforms(self._layer_form),
        )
        default_size = _TILE_SIZE_BY_RANK.get(len(geometry.axes), 2)
        # Each tile stages its own halo, so it is at least half as long as that.
        sizes = [
            max(default_size, axis.span // (2 * axis.stride * axis.input_dilation))
            for axis in geometry.axes
        ]
        macs = geometry.tap_count * geometry.features * geometry.channels
        while macs * math.prod(sizes) < _MIN_TILE_MACS and sizes[-1] < _MAX_TILE_LENGTH:
            sizes[-1] *= 2
        return [
            round_up(
                min(size, list_phases(axis, not transforms).window_count),
                get_size_multiple(axis, transforms[index]) if transforms else 1,
            )
            for index, (axis, size) in enumerate(zip(geometry.axes, sizes, strict=True))
        ]

    @property
    def tile_shape(self) -> list[int]:
        """The outputs of a tile, along each spatial axis."""
        omits_padding = self._layer_form == DIRECT
        axes = zip(self.layer.split_geometry.axes, self._window_counts, strict=True)
        return [count * len(list_phases(axis, omits_padding).taps) for axis, count in axes]

    def get_result_types(self, *operands: Any) -> list[jax.ShapeDtypeStruct]:
        axes = zip(self.layer.geometry.output_sizes, self.tile_shape, strict=True)
        shape = self.layer.geometry.batch, *(-(-size // tile_size) for size, tile_size in axes)
        return [
            *self.layer.get_result_types(),
            *(jax.ShapeDtypeStruct(shape, x) for x in (bool, np.int32)),
        ]

    def get_batch_axes(self, *operands: Any) -> Any:
        axes = self.layer.get_batch_axes(*operands)
        return (
            axes
            if isinstance(axes, BatchAxis)
            else (*axes, *[BatchAxis.PRESENT] * len(operands[1:]))
        )

    def resize_batch(self, batch_size: int) -> "SkipRepeatsOp":
        return dataclasses.replace(self, layer=self.layer.resize_batch(batch_size))

    def list_kernel_forms(self) -> list[str]:
        return ["live tiles"]

    def list_forms(self, target: Target) -> list[str]:
        layer_forms = self.layer.list_forms_for(target)
        has_kernel = self.layer.find_processor(target) and layer_forms[0] in KERNEL_FORMS
        return [*self.list_kernel_forms(), "dense"] if has_kernel else ["dense"]

    def run_form(self, form: str, target: Target, *operands: Any) -> list[Array]:
        if form == "dense":
            shape = self.get_result_types()[1].shape
            sources = jnp.arange(math.prod(shape), dtype=np.int32).reshape(shape)
            return [*self.layer.run(target, operands[0]), jnp.ones(shape, bool), sources]
        buffers, input_sources = OperandList(), None
        if self.input_tile_shape:
            view = buffers.add_view(operands[1][..., None], range(operands[1].ndim + 1))
            input_sources = InputSources(view, (1, *self.input_tile_shape))
        return self.run_kernel(operands[0], buffers, input_sources=input_sources)

    def run_kernel(
        self,
        operands: ConvOperands,
        buffers: OperandList,
        is_required: Array | None = None,
        extend_kernel: Callable[[Kernel], Kernel] = lambda kernel: kernel,
        input_sources: InputSources | None = None,
    ) -> list[Array]:
        """Calls the kernel, or raises `KernelUnavailableError`.

        Args:
            buffers: the operands that `extend_kernel` reads.
            is_required: `[batch, *tiles]`. The outputs of other tiles are undefined.
            extend_kernel: returns the kernel with further stages.
        """
        layer, layout = self.layer.describe_layer(self._layer_form, operands, buffers)
        required_index = None if is_required is None else buffers.add(is_required)
        kernel = build_live_tile_kernel(
            layer,
            (1, *self._window_counts),
            layout.transforms,
            layout.winograd_offset,
            self.tolerance,
            required_index,
            input_sources,
        )
        output_type, tile_type, _ = self.get_result_types()
        index_types = (jax.ShapeDtypeStruct([tile_type.size + extra], np.int32) for extra in (0, 1))
        y, sources, _ = buffers.call(kernel and extend_kernel(kernel), (output_type, *index_types))
        is_computed = sources == jnp.arange(len(sources), dtype=np.int32)
        return [y, *(array.reshape(tile_type.shape) for array in (is_computed, sources))]
