"""Stored files of each format version, limits of `save`, malformed files and file system errors."""

import enum
import fractions
import functools
import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from jax import lax

import lutjax
from lutjax.ops.common.expressions import Argument, Constant
from lutjax.planning import measurement
from tests.support import storage as storage_support
from tests.support.common import assert_close, draw_ids, draw_normal
from tests.support.storage import AllRulesModel, save_and_load

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests/data"


class Permission(enum.Flag):
    """tests/data/version-1-winograd.safetensors refers to this class by name."""

    READ, WRITE, EXECUTE = 1, 2, 4


def upsample(params, x, permissions):
    noise = jax.random.bits(params["key"], dtype=jnp.uint8) * permissions.value
    return lax.conv_transpose(x, params["kernel"], (2, 2), "SAME") + noise


@pytest.mark.parametrize("name", ["given", "calibrated"])
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.filterwarnings("ignore:lutjax. the file was saved with")
def test_stored_files_load_all_rewrites_and_can_be_resaved(version, name, tmp_path):
    optimized = lutjax.load(DATA / f"version-{version}-{name}.safetensors", AllRulesModel())
    apply, state = save_and_load(tmp_path / "resaved", AllRulesModel(), optimized, draw_ids(2, 9))
    rules = [entry.rule for entry in apply.report if entry.applied]
    assert len(set(rules)) == 4 and len(rules) == len(apply.plan)
    expected = np.array(json.loads((DATA / f"version-{version}.json").read_text())[name])
    actual = apply(state, draw_ids(2, 9))
    if (version, name) == (1, "calibrated"):  # the head's estimates are finer after the migration
        assert_close(actual.max(1), expected.max(1), 1e-4)
        assert_close(actual, expected, 0.03)
    else:
        assert_close(actual, expected, measurement.compute_tolerance([expected.dtype]))


def test_format_2_rejects_changed_model():
    with pytest.raises(ValueError, match="different model"):
        lutjax.load(DATA / "version-2-calibrated.safetensors", AllRulesModel(activation=jnp.arctan))


def test_format_1_uses_weaker_model_comparison():
    def negate_head(params, tokens, scale):
        params = jax.tree.map_with_path(lambda k, w: -w if "Dense" in str(k) else w, params)
        return AllRulesModel().apply(params, tokens, scale)

    assert lutjax.load(DATA / "version-1-given.safetensors", AllRulesModel(activation=jnp.sin))
    with pytest.raises(ValueError, match="different model: it lacks conv"):
        lutjax.load(DATA / "version-1-given.safetensors", AllRulesModel(stride=3))
    with pytest.warns(match="other steps"), pytest.raises(ValueError, match="for another layer"):
        lutjax.load(DATA / "version-1-calibrated.safetensors", negate_head)


def test_format_1_with_winograd_philox_key_and_combined_flags():
    apply, state = lutjax.load(DATA / "version-1-winograd.safetensors", upsample)
    params = {"kernel": draw_normal(4, 4, 16, 8), "key": jax.random.key(1, impl="philox4x32")}
    x = draw_normal(1, 6, 6, 16)
    x[0, 0, 0, 0] = np.nan
    assert_close(apply(state, x), upsample(params, x, Permission.READ | Permission.WRITE))
    assert "winograd" not in str([entry.details for entry in apply.report])


def test_schema_has_no_internal_names(tmp_path):
    lutjax.save(tmp_path / "model", *storage_support.optimize_with_all_rules())
    with safetensors.safe_open(tmp_path / "model", "numpy") as file:
        text = file.metadata()["description"]
    internal_names = (
        "most_rows extra_slack schemes whole_tiles shards top_biases front places lutjax."
    )
    assert [name for name in internal_names.split() if name in text] == []


@pytest.mark.parametrize(
    "impl", ["threefry2x32", "threefry4x32", "philox2x32", "philox4x32", "rbg"]
)
def test_prng_keys_of_every_implementation_round_trip(impl, tmp_path):
    def fn(key, other_key):
        return jax.random.key_data(key), jax.random.key_data(other_key)

    key = jax.random.key(1, impl=impl)
    save_and_load(tmp_path / "model", fn, lutjax.optimize(fn, key, key), key)


@pytest.mark.parametrize(
    ("static_value", "is_stored"),
    [
        (Permission.READ | Permission.WRITE, True),
        (Permission(0), True),
        ({"a": [np.nan, -0.0, 2**70], "b": frozenset("b")}, True),
        (np.dtype("U3"), False),
        (np.dtype(">f4"), False),
        (fractions.Fraction(1, 3), False),
        (enum.Enum("Local", "A").A, False),
    ],
    ids=str,
)
def test_static_keyword_is_restored_or_required_by_load(static_value, is_stored, tmp_path):
    def fn(scale, x, static_value):
        return x * scale * len(repr(static_value))

    optimized = lutjax.optimize(fn, 2.0, 1.0, kwargs={"static_value": static_value})
    path = tmp_path / "model"
    apply, state = save_and_load(
        path, fn, optimized, 1.0, kwargs={} if is_stored else {"static_value": static_value}
    )
    assert apply(state, 1.0, static_value=static_value) == fn(2.0, 1.0, static_value)
    if not is_stored:
        with pytest.raises(ValueError, match=r"Pass kwargs={'static_value'"):
            lutjax.load(path, fn)


@functools.cache
def optimize_small_model():
    return lutjax.optimize(jnp.multiply, np.ones(3, "f"), np.ones(3, "f"))


def test_save_rejects_description_over_size_or_depth_limit(tmp_path):
    nested = functools.reduce(lambda inner, _: (inner,), range(150), "x")
    for static_value, message in [
        (nested, "nested more than 256"),
        ("x" * 2**25, "limit is 33,554,432"),
    ]:
        optimized = lutjax.optimize(
            lambda p, x, static_value: x, {}, 1.0, kwargs={"static_value": static_value}
        )
        with pytest.raises(ValueError, match=message):
            lutjax.save(tmp_path / "model", *optimized)
    assert not list(tmp_path.iterdir())


def set_plan(description, rule):
    return json.dumps(description | {"plan": [{"rule": rule, "config": {}, "arrays": {}}]})


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda description: "{}", "lacks a valid index"),
        (lambda description: "[]", "lacks a valid index"),
        (lambda description: "", "not JSON"),
        (lambda description: json.dumps({"arrays": {}}), "malformed: KeyError"),
        (lambda description: "[" * 300 + "]" * 300, "nested more than 256 levels"),
        (lambda description: "[" * 10**6, "nested more than 256 levels"),
        (lambda description: " " * 2**25 + "{}", "limit is|lacks a valid index"),
        (lambda description: set_plan(description, {"Quantize": {}}), "malformed"),
        (lambda description: json.dumps(description | {"weight_groups": []}), "malformed"),
    ],
)
@pytest.mark.parametrize("version", ["1", "2"])
def test_load_rejects_malformed_description_with_valid_checksum(
    version, transform, message, tmp_path
):
    lutjax.save(path := tmp_path / "model", *optimize_small_model())
    rewrite_description(path, transform, version)
    with pytest.raises(ValueError, match=message):
        lutjax.load(path, jnp.multiply)


def test_unknown_layout_is_rebuilt_if_exact_and_otherwise_rejected(tmp_path):
    def set_layout(description, rules):
        plan = [
            entry | {"layout": "?"} if entry["rule"].keys() & rules else entry
            for entry in description["plan"]
        ]
        return json.dumps(description | {"plan": plan})

    apply, state = storage_support.optimize_with_all_rules()
    table_keys = [key for key in state if key.startswith(("Lookup", "SplitStrides"))]
    flipped_state = state | {key: jax.tree.map(jnp.flip, state[key]) for key in table_keys}
    lutjax.save(path := tmp_path / "model", apply, flipped_state)
    assert_close(lutjax.load(path, AllRulesModel())[1], flipped_state)
    rewrite_description(
        path, lambda description: set_layout(description, {"Lookup", "SplitStrides"})
    )
    assert_close(lutjax.load(path, AllRulesModel())[1], state)
    rewrite_description(path, lambda description: set_layout(description, {"PruneHead"}))
    with pytest.raises(ValueError, match=r"in the layout '\?'"):
        lutjax.load(path, AllRulesModel())


def rewrite_description(path, transform, version="2"):
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    text = transform(json.loads(metadata["description"]))
    metadata |= {
        "description": text,
        "description_sha256": hashlib.sha256(text.encode()).hexdigest(),
    }
    arrays = {name: array.copy() for name, array in safetensors.numpy.load_file(path).items()}
    safetensors.numpy.save_file(arrays, path, metadata | {"format_version": version})


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")
def test_named_pipe_is_rejected_and_not_replaced(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    for call in (
        lambda: lutjax.save(path, *optimize_small_model()),
        lambda: lutjax.load(path, jnp.multiply),
    ):
        with pytest.raises(ValueError, match="is a pipe"):
            call()
    assert path.is_fifo()


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")
def test_save_removes_temporary_files_only_of_killed_process(tmp_path):
    script = (
        "import os, sys, lutjax; os.fsync = lambda _: (print(flush=True), sys.stdin.read());"
        "lutjax.save(sys.argv[1], *lutjax.optimize(lambda p, x: p * x, 2.0, 1.0))"
    )
    command, pipe = [sys.executable, "-c", script, tmp_path / "killed"], subprocess.PIPE
    with subprocess.Popen(command, cwd=ROOT, stdin=pipe, stdout=pipe) as process:
        process.stdout.readline()
        lutjax.save(tmp_path / "model", *optimize_small_model())
        names_while_running = [path.name for path in tmp_path.iterdir()]
        process.kill()
    assert len(names_while_running) == 2
    lutjax.save(tmp_path / "model", *optimize_small_model())
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_interrupted_save_leaves_no_files(tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        lutjax.save(tmp_path / "model", *optimize_small_model())
    assert not list(tmp_path.iterdir())


def test_save_preserves_user_directories(tmp_path):
    (directory := tmp_path / ".lutjax-models").mkdir()
    os.utime(directory, (0, 0))
    lutjax.save(tmp_path / "model", *optimize_small_model())
    assert directory.is_dir()


def test_expression_repr_in_format_1_layer_keys_is_stable():
    float32 = np.dtype("float32")
    assert repr([Argument(1), Constant(2.0, float32)]) == (
        "[Argument(number=1), Constant(number=2.0, dtype=dtype('float32'))]"
    )
