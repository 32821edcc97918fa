import os

import jax
import pytest
from hypothesis import HealthCheck, settings

from tests.support.cuda import emulate_cuda, run_cuda_form  # noqa: F401

# LLVM optimization dominates the test time. XLA's HLO rewrites and fusions still run at level 0.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
# Several test processes share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Users have one CPU device, on which large layers run in blocks. CI tests both counts.
CPU_DEVICE_COUNT = int(os.environ.get("JAX_NUM_CPU_DEVICES", "4"))
jax.config.update("jax_num_cpu_devices", CPU_DEVICE_COUNT)
# The tolerances against float64 assume full float32 precision. Accelerators default to less.
jax.config.update("jax_default_matmul_precision", "highest")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# A test runs this script as a subprocess. Importing it would block on a second process.
collect_ignore = ["sharding/distributed_job.py"]


@pytest.fixture(autouse=True)
def skip_whole_timing(request, monkeypatch):
    """Keeps the plan, which a real timing of a tiny function would drop at random."""
    if not request.node.get_closest_marker("whole_timing"):
        monkeypatch.setattr(
            "lutjax.api.optimization.select_faster", lambda optimized, *_: optimized
        )


def pytest_runtest_setup(item):
    if item.get_closest_marker("mesh") and CPU_DEVICE_COUNT < 4:
        pytest.skip("needs four CPU devices")
