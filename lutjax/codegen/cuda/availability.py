"""Finds the attached CUDA device, and probes whether XLA can launch kernels on it."""

import functools
import sys

import jax

from lutjax.codegen.availability import run_self_test
from lutjax.codegen.kernel import warn_about_fallback

_SELF_TEST_COMMAND = (sys.executable, "-P", "-m", "lutjax.codegen.cuda.self_test")


def find_cuda_device() -> jax.Device | None:  # type: ignore[valid-type]
    try:
        return jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return None


@functools.cache
def find_launch_failure(device: jax.Device) -> str:  # type: ignore[valid-type]
    """Returns why no kernel can run on `device`, or "". A CUDA fault disables its whole process."""
    variables = {
        "JAX_PLATFORMS": "cuda",
        "JAX_CUDA_VISIBLE_DEVICES": str(device.local_hardware_id),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    key = device.device_kind, device.client.platform_version
    # A failure may be temporary, as when the card has no memory for another process.
    failure = run_self_test(_SELF_TEST_COMMAND, key, variables, stores_failure=False)
    return failure and warn_about_fallback(
        f"the self-test of kernels fails on the {device.device_kind} ({failure})"
    )
