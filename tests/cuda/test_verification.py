"""The checks before a kernel's first use. Without a GPU, the emulator stands in for the card."""

import sys

import jax
import numpy as np
import pytest

import lutjax
from lutjax import ops
from lutjax.codegen.cuda import availability, ptx, self_test
from lutjax.ops.common import verification
from lutjax.ops.head.logits import PrunedHeadOp
from tests.support.common import assert_close, convolve, draw_ids, draw_normal
from tests.support.devices import CASES

EMBEDDING, KERNEL, IDS = draw_normal(23, 8), draw_normal(3, 8, 12), draw_ids(2, 9)
# As they are before a fixture replaces them.
find_launch_failure, launch_on_card = availability.find_launch_failure, ptx.launch_kernel


@pytest.fixture
def card(emulate_cuda, monkeypatch):
    """Returns the list of the kernels that are called."""
    if not availability.find_cuda_device():
        monkeypatch.setattr(availability, "find_cuda_device", lambda: jax.devices()[0])
        monkeypatch.setattr(availability, "find_launch_failure", lambda device: "")
    verification._find_failure.cache_clear()
    yield emulate_cuda
    for function in verification._find_failure, find_launch_failure, ptx.compile_kernel:
        function.cache_clear()


def assert_lookup_falls_back(reason):
    with pytest.warns(UserWarning, match=f"lutjax runs plain JAX .* because .*{reason}"):
        actual = ops.lookup_conv(ops.build_table(EMBEDDING, KERNEL), IDS)
    assert_close(actual, convolve(EMBEDDING[IDS], KERNEL))


def test_self_test_passes(card):
    self_test.main()
    assert len(card) == 1


@pytest.mark.parametrize("name", ["lookup", "strides"])
def test_kernel_of_a_loaded_model_is_checked_once(name, card, tmp_path):
    case = CASES[name]
    lutjax.save(tmp_path / "model", *case.optimize())
    verification._find_failure.cache_clear()
    jax.clear_caches()
    apply, state = lutjax.load(tmp_path / "model", case.fn)
    assert_close(apply(state, case.x), case.fn(case.params, case.x))
    assert (check_count := verification._find_failure.cache_info().misses)
    jax.jit(lambda x: apply(state, x))(case.x)
    assert verification._find_failure.cache_info().misses == check_count


def test_kernel_with_one_wrong_element_is_not_used(card, monkeypatch):
    launch_kernel = ptx.launch_kernel
    monkeypatch.setattr(ptx, "launch_kernel", lambda *a: launch_kernel(*a).at[1, 6, 3].add(0.1))
    assert_lookup_falls_back("LookupConvOp .* differs from plain JAX in 1 elements")


def test_kernel_that_xla_rejects_is_not_used(card, monkeypatch):
    call_missing = lambda _, arrays, result: jax.ffi.ffi_call("missing", result)(arrays[0])  # noqa: E731
    monkeypatch.setattr(ptx, "launch_kernel", call_missing)
    assert_lookup_falls_back("fails .*missing")


def test_kernel_that_llvm_rejects_is_not_used(card, monkeypatch):
    monkeypatch.setattr(ptx, "launch_kernel", launch_on_card)
    monkeypatch.setattr(ptx, "_compile_module", lambda text: ptx.binding.parse_assembly("?"))
    ptx.compile_kernel.cache_clear()
    assert_lookup_falls_back("cannot be compiled for CUDA")


def test_crash_of_the_probe_disables_kernels_and_is_not_stored(card, monkeypatch, tmp_path):
    monkeypatch.setattr(availability, "find_launch_failure", find_launch_failure)
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path)
    command = sys.executable, "-c", "raise SystemExit('CUDA_ERROR_ILLEGAL_ADDRESS')"
    monkeypatch.setattr(availability, "_SELF_TEST_COMMAND", command)
    find_launch_failure.cache_clear()
    assert_lookup_falls_back("self-test .*CUDA_ERROR_ILLEGAL_ADDRESS")
    assert not list(tmp_path.iterdir())


def test_small_head_is_dense_on_a_gpu_unless_it_is_forced(card):
    case = CASES["head"]
    head = ops.cluster_head(case.params["kernel"].T, threshold=4.0)
    for is_forced in False, True:
        _, is_exact = jax.jit(PrunedHeadOp(is_forced=is_forced))(head, case.x, [], [])
        assert bool(card) == is_forced != np.all(is_exact)
