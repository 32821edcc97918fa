"""What a program is lowered for."""

import math
from typing import Any, NamedTuple

import jax
from jax.interpreters import mlir

from lutjax.codegen.cuda import availability


class Target(NamedTuple):
    """What a program is lowered for.

    Attributes:
        platform: "cpu", "cuda", "rocm" or "tpu", or None if it must run on several.
        is_export: whether it must run outside this process, as under `jax.export`.
        is_partitioned: whether XLA will split it among several devices.
        is_manual: whether it is inside a `shard_map`, where XLA cannot split a kernel's call.
    """

    platform: str | None
    is_export: bool = False
    is_partitioned: bool = False
    is_manual: bool = False

    @property
    def is_accelerator(self) -> bool:
        return self.platform not in ("cpu", None)

    @property
    def has_cpu_kernels(self) -> bool:
        """Whether it can call this process's CPU kernels, and partition those calls."""
        can_partition = not (self.is_partitioned and self.is_manual)
        return self.platform == "cpu" and not self.is_export and can_partition

    @property
    def has_cuda_kernels(self) -> bool:
        """Whether it can launch CUDA kernels, which XLA neither exports nor partitions."""
        return self.platform == "cuda" and not (self.is_export or self.is_partitioned)

    @property
    def has_kernels(self) -> bool:
        return self.has_cpu_kernels or self.has_cuda_kernels


CPU, CUDA = Target("cpu"), Target("cuda")
PORTABLE = Target(None, is_export=True)


def get_default_target() -> Target:
    """Returns the target of JAX's default device, on which layers are verified and timed."""
    if (backend := jax.default_backend()) != "gpu":
        return Target(backend)
    return CUDA if availability.find_cuda_device() else Target("rocm")


def get_lowering_target(context: mlir.LoweringRuleContext) -> Target:
    platform, *other_platforms = context.platforms or context.module_context.platforms
    is_export = context.module_context.lowering_parameters.for_export
    axes: Any = context.module_context.axis_context
    if is_manual := hasattr(axes, "manual_axes"):
        free_sizes = (
            size for axis, size in axes.mesh.shape.items() if axis not in axes.manual_axes
        )
        device_count = math.prod(free_sizes)
    else:
        device_count = axes.num_devices
    return Target(None if other_platforms else platform, is_export, device_count > 1, is_manual)
