"""What the ops of stride splitting share: the choice of a form, and partitioning."""

import abc
import contextlib
import dataclasses
import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lutjax.codegen.kernel import KernelUnavailableError
from lutjax.ops.common.expressions import Expression
from lutjax.ops.common.geometry import ConvGeometry, get_accumulator_dtype
from lutjax.ops.common.op import Op
from lutjax.ops.common.partitioning import select_by_sharding
from lutjax.ops.common.target import PORTABLE, Target
from lutjax.ops.conv.kernels.calls import KERNEL_DTYPES, get_planning_processor
from lutjax.ops.conv.kernels.costs import Processor
from lutjax.ops.conv.kernels.transforms import POINT_COUNTS

DIRECT, ORIGINAL = "direct", "original"
WINOGRAD_FORMS = {f"winograd{count}": count for count in POINT_COUNTS}
KERNEL_FORMS = (DIRECT, *WINOGRAD_FORMS)
# The plain forms that are one convolution, which accelerators' libraries are optimized for.
LIBRARY_FORMS = ("merged", FLIPPED := "flipped")
# Below these costs, a rewrite's overhead can outweigh a large or a modest speedup, respectively.
LOW_COST_NS, HIGH_COST_NS = 20_000, 300_000
_MAX_PLAIN_CANDIDATES = 4
# The estimated cost of a candidate form, relative to the cheapest. Those of kernels are more exact.
_MAX_PLAIN_COST_RATIO, _MAX_KERNEL_COST_RATIO = 2, 1.15


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvSpec(Op):
    """An operation's sizes and layouts: everything that determines its speed.

    Attributes:
        geometry: the sizes, strides and padding of the convolution.
        input_axes: the batch, spatial and channel axes of the first operand.
        dtype: the dtype of the operands.
        output_dtype: the dtype of the result. Sums are float32 or wider.
    """

    geometry: ConvGeometry
    input_axes: tuple[int, ...]
    dtype: np.dtype
    output_dtype: np.dtype

    @property
    @abc.abstractmethod
    def kind(self) -> str:
        """The name of the operation in the report."""

    @property
    def split_geometry(self) -> ConvGeometry:
        """The geometry that the forms compute."""
        return self.geometry

    @property
    def is_ordinary(self) -> bool:
        """Whether only a kernel can beat XLA's own operation, which then runs on other targets."""
        return False

    @property
    def elementwise_steps(self) -> tuple[Expression, ...]:
        """The expressions before and after the layer."""
        return ()

    @property
    def details(self) -> dict[str, str | int]:
        """The entries of the report's `details`."""
        phase_count = math.prod(axis.period for axis in self.split_geometry.axes)
        return {"kind": self.kind, "phases": phase_count, "groups": self.geometry.groups}

    @property
    def shape_independent_key(self) -> tuple[object, ...]:
        """The properties that are the same at every input size."""
        geometry = self.geometry
        axes = [(a.tap_count, a.stride, a.dilation, a.input_dilation) for a in geometry.axes]
        return type(self).__name__, axes, geometry.features, geometry.filters, geometry.groups

    @property
    def has_32_bit_indices(self) -> bool:
        """Whether every flat index fits in an int32, as the forms require."""
        return self.split_geometry.nominal.max_index < 2**31

    @abc.abstractmethod
    def estimate_plain_costs(self, prepacked_forms: Collection[str] = ()) -> dict[str, float]:
        """Returns the estimated nanoseconds on CPU of each plain JAX form that supports the op.

        Args:
            prepacked_forms: the forms whose estimates exclude the time to pack weights.
        """

    def list_kernel_forms(self) -> list[str]:
        """Returns the kernels that support the op's geometry."""
        return [DIRECT]

    @abc.abstractmethod
    def _estimate_kernel_costs(
        self, processor: Processor, prepacked_forms: Collection[str]
    ) -> dict[str, float]:
        """Likewise, for the kernels that may be selected automatically."""

    def estimate_costs(
        self, target: Target, prepacked_forms: Collection[str] = ()
    ) -> dict[str, float]:
        """Returns the estimated time of each form that may be selected for `target`."""
        if target.is_accelerator:
            return {}  # the estimates are for a CPU
        processor = self.find_processor(target)
        costs = self._estimate_kernel_costs(processor, prepacked_forms) if processor else {}
        return costs or ({} if self.is_ordinary else self.estimate_plain_costs(prepacked_forms))

    @property
    def _has_kernel_types(self) -> bool:
        has_kernel_dtypes = self.dtype in KERNEL_DTYPES and self.output_dtype in KERNEL_DTYPES
        return has_kernel_dtypes and not self.geometry.is_symbolic

    def find_processor(self, target: Target) -> Processor | None:
        """Returns the CPU to plan kernels for, or None if the op can have none."""
        if target.has_cpu_kernels and self._has_kernel_types:
            with contextlib.suppress(KernelUnavailableError):
                return get_planning_processor()
        return None

    def has_cuda_kernel(self, target: Target) -> bool:
        """Whether `DIRECT` runs on the GPU. Other layers belong on its tensor cores."""
        geometry = self.geometry
        is_depthwise = geometry.features == geometry.filters == 1 < geometry.groups
        return target.has_cuda_kernels and self._has_kernel_types and is_depthwise

    def _list_accelerator_forms(self, target: Target) -> list[str]:
        if self.is_ordinary:
            return []
        if self.has_cuda_kernel(target):
            return [DIRECT]
        costs = self.estimate_plain_costs()
        if target.platform == "tpu":
            costs.pop(FLIPPED, None)
        # Only the second multiplies 16-bit floats as they are.
        order = 1 if self.dtype.itemsize > 2 else -1
        library_forms = [form for form in LIBRARY_FORMS[::order] if form in costs]
        return list(dict.fromkeys([*library_forms, *sorted(costs, key=costs.__getitem__)]))

    def list_forms(self, target: Target, prepacked_forms: Collection[str] = ()) -> list[str]:
        """Returns the forms that are worth timing. The first is the default without timing."""
        if target.is_accelerator:
            return self._list_accelerator_forms(target)
        costs = self.estimate_costs(target, prepacked_forms)
        if not (ranked_forms := sorted(costs, key=costs.__getitem__)):
            return []
        min_cost = costs[ranked_forms[0]]
        if all(form in KERNEL_FORMS for form in costs):
            return [
                form
                for form in ranked_forms[:2]
                if costs[form] <= _MAX_KERNEL_COST_RATIO * min_cost
            ]
        candidates = [
            form for form in ranked_forms if costs[form] <= _MAX_PLAIN_COST_RATIO * min_cost
        ]
        return candidates[: _MAX_PLAIN_CANDIDATES if min_cost > HIGH_COST_NS else 2]

    def has_forms(self, target: Target) -> bool:
        """Whether the op can run as anything but XLA's own. It estimates no kernel's cost."""
        return not self.is_ordinary or self.find_processor(target) is not None

    def get_smallest_form(self, target: Target) -> str:
        """Returns a form whose packed weights are as small as those of any."""
        return DIRECT if self.find_processor(target) else self.list_forms(target)[0]

    def is_profitable_on(self, target: Target) -> bool:
        """Whether the cost model predicts a speedup. It was fitted on CPU, and holds only there."""
        if target.platform != "cpu" or not (costs := self.estimate_costs(target)):
            return False
        break_even_cost = min(self._break_even_cost, LOW_COST_NS if DIRECT in costs else math.inf)
        return min(costs.values()) > break_even_cost

    @property
    @abc.abstractmethod
    def _break_even_cost(self) -> float:
        """The cost above which a plain form measured faster than XLA on CPU, in random sweeps."""

    def list_forms_for(self, target: Target, *operands: Any) -> list[str]:
        if self.form and self.form not in KERNEL_FORMS:
            return [self.form]
        if target.is_accelerator:
            # Nothing was timed, so a plain form runs only if it is one of the library's calls.
            plain_forms = self.list_forms(target._replace(is_export=True))
            plain_form = next((form for form in plain_forms if form in LIBRARY_FORMS), ORIGINAL)
            return [DIRECT, plain_form] if self.has_cuda_kernel(target) else [plain_form]
        can_call_kernel = target.has_cpu_kernels and (
            not target.is_partitioned or self._has_batch_first(*operands)
        )
        kernel_forms = (
            (
                list(dict.fromkeys([self.form, DIRECT]))
                if self.form
                else self._list_default_forms(target)[:1]
            )
            if can_call_kernel
            else []
        )
        plain_forms = self.list_forms(target._replace(is_export=True))
        return [
            *(form for form in kernel_forms if form in KERNEL_FORMS),
            *(plain_forms[:1] or [ORIGINAL]),
        ]

    def _list_default_forms(self, target: Target) -> list[str]:
        return self.list_forms(target)

    def _has_batch_first(self, *operands: Any) -> bool:
        """Whether a kernel's call can be partitioned."""
        return False

    def run(self, target: Target, *operands: Any) -> list[Array]:
        run_rewritten = functools.partial(super().run, target)
        if not target.is_partitioned:
            return run_rewritten(*operands)
        # Only XLA's own operation exchanges no more than halos along the other axes.
        run_original = functools.partial(self.run_form, ORIGINAL, target)
        if not target.has_cpu_kernels:
            return run_original(*operands)
        return select_by_sharding(
            run_rewritten, run_original, operands, self._list_shardable_axes(*operands)
        )

    @abc.abstractmethod
    def _list_shardable_axes(self, *operands: Any) -> Any:
        """Returns a pytree prefix of `operands`, of the sets of axes that may be sharded."""

    def run_form(self, form: str, target: Target, *operands: Any) -> list[Array]:
        if form in KERNEL_FORMS:
            is_cuda = target.platform == "cuda"
            y = self._run_cuda_kernel(*operands) if is_cuda else self._run_kernel(form, *operands)
        elif form == ORIGINAL:
            y = self._run_original(target, *operands)
        else:
            y = self._run_plain(form, target, *operands)
        return [y.astype(self.output_dtype)]

    def run_reference(self, *operands: Any) -> list[Array]:
        return self.run_form(ORIGINAL, PORTABLE, *operands)

    def get_result_types(self, *operands: Any) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(self._get_output_shape(*operands), self.output_dtype)]

    @abc.abstractmethod
    def _get_output_shape(self, *operands: Any) -> Sequence[int]: ...

    @abc.abstractmethod
    def _run_kernel(self, form: str, *operands: Any) -> Array: ...

    @abc.abstractmethod
    def _run_cuda_kernel(self, *operands: Any) -> Array: ...

    @abc.abstractmethod
    def _run_plain(self, form: str, target: Target, *operands: Any) -> Array: ...

    @abc.abstractmethod
    def _run_original(self, target: Target, *operands: Any) -> Array:
        """Computes the op by XLA's own operation."""

    def _get_xla_dtype(self, target: Target) -> np.dtype:
        """Returns the dtype to ask XLA for. A GPU multiplies in it, though it sums in float32."""
        dtype = np.dtype(jnp.promote_types(self.dtype, self.output_dtype))
        return dtype if target.is_accelerator else get_accumulator_dtype(self.dtype)


def scatter_sizes(sizes: Sequence[int], axes: Sequence[int]) -> list[int]:
    """Returns the shape whose axis `axes[i]` has the size `sizes[i]`."""
    return [sizes[index] for index in np.argsort(axes).tolist()]
