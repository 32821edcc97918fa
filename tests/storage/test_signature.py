"""`load` rejects a changed model and accepts an unchanged one, in any environment."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import lutjax
from tests.support.common import (
    FORCED_LOOKUP,
    assert_close,
    count_convolutions,
    draw_ids,
    draw_normal,
    make_embedding_conv_params,
    run_embedding_conv,
)

TOKENS = draw_ids(2, 9)
PARAMS = make_embedding_conv_params() | {"dense": draw_normal(6, 3)}


def classify(
    params,
    tokens,
    scale=1,
    pool=jnp.max,
    dilation=1,
    activation=jax.nn.relu,
    padding=(1, 1),
    mode="fill",
):
    x = jnp.take(params["embedding"], tokens, 0, mode=mode)
    x = x if scale == 1 else x * scale
    padding, layout = [tuple(dilation * n for n in padding)], ("NWC", "WIO", "NWC")
    x = lax.conv_general_dilated(x, params["kernel"], (1,), padding, None, (dilation,), layout)
    return (pool(activation(x), 1) @ params["dense"]).argmax(-1)


@pytest.fixture(scope="module")
def classifier_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("signature") / "model"
    lutjax.save(path, *lutjax.optimize(classify, PARAMS, TOKENS, rules=FORCED_LOOKUP))
    return path


@pytest.fixture(params=["same JAX", "another JAX"])
def switch_jax_version(request, monkeypatch):
    """Returns a function that sets `jax.__version__` to the current or a different version."""
    version = jax.__version__ if request.param == "same JAX" else "99"
    return lambda: monkeypatch.setattr(jax, "__version__", version)


@pytest.mark.parametrize(
    "change",
    [
        {"scale": 4},
        {"pool": jnp.mean},
        {"dilation": 2},
        {"activation": jnp.tanh},
        {"padding": (2, 0)},
        {"mode": "clip"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_load_rejects_changed_model(classifier_path, switch_jax_version, change):
    switch_jax_version()
    with pytest.raises(ValueError, match="different model"):
        lutjax.load(classifier_path, lambda params, x: classify(params, x, **change))


def test_equivalent_trace_is_accepted_only_with_another_jax_version(classifier_path, monkeypatch):
    def classify_equivalently(params, tokens):
        params = params | {"kernel": params["kernel"] * 2}
        return classify(params, tokens, 0.5, activation=lambda x: jnp.where(x > 0, x, 0))

    with pytest.raises(ValueError, match="different model"):
        lutjax.load(classifier_path, classify_equivalently)
    monkeypatch.setattr(jax, "__version__", "99")
    apply, state = lutjax.load(classifier_path, classify_equivalently)
    assert count_convolutions(apply, state, TOKENS) == 0
    assert_close(apply(state, draw_ids(64, 9)), classify(PARAMS, draw_ids(64, 9)))


def add(x, y):
    return y + x


def write_ref(x, order):
    total = jax.new_ref(x)
    for step in order:
        total[...] = [x * 2, x * 3][step]
    return total[...]


VARIANTS = {
    "scatter mode": lambda x, n: jax.ops.segment_sum(x, jnp.arange(4), 3, mode=["drop", "clip"][n]),
    "window": lambda x, n: lax.reduce_window(x, 0.0, add, (2 + n, 1), (1, 1), "SAME"),
    "reduced axis": lambda x, n: lax.reduce(x, 0.0, add, [n]),
    "reducer": lambda x, n: lax.reduce(x, 0.0, [add, lambda a, b: lax.max(b, a)][n], [0]),
    "scan direction": lambda x, n: lax.scan(lambda c, y: (c + y, c), x[0], x, reverse=bool(n))[1],
    "loop bound": lambda x, n: lax.while_loop(
        lambda y: abs(y).sum() < 50 * 9**n, lambda y: 2 * y, x
    ),
    "ref order": lambda x, n: write_ref(x, [n, 1 - n]),
    "result shape": lambda x, n: x.reshape([(2, 8), (8, 2)][n]),
    "result name": lambda x, n: {"ab"[n]: x},
    "callback": lambda x, n: jax.pure_callback([np.sin, np.cos][n], x, x),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_signature_covers_primitive_parameters_and_bodies(name, tmp_path):
    def make_model(variant):
        return lambda scale, x: VARIANTS[name](x * scale, variant)

    lutjax.save(
        tmp_path / "model", *lutjax.optimize(make_model(0), 2.0, draw_normal(4, 4), rules=[])
    )
    assert lutjax.load(tmp_path / "model", make_model(0))
    with pytest.raises(ValueError, match="different model"):
        lutjax.load(tmp_path / "model", make_model(1))


def replace_row(vectors, row):
    return np.concatenate([vectors[:20_000], row[None], vectors[20_001:]])


@pytest.mark.parametrize("has_different_trace", [False, True])
def test_signature_covers_each_row_of_large_closed_over_array(
    tmp_path, monkeypatch, has_different_trace
):
    def make_model(vectors, has_extra_operation=has_different_trace):
        return lambda p, x: run_embedding_conv(
            p | {"embedding": jnp.asarray(vectors)}, x * 1 if has_extra_operation else x
        )

    vectors, path = draw_normal(30_000, 8), tmp_path / "model"
    lutjax.save(
        path, *lutjax.optimize(make_model(vectors, False), PARAMS, TOKENS, rules=FORCED_LOOKUP)
    )
    monkeypatch.setattr(jax, "__version__", "99" if has_different_trace else jax.__version__)
    swapped_vectors = vectors[np.r_[:20_000, 20_001, 20_000, 20_002:30_000]]
    for changed_vectors in (
        replace_row(vectors, -vectors[20_000]),
        replace_row(vectors, vectors[20_000] * 1.01),
        swapped_vectors,
    ):
        with pytest.raises(ValueError, match=r"different model: element 160,00\d of a constant"):
            lutjax.load(path, make_model(changed_vectors))
    recomputed_model = make_model(np.nextafter(vectors, np.float32(9)))
    apply, state = lutjax.load(path, recomputed_model)
    assert count_convolutions(apply, state, TOKENS) == 0
    assert_close(apply(state, TOKENS), recomputed_model(PARAMS, TOKENS))


@pytest.mark.parametrize("is_saved_with_x64", [False, True])
def test_model_loads_with_different_x64_flag(tmp_path, is_saved_with_x64):
    def fn(params, tokens):
        return (
            run_embedding_conv(params, tokens) * params["scale"]
            + jnp.sin(jnp.arange(6.0)) * params["steps"]
        )

    params = jax.tree.map(np.asarray, make_embedding_conv_params()) | {
        "scale": 0.1,
        "steps": np.array(3),
    }
    with jax.enable_x64(is_saved_with_x64):
        optimized = lutjax.optimize(fn, params, TOKENS.astype(int), rules=FORCED_LOOKUP)
        lutjax.save(tmp_path / "model", *optimized)
    with jax.enable_x64(not is_saved_with_x64):
        apply, state = lutjax.load(tmp_path / "model", fn)
        assert count_convolutions(apply, state, TOKENS) == 0
        assert_close(apply(state, TOKENS), jax.jit(fn)(params, TOKENS))
        with pytest.raises(ValueError, match="different model"):
            lutjax.load(tmp_path / "model", lambda params, x: 1.01 * fn(params, x))


def test_float64_weights_are_rounded_with_warning_without_x64(tmp_path):
    with jax.enable_x64():
        lutjax.save(tmp_path / "model", *lutjax.optimize(jnp.multiply, np.array([0.1]), 1.0))
    with pytest.warns(match="needs jax_enable_x64"):
        apply, state = lutjax.load(tmp_path / "model", jnp.multiply)
    assert apply(state, 2.0) == np.float32(0.2)


def test_save_rejects_function_changed_since_optimize(tmp_path):
    scale = np.ones(8, np.float32)

    def fn(params, tokens):
        return run_embedding_conv(params | {"embedding": params["embedding"] * scale}, tokens)

    optimized = lutjax.optimize(fn, PARAMS, TOKENS, rules=FORCED_LOOKUP)
    scale[3] = 2
    with pytest.raises(ValueError, match="has changed since it was optimized: element 3"):
        lutjax.save(tmp_path / "model", *optimized)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("is_saved_with_x64", [False, True])
def test_closure_created_with_different_x64_flag(is_saved_with_x64, tmp_path):
    def make_model(offset=0.485):
        offsets = jnp.array([offset] * 3)
        return lambda scale, x: scale * x - offsets

    x = np.ones(3, "f")
    with jax.enable_x64(is_saved_with_x64):
        lutjax.save(tmp_path / "model", *lutjax.optimize(make_model(), x, x))
    with jax.enable_x64(not is_saved_with_x64):
        apply, state = lutjax.load(tmp_path / "model", make_model())
        np.testing.assert_allclose(apply(state, x), 0.515, 1e-6)
        with pytest.raises(ValueError, match="different model"):
            lutjax.load(tmp_path / "model", make_model(0.5))


@pytest.mark.parametrize("mask_value", [-1e4, -65504.0, 1e6])
def test_model_change_is_detected_despite_masked_logit(mask_value, tmp_path, monkeypatch):
    def make_model(activation):
        return lambda scale, x: activation(scale * x).at[:, 0].set(mask_value)

    x = np.ones((200, 7), "f")
    lutjax.save(tmp_path / "model", *lutjax.optimize(make_model(jnp.tanh), 1.0, x))
    monkeypatch.setattr(jax, "__version__", "99")
    assert lutjax.load(tmp_path / "model", make_model(lambda y: -jnp.tanh(-y)))
    with pytest.raises(ValueError, match="outputs on synthetic inputs differ"):
        lutjax.load(tmp_path / "model", make_model(jax.nn.soft_sign))


def test_runtime_error_on_synthetic_inputs_is_not_logged(tmp_path, capfd, caplog):
    def fn(scale, x):
        return scale * eqx.error_if(x, x.max() > 1.5, "x is too large")

    lutjax.save(tmp_path / "model", *lutjax.optimize(fn, 2.0, np.ones(64, "f")))
    assert "too large" not in "".join(capfd.readouterr()) + caplog.text
