"""Tests the benchmarks' peer setups against the installed PyTorch, ONNX Runtime and OpenVINO."""

import importlib

import numpy as np
import pytest

from tests.support.common import assert_close, draw_normal


@pytest.mark.slow
def test_peer_setups_match_module_output():
    torch, *_ = map(pytest.importorskip, ("torch", "onnxruntime", "openvino"))
    peers = importlib.import_module("benchmarks.peers")
    module, x = torch.nn.Conv1d(4, 8, 3).requires_grad_(False).eval(), draw_normal(2, 4, 9)
    expected = module(torch.from_numpy(x)).numpy()
    setups = [s for setups in peers.build_peer_setups({"conv": module}, x).values() for s in setups]
    assert len(setups) >= 2
    for setup in setups:
        actual = setup.convert_output(setup.run(setup.convert_input(x)))
        assert_close(np.asarray(actual), expected, 1e-2)
