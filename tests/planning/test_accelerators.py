"""How planning measures time and memory on an accelerator, with stand-ins for the device."""

import math
import types

import jax
import pytest
from jax import lax
from jax._src import xla_bridge

import lutjax
from lutjax.planning import device_timing
from lutjax.planning.budget import find_device_memory_limit
from lutjax.sharding.collector import HostCallbackCollector
from tests.support.common import draw_ids, make_embedding_conv_params, run_embedding_conv


class SimulatedDevice:
    """Runs queued programs in order, on a clock that only dispatch and waiting advance."""

    def __init__(self):
        self.now = self.idle_time = 0

    def dispatch(self, dispatch_seconds, seconds):
        self.now += dispatch_seconds
        self.idle_time = end = max(self.now, self.idle_time) + seconds

        def wait():
            self.now = max(self.now, end)

        return types.SimpleNamespace(is_ready=lambda: self.now >= end, block_until_ready=wait)


@pytest.mark.parametrize(("dispatch_seconds", "expected"), [(5, 10), (30, 201)])
def test_dispatch_is_timed_only_past_the_delay(dispatch_seconds, expected, monkeypatch):
    device = SimulatedDevice()
    monkeypatch.setattr(
        device_timing, "time", types.SimpleNamespace(perf_counter=lambda: device.now)
    )
    monkeypatch.setattr(
        device_timing, "_build_delay", lambda _: (lambda: device.dispatch(0, 100), 100)
    )
    run_calls = lambda: [device.dispatch(dispatch_seconds, 1) for _ in range(10)]  # noqa: E731
    assert device_timing.time_queued_calls(run_calls, device) == expected


def test_memory_limit_is_half_of_what_the_fullest_device_has_free():
    def make_array(statistics):
        device = type("Device", (), {"memory_stats": lambda _: statistics})()
        return types.SimpleNamespace(sharding=types.SimpleNamespace(addressable_devices=[device]))

    arrays = [make_array({"bytes_limit": 1000, "bytes_in_use": used}) for used in (100, 800)]
    assert find_device_memory_limit(arrays) == 100
    assert find_device_memory_limit([make_array(None)]) == math.inf


def test_calibration_collects_arrays_without_a_cpu_back_end(monkeypatch):
    collector, list_devices = HostCallbackCollector(), xla_bridge.local_devices

    def list_devices_without_cpu(process_index=None, backend=None, **options):
        if backend == "cpu":
            raise RuntimeError("Unknown backend cpu")
        return list_devices(process_index, backend, **options)

    monkeypatch.setattr(xla_bridge, "local_devices", list_devices_without_cpu)
    run_loop = jax.jit(lambda: lax.fori_loop(0, 3, lambda i, _: collector.send("label", i), None))
    assert sorted(collector.take(run_loop())) == [("label", index) for index in range(3)]


def test_table_that_exceeds_the_free_memory_is_not_built(monkeypatch):
    monkeypatch.setattr("lutjax.api.optimization.find_device_memory_limit", lambda arrays: 100)
    apply, _ = lutjax.optimize(run_embedding_conv, make_embedding_conv_params(), draw_ids(2, 9))
    assert not apply.report[0].applied and "free the device's memory" in apply.report[0].reason
