"""Round trips through `save` and `load`, and their errors."""

import functools
import json
import os
import re
import subprocess
import sys
import typing
from pathlib import Path

import equinox as eqx
import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy

import lutjax
from lutjax.methods.lookup.rewrite_group import LookupRewriteGroup
from lutjax.planning import measurement
from tests.support import storage as storage_support
from tests.support.common import (
    FORCED_LOOKUP,
    IS_CPU,
    TextCNN,
    assert_close,
    conv1d,
    draw_ids,
    draw_normal,
    draw_params,
    make_embedding_conv_params,
    run_embedding_conv,
)
from tests.support.head import (
    compute_dense_logits,
    draw_hidden_states,
    make_clustered_head_params,
    optimize_with_pruned_head,
)
from tests.support.storage import AllRulesModel, assert_arrays_equal, save_and_load

ROOT = Path(__file__).parents[2]
get_optimized = functools.cache(storage_support.optimize_with_all_rules)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_load_restores_identical_program_for_all_rules(path, dtype, monkeypatch):
    original_apply, original_state = get_optimized(dtype)
    assert {entry.rule for entry in original_apply.report if entry.applied} == {
        rule.name for rule in storage_support.RULES
    }
    lutjax.save(path, original_apply, original_state)
    monkeypatch.delattr(measurement, "measure_speedups")
    monkeypatch.setattr(LookupRewriteGroup, "precompute", None)
    apply, state = lutjax.load(str(path), AllRulesModel())
    assert_arrays_equal(state, original_state)
    assert str(apply.report) == str(original_apply.report)
    for tokens in (draw_ids(2, 9), draw_ids(30)):
        actual, expected = (
            jax.jit(fn).lower(state, tokens).as_text() for fn in (apply, original_apply)
        )
        assert actual == expected
    lutjax.save(resaved_path := path.with_name("resaved"), apply, state)
    assert_arrays_equal(
        safetensors.numpy.load_file(resaved_path), safetensors.numpy.load_file(path)
    )


def test_load_in_new_process(path):
    apply, state = get_optimized()
    lutjax.save(path, apply, state)
    script = (
        "import sys, lutjax; from tests.support.storage import AllRulesModel;"
        "apply, state = lutjax.load(sys.argv[1], AllRulesModel());"
        "print(apply(state, [[3, 1, 4, 1, 5]]).tolist())"
    )
    environment = os.environ | {"JAX_DEFAULT_MATMUL_PRECISION": "highest"}
    output = subprocess.check_output(
        [sys.executable, "-c", script, path], cwd=ROOT, env=environment
    )
    assert_close(np.array(json.loads(output)), apply(state, [[3, 1, 4, 1, 5]]), 1e-6)


class SavedPair(typing.NamedTuple):
    """`load` may resolve this class by name alone, so no other test module may reuse the name."""

    first: object
    second: object


@flax.struct.dataclass
class Layer:
    kernel: object
    padding: str = flax.struct.field(pytree_node=False)


def test_params_and_arguments_in_any_container(path):
    embedding, kernel = (
        weight.astype(jnp.bfloat16) for weight in make_embedding_conv_params().values()
    )
    unusual_arrays = {
        7: jnp.ones(3, jnp.float8_e4m3fn),
        8: jax.random.key(3, impl="rbg"),
        9: jnp.ones((0, 2)),
    }
    frozen_dict = flax.core.freeze({"embedding": nn.Partitioned(embedding, ("a", None))})
    params = [SavedPair(frozen_dict, Layer(kernel, "SAME")), (0.5, 2, "text", None, unusual_arrays)]

    def fn(params, batch, *, mask, dtype, axes):
        (frozen_dict, layer), (scale, repeat_count, _, _, unusual_arrays) = params
        y = conv1d(frozen_dict["embedding"].value[batch.first["ids"]], layer.kernel, layer.padding)
        noise = jax.random.uniform(unusual_arrays[8]) + jax.random.uniform(batch.second)
        return (
            y * scale * repeat_count,
            (y * mask).sum(axes),
            unusual_arrays[7].astype(dtype),
            noise,
        )

    batch, kwargs = SavedPair({"ids": draw_ids(2, 9)}, jax.random.key(1)), {"dtype": jnp.float16}
    kwargs |= {"mask": np.ones(6, bool), "axes": (0, 1)}
    optimized = lutjax.optimize(fn, params, batch, rules=FORCED_LOOKUP, kwargs=kwargs)
    lutjax.save(path, *optimized)
    apply, state = lutjax.load(path, fn)
    expected = optimized[0](optimized[1], batch, **kwargs)
    assert expected[0].dtype == jnp.bfloat16
    assert_arrays_equal(apply(state, batch, **kwargs), expected)
    assert_arrays_equal(apply(apply.prepare(params), batch, **kwargs), expected)


def test_load_requires_functions_in_params_or_kwargs(path):
    def make_model():
        embedding, kernel = make_embedding_conv_params().values()
        return eqx.nn.Lambda(jnp.tanh), embedding, kernel

    def fn(model, tokens, pool):
        return pool(model[0](conv1d(model[1][tokens], model[2])))

    optimized = lutjax.optimize(
        fn, make_model(), draw_ids(2, 9), rules=FORCED_LOOKUP, kwargs={"pool": jnp.mean}
    )
    like = eqx.filter_eval_shape(make_model)
    save_and_load(path, fn, optimized, draw_ids(3, 5), like=like, kwargs={"pool": jnp.mean})
    with pytest.raises(ValueError, match="like="):
        lutjax.load(path, fn)
    with pytest.raises(ValueError, match=r"kwargs={'pool'"):
        lutjax.load(path, fn, like=like)


def test_loops_and_ngram_tables_round_trip(path):
    def fn(params, tokens):
        def step(total, row):
            y = conv1d(jax.nn.one_hot(row, 4), params["dna"])
            return total + jax.lax.conv_transpose(y, params["up"], (2,), "SAME").sum(), y

        return jax.lax.scan(step, 0.0, tokens), conv1d(jax.nn.one_hot(tokens[0], 4), params["wide"])

    params = {"dna": draw_normal(6, 4, 8), "up": draw_normal(4, 8, 8), "wide": draw_normal(8, 4, 8)}
    rules = [*FORCED_LOOKUP, lutjax.SplitStrides(force=True)]
    tokens = draw_ids(2, 2, 12, vocabulary=4)
    apply, _ = save_and_load(path, fn, lutjax.optimize(fn, params, tokens, rules=rules), tokens)
    assert {entry.details["form"] for entry in apply.report} == {
        "unpooled, grouped",
        "direct" if IS_CPU else "by size",
    }


def test_calibrated_head_saves_weights_but_no_calibration_data(path):
    apply, _ = save_and_load(
        path,
        compute_dense_logits,
        optimize_with_pruned_head(compute_dense_logits),
        draw_hidden_states(16, seed=3),
    )
    assert apply.report.plot().axes
    content = path.read_bytes()
    assert not any(
        row[:4].tobytes() in content
        for row in [*draw_hidden_states(1024), *draw_hidden_states(256)]
    )
    assert apply.prepare(make_clustered_head_params())
    with pytest.raises(ValueError, match="calibrated for other weights"):
        apply.prepare(make_clustered_head_params(seed=1))


def test_load_resolves_class_from_another_module(path, monkeypatch):
    def fn(params, batch):
        return run_embedding_conv(params, batch.first)

    batch = SavedPair(draw_ids(2, 9), None)
    with monkeypatch.context() as patch:
        patch.setattr(SavedPair, "__module__", "__main__")
        lutjax.save(path, *lutjax.optimize(fn, make_embedding_conv_params(), batch, rules=[]))
    apply, state = lutjax.load(path, fn)
    assert_close(apply(state, batch), fn(make_embedding_conv_params(), batch))


def test_example_masks_are_not_saved(path):
    lutjax.save(path, *get_optimized())
    assert any("mask" in entry.details for entry in get_optimized()[0].report)
    assert not any(
        "mask" in entry.details for entry in lutjax.load(path, AllRulesModel())[0].report
    )


@pytest.mark.parametrize(
    ("other_model", "message"),
    [
        (AllRulesModel(activation=jnp.sin), r"it lacks tanh \[2, 9, 7\], and it adds sin"),
        (AllRulesModel(stride=3), "it lacks conv_general_dilated"),
        (AllRulesModel(filters=4), "fails on the saved weights"),
        (TextCNN(), "fails on the saved weights"),
        (lambda p, x, scale: AllRulesModel().apply(p, x, 0.25), "a constant is 0.25, not 0.5"),
    ],
)
def test_load_rejects_different_model(path, other_model, message):
    lutjax.save(path, *get_optimized())
    with pytest.raises(ValueError, match=f"different model.*{message}"):
        lutjax.load(path, other_model)


def test_load_detects_truncation_and_corruption(path):
    lutjax.save(path, *get_optimized())
    content = path.read_bytes()
    for length in (0, 5, 9, 100, len(content) // 2, len(content) - 1):
        path.write_bytes(content[:length])
        with pytest.raises(ValueError, match="truncated"):
            lutjax.load(path, AllRulesModel())
    for offset in range(0, len(content), 41):
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 4]) + content[offset + 1 :])
        with pytest.raises(ValueError, match=r"corrupted|not a lutjax file|newer"):
            lutjax.load(path, AllRulesModel())


def test_load_rejects_missing_foreign_and_newer_files(path):
    with pytest.raises(FileNotFoundError):
        lutjax.load(path, run_embedding_conv)
    for metadata, message in [
        (None, "not a lutjax file: it is a safetensors file"),
        ({"format": "lutjax", "format_version": "3"}, "version 3, from a newer lutjax"),
    ]:
        safetensors.numpy.save_file({"a": np.zeros(3)}, path, metadata)
        with pytest.raises(ValueError, match=message):
            lutjax.load(path, run_embedding_conv)
    for content in (b"text", b"PK\x03\x04" + bytes(99)):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not a lutjax file"):
            lutjax.load(path, run_embedding_conv)


def test_failed_save_preserves_existing_file(path, monkeypatch):
    apply, state = get_optimized()
    lutjax.save(path, apply, state)
    path.with_name("regular_file").touch()
    assert path.stat().st_mode == path.with_name("regular_file").stat().st_mode
    old_content = path.read_bytes()
    for invalid_arguments, message in [
        ((state, apply), "save takes"),
        ((apply, make_embedding_conv_params()), "is not one"),
        ((apply, get_optimized(jnp.bfloat16)[1]), "another optimized function"),
    ]:
        with pytest.raises(ValueError, match=message):
            lutjax.save(path, *invalid_arguments)

    def raise_disk_full(tensors, name, metadata):
        Path(name).write_bytes(b"partial")
        raise OSError("No space left")

    monkeypatch.setattr(safetensors.numpy, "save_file", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        lutjax.save(path, apply, state)
    assert path.read_bytes() == old_content
    assert {file.name for file in path.parent.iterdir()} == {path.name, "regular_file"}


def test_save_stores_weights_of_given_state(path):
    old_params, new_params = (draw_params(TextCNN(), draw_ids(2, 9), seed=seed) for seed in (0, 1))
    apply, _ = lutjax.optimize(
        TextCNN(), old_params, draw_ids(2, 9), rules=FORCED_LOOKUP, kwargs={"train": False}
    )
    apply, state = save_and_load(
        path, TextCNN(), (apply, apply.prepare(new_params)), draw_ids(2, 9)
    )
    assert_close(
        apply(state, draw_ids(2, 9), train=False), TextCNN().apply(new_params, draw_ids(2, 9))
    )


@pytest.mark.parametrize("has_target", [False, True])
def test_state_round_trips_through_orbax(tmp_path, has_target):
    apply, state = get_optimized(jnp.bfloat16)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", state if has_target else None)
    assert_arrays_equal(apply(restored, draw_ids(2, 9)), apply(state, draw_ids(2, 9)))


@pytest.mark.slow
def test_documented_server_restores_state_from_another_device(tmp_path):
    manual = (ROOT / "docs/files.md").read_text("utf-8")
    save_code, export_code, serve_code = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    save_code = save_code.replace("tempfile.mkdtemp()", repr(str(tmp_path)))
    transfer_code = (
        "state = jax.device_put(state, jax.devices()[1]); np.save(directory / 'y', expected)"
    )
    imports = "import pathlib, jax, numpy as np, orbax.checkpoint as ocp"
    setup_code = (
        f"directory = pathlib.Path({str(tmp_path)!r}); expected = np.load(directory / 'y.npy'); "
        "tokens = np.arange(40).reshape(2, 20)"
    )
    for device_count, blocks in [
        ("2", [save_code, transfer_code, export_code]),
        ("1", [imports, setup_code, serve_code]),
    ]:
        environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": device_count}
        subprocess.run([sys.executable, "-c", "\n".join(blocks)], env=environment, check=True)
