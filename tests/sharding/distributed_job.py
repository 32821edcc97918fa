"""One of the two processes of `test_distributed`. Prints program digests, which must match."""

import functools
import hashlib
import os
import re
import sys

import jax

_, port, process_index, output_directory = sys.argv
process_index = int(process_index)
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_cpu_collectives_implementation", "gloo")
address = f"127.0.0.1:{port}"
jax.distributed.initialize(
    address,
    2,
    process_index,
    cluster_detection_method="deactivate",
    coordinator_bind_address=address,
)


def main():
    # These imports create arrays, which JAX allows only after `jax.distributed.initialize`.
    import numpy as np
    import pytest
    from jax.sharding import AxisType

    import lutjax
    from lutjax.sharding.arrays import copy_to_host
    from tests.support.common import assert_close, draw_ids, draw_normal
    from tests.support.devices import CASES, run_conv, shard_batch, shard_filters

    # Each process holds a shard of every kernel.
    mesh = jax.make_mesh((2, 2), ("model", "batch"), (AxisType.Explicit,) * 2)
    shard = functools.partial(shard_batch, mesh)

    def run_and_print_digest(apply, state, x):
        lowered = jax.jit(apply).lower(state, x)
        # JAX names a partitioning callback by its address in this process.
        pattern = r'(@CustomSPMDPartitioning.*?backend_config = )"\d+"'
        text = str(apply.report) + re.sub(pattern, r"\1", lowered.as_text())
        print("program", hashlib.sha256(text.encode()).hexdigest())
        return jax.tree.map(copy_to_host, lowered.compile()(state, x))

    def run_model(params, tokens):
        hidden = run_conv(params["embedding"][tokens], params["kernel"])
        return run_conv(hidden, params["depthwise"], groups=32)

    # The default rules, on process-local arrays.
    local_params = {
        "embedding": draw_normal(23, 64),
        "kernel": draw_normal(3, 64, 32),
        "depthwise": draw_normal(3, 1, 32),
    }
    optimize = functools.partial(lutjax.optimize, run_model, local_params)
    apply, state = optimize(draw_ids(8, 20, seed=process_index))
    assert [entry.reason for entry in apply.report] == ["chosen by size"] * 2
    auto_mesh = jax.make_mesh((4,), ("batch",), (AxisType.Auto,))
    assert_close(
        run_and_print_digest(apply, state, shard_batch(auto_mesh, draw_ids(8, 20))),
        run_model(local_params, draw_ids(8, 20)),
    )

    with pytest.raises(ValueError, match="differ in the example's shapes"):
        optimize(draw_ids(8 + process_index, 20))
    with pytest.raises(ValueError, match="differ in their plans"):
        optimize(draw_ids(8, 20), rules=[lutjax.Lookup()] * process_index)
    with pytest.raises(ValueError, match=["has failed", "matches no layer"][process_index]):
        optimize(draw_ids(8, 20), rules=[lutjax.SplitStrides(where="nothing")] * process_index)
    with pytest.raises(ValueError, match="differ in their calibration data"):
        CASES["calibrated head"].optimize(shard=lambda x: x + process_index)

    path = f"{output_directory}/{process_index}"
    for name in ("lookup", "calibrated head", "calibrated zeros"):
        case = CASES[name]
        params, expected = shard_filters(mesh, case.params), case.fn(case.params, case.x)
        with jax.set_mesh(mesh):
            apply, _ = case.optimize(params, shard)
            lutjax.save(path, apply, apply.prepare(params))
            actual = run_and_print_digest(*lutjax.load(path, case.fn), shard(case.x))
        if case.calibration is None:
            assert_close(actual, expected)
        else:
            assert np.mean(actual.argmax(-1) == expected.argmax(-1)) >= 0.75

    # As if the CPU of process 1 could not run kernels.
    os.environ["LUTJAX_DISABLE_KERNELS"] = str(process_index)
    jax.clear_caches()
    apply, state = optimize(tokens := draw_ids(8, 24))
    assert ("no kernel" in apply.report[0].reason) == bool(process_index)
    actual = copy_to_host(apply(state, shard_batch(auto_mesh, tokens)))
    assert_close(actual, run_model(local_params, tokens))


main()
