"""The op of a Dense layer with few rows, whose time is that of reading its weights."""

import dataclasses
from collections.abc import Collection
from typing import Any

import numpy as np
from jax import Array

from lutjax.ops.common.geometry import ConvGeometry, SpatialAxis
from lutjax.ops.conv.base import DIRECT
from lutjax.ops.conv.forward import ConvInput, ConvOperands, ForwardConvSpec
from lutjax.ops.conv.kernels.layers import PANEL_WIDTH


@dataclasses.dataclass(frozen=True, kw_only=True)
class DenseSpec(ForwardConvSpec):
    """A convolution without spatial axes. It never packs a transposed kernel during a call."""

    @property
    def kind(self) -> str:
        return "dense layer"

    def estimate_plain_costs(self, prepacked_forms: Collection[str] = ()) -> dict[str, float]:
        return {}

    def _run_kernel(self, form: str, *operands: Any) -> Array:
        if self.packing or self.kernel_axes == (0, 1):
            return super()._run_kernel(form, *operands)
        if self.geometry.batch == 1 and self.geometry.features % PANEL_WIDTH == 0:
            return self._run_inner_products(operands[0])
        return self._run_transposed(operands[0])

    def _run_inner_products(self, operands: ConvOperands) -> Array:
        """Computes `x @ kernel.T` for one row, as a depthwise layer over the kernel's rows."""
        tap_count, filters = self.geometry.features // PANEL_WIDTH, self.geometry.filters
        depthwise = ForwardConvSpec(
            geometry=ConvGeometry(
                (SpatialAxis(tap_count, 1, tap_count),), filters, 1, 1, PANEL_WIDTH
            ),
            inputs=(ConvInput(PANEL_WIDTH, (1,)),),
            input_axes=(0, 1, 2),
            kernel_axes=(0, 1, 2),
            output_axes=(0, 1, 2),
            dtype=self.dtype,
            output_dtype=np.dtype(np.float32),
        )
        matrix, x = operands.kernel.reshape(filters, -1, PANEL_WIDTH), self._compute_input(operands)
        lanes = depthwise._run_kernel(
            DIRECT, ConvOperands([[matrix]], x.reshape(-1, 1, PANEL_WIDTH))
        )
        return self.epilogue(lanes.sum(-1).T, *self._read_epilogue_operands(operands))

    def _run_transposed(self, operands: ConvOperands) -> Array:
        """Computes `x @ kernel.T` with the kernel as the input, so that only `x` is packed."""
        geometry = dataclasses.replace(
            self.geometry, batch=self.geometry.filters, filters=self.geometry.batch
        )
        transposed = dataclasses.replace(
            self,
            geometry=geometry,
            inputs=(ConvInput(geometry.features, ()),),
            input_axes=(0, 1),
            kernel_axes=(0, 1),
            output_axes=self.output_axes[::-1],
        )
        x = self._compute_input(operands).T
        return transposed._run_kernel(
            DIRECT, operands._replace(inputs=[[operands.kernel]], kernel=x)
        )
