"""Keras models, whose weights are not pytree leaves."""

import os

import jax
import numpy as np
import pytest

import lutjax
from tests.support.common import (
    FORCED_LOOKUP,
    VOCABULARY_SIZE,
    assert_close,
    count_convolutions,
    draw_ids,
)

os.environ["KERAS_BACKEND"] = "jax"
keras = pytest.importorskip("keras", reason="h5py has no build for this Python")


@pytest.fixture(scope="module")
def model():
    layers = [keras.layers.Embedding(VOCABULARY_SIZE, 8), keras.layers.Conv1D(6, 3)]
    return keras.Sequential([keras.Input((9,), dtype="int32"), *layers])


def build_classifier(activation="relu"):
    """Returns a model with random weights. Keras names each instance's layers differently."""
    tokens = keras.Input((None,), dtype="int32")
    x = keras.layers.Embedding(VOCABULARY_SIZE, 8)(tokens)
    x = keras.layers.Conv1D(6, 3, activation=activation)(x)
    x = keras.layers.Dropout(0.5)(keras.layers.BatchNormalization()(x))
    return keras.Model(tokens, keras.layers.Dense(2)(keras.layers.GlobalMaxPooling1D()(x)))


@pytest.fixture(scope="module")
def optimized():
    model = build_classifier()
    return model, *lutjax.optimize(model, draw_ids(2, 9), rules=FORCED_LOOKUP)


def test_model_carries_its_weights_and_names(optimized):
    model, apply, state = optimized
    assert apply.report[0].layer == model.layers[2].kernel.path
    assert count_convolutions(apply, state, draw_ids(3, 7)) == 0
    # `predict` donates the model's arrays, which the state must not share.
    expected = model.predict(draw_ids(3, 7), verbose=0)
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(state))
    assert_close(apply(state, draw_ids(3, 7)), expected)


def test_state_shares_no_array_with_the_model():
    model = build_classifier()
    apply, state = lutjax.optimize(model, draw_ids(2, 9), rules=[])
    expected = np.asarray(model(draw_ids(2, 9))).copy()
    for variable in model.variables:
        variable.value.delete()
    assert_close(apply(state, draw_ids(2, 9)), expected)


def test_prepare_and_load_take_another_instance(optimized, tmp_path):
    model, apply, state = optimized
    other, tokens = build_classifier(), draw_ids(2, 9)
    assert_close(apply(apply.prepare(other), tokens), other(tokens))
    lutjax.save(tmp_path / "model", apply, state)
    loaded, loaded_state = lutjax.load(tmp_path / "model", other)
    assert count_convolutions(loaded, loaded_state, tokens) == 0
    assert_close(loaded(loaded_state, tokens), model(tokens))
    assert_close(loaded(loaded.prepare(other), tokens), other(tokens))


def test_prepare_and_load_reject_another_architecture(optimized, model, tmp_path):
    _, apply, state = optimized
    lutjax.save(tmp_path / "model", apply, state)
    with pytest.raises(ValueError, match="another function"):
        apply.prepare(build_classifier("tanh"))
    with pytest.raises(ValueError, match="do not match the model"):
        apply.prepare(model)
    for other in (build_classifier("tanh"), model):
        with pytest.raises(ValueError, match="different model"):
            lutjax.load(tmp_path / "model", other)


def test_function_takes_model_as_params(model):
    tokens = draw_ids(2, 9)
    apply, state = lutjax.optimize(lambda m, x: m(x).sum(1), model, tokens, rules=FORCED_LOOKUP)
    assert_close(apply(state, tokens), model(tokens).sum(1))


def test_split_strides_reads_current_weights(model):
    split = lutjax.split_strides(model, force=True)
    for _ in range(2):
        model.set_weights([weight + np.float32(1) for weight in model.get_weights()])
        assert_close(split(draw_ids(2, 9)), model(draw_ids(2, 9)))


def test_unsupported_models_are_rejected(optimized, monkeypatch):
    with pytest.raises(ValueError, match=r"assigns to .*moving_mean.*training=False"):
        lutjax.optimize(optimized[0], draw_ids(2, 9), kwargs={"training": True})
    with pytest.raises(ValueError, match="is not built"):
        lutjax.optimize(keras.Sequential([keras.layers.Dense(2)]), np.ones((1, 3)))
    monkeypatch.setattr(keras.backend, "backend", lambda: "torch")
    with pytest.raises(ValueError, match="KERAS_BACKEND=jax"):
        lutjax.optimize(optimized[0], draw_ids(2, 9))


def test_optimize_rejects_keras_objects_inside_params(model):
    for params in (model.trainable_variables, {"layers": model.layers}):
        with pytest.raises(ValueError, match="holds arrays but is not a pytree"):
            lutjax.optimize(lambda _, tokens: model(tokens), params, draw_ids(2, 9))


def test_prepare_updates_weights_of_stateless_call(model):
    def fn(weights, tokens):
        return model.stateless_call(weights, [], tokens)[0]

    apply, _ = lutjax.optimize(fn, model.get_weights(), draw_ids(2, 9), rules=FORCED_LOOKUP)
    model.set_weights([weight + np.float32(1) for weight in model.get_weights()])
    state = apply.prepare(model.get_weights())
    assert count_convolutions(apply, state, draw_ids(2, 9)) == 0
    assert_close(apply(state, draw_ids(2, 9)), model(draw_ids(2, 9)))
