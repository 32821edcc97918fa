"""NNX modules, through each entry point."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

import lutjax
from tests.api.test_split_strides import X, force_split_strides, wrap_with_squared_loss
from tests.support.common import (
    FORCED_LOOKUP,
    VOCABULARY_SIZE,
    assert_close,
    count_convolutions,
    draw_ids,
    run_embedding_conv,
)
from tests.support.head import FEATURES, draw_hidden_states
from tests.support.storage import save_and_load


class Classifier(nnx.Module):
    def __init__(self, seed=0, stride=1, filters=6):
        rngs = nnx.Rngs(seed)
        self.embed = nnx.Embed(VOCABULARY_SIZE, 8, rngs=rngs)
        self.convs = nnx.List(nnx.Conv(8, filters, k, stride, rngs=rngs) for k in (2, 3))
        self.norm = nnx.BatchNorm(filters, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.head = nnx.Linear(filters, 2, rngs=rngs)

    def encode(self, tokens):
        x = self.embed(tokens)
        return sum(nnx.relu(self.norm(conv(x))).max(-2) for conv in self.convs)

    def __call__(self, tokens):
        return self.head(self.dropout(self.encode(tokens)))


def set_eval_mode(module):
    module.eval()
    return module


def test_nnx_module_and_prepare():
    module = set_eval_mode(Classifier())
    apply, state = lutjax.optimize(module, draw_ids(2, 9), rules=FORCED_LOOKUP)
    assert [entry.layer for entry in apply.report] == ["convs/0/kernel", "convs/1/kernel"]
    assert count_convolutions(apply, state, draw_ids(4, 12)) == 0
    assert_close(jax.jit(apply)(state, draw_ids(4, 12)), module(draw_ids(4, 12)))

    other_module = set_eval_mode(Classifier(seed=1))
    assert_close(apply(apply.prepare(other_module), draw_ids(12)), other_module(draw_ids(12)))
    gradient = nnx.grad(lambda m: apply(apply.prepare(m), draw_ids(2, 9)).sum())(other_module)
    assert_close(gradient, nnx.grad(lambda m: m(draw_ids(2, 9)).sum())(other_module))
    with pytest.raises(ValueError, match="other settings"):
        apply.prepare(set_eval_mode(Classifier(stride=2)))
    with pytest.raises(ValueError, match="other settings"):
        apply.prepare(Classifier())
    assert_close(
        apply(apply.prepare(nnx.state(other_module)), draw_ids(12)), other_module(draw_ids(12))
    )
    with pytest.raises(ValueError, match=r"apply.prepare"):
        apply(module, draw_ids(2, 9))


def test_nnx_method_or_function_of_a_module():
    module = set_eval_mode(Classifier())
    for target in [(module.encode,), (Classifier.encode, module)]:
        apply, state = lutjax.optimize(*target, draw_ids(2, 9), rules=FORCED_LOOKUP)
        assert_close(apply(state, draw_ids(2, 9)), module.encode(draw_ids(2, 9)))


def test_nnx_transforms_inside_module_are_not_mutation():
    class TransformedClassifier(Classifier):
        def __init__(self):
            super().__init__()
            self.stack = nnx.vmap(lambda rngs: nnx.Linear(2, 2, rngs=rngs))(
                nnx.Rngs(jax.random.split(jax.random.key(0), 3))
            )

        def __call__(self, tokens):
            x = nnx.jit(Classifier.encode)(self, tokens)
            x = nnx.scan(lambda m, x: m(x), in_axes=(None, 0), out_axes=0)(self.head, x)
            x = nnx.scan(lambda x, m: m(x), out_axes=nnx.Carry)(x, self.stack)
            return nnx.remat(lambda m, x: x * m.bias[0] + x)(self.head, x)

    module = set_eval_mode(TransformedClassifier())
    apply, state = lutjax.optimize(module, draw_ids(2, 9), rules=FORCED_LOOKUP)
    assert_close(apply(state, draw_ids(2, 9)), module(draw_ids(2, 9)))


def test_nnx_training_mode_is_rejected_without_mutation():
    module = Classifier()
    with pytest.raises(ValueError, match=r"norm/mean.*module\.eval\(\)"):
        lutjax.optimize(module, draw_ids(2, 9))
    assert not module.norm.mean[...].any() and module.dropout.rngs.count[...] == 0


class UpsamplingModel(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.up = nnx.ConvTranspose(8, 8, 4, 2, use_bias=False, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.norm(self.up(x)))


@pytest.mark.parametrize(
    "wrap",
    [force_split_strides, lambda step: nnx.jit(force_split_strides(step), donate_argnums=(0, 1))],
)
def test_nnx_training_step_preserves_updates(wrap):
    def step(model, optimizer, x):
        loss, gradients = nnx.value_and_grad(wrap_with_squared_loss(lambda model: model(x) - 1))(
            model
        )
        optimizer.update(model, gradients)
        return loss

    def train(step):
        model = UpsamplingModel()
        optimizer = nnx.Optimizer(model, optax.sgd(1e-3), wrt=nnx.Param)
        losses = [step(model, optimizer, X) for _ in range(3)]
        return losses, nnx.state(model, nnx.Not(nnx.RngKey)), optimizer.step[...]

    assert_close(train(wrap(step)), train(nnx.jit(step)))


def test_nnx_module_is_read_at_each_call():
    model = UpsamplingModel()
    model.eval()
    transformed = force_split_strides(model)
    assert_close(jax.jit(transformed)(X), model(X))
    model.up.kernel[...] *= 2
    assert_close(transformed(X), model(X))


def test_nnx_recurrent_layer():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Embed(VOCABULARY_SIZE, 8, rngs=rngs),
        nnx.LayerNorm(8, rngs=rngs),
        lambda x: x.swapaxes(0, 1),
    )
    model.cell = nnx.GRUCell(8, 5, rngs=rngs)

    def fn(model, tokens):
        return lax.scan(model.cell, jnp.zeros((len(tokens), 5)), model(tokens))

    apply, state = lutjax.optimize(fn, model, draw_ids(2, 9), rules=FORCED_LOOKUP)
    assert [entry.layer for entry in apply.report] == ["cell/dense_i/kernel"]
    assert_close(apply(state, draw_ids(3, 20)), fn(model, draw_ids(3, 20)))


def test_nnx_head_with_all_clusters_selected():
    rules = [lutjax.PruneHead(threshold=-np.inf, force=True)]
    module = nnx.Linear(FEATURES, 600, bias_init=nn.initializers.ones, rngs=nnx.Rngs(0))
    apply, state = lutjax.optimize(module, draw_hidden_states(2), rules=rules)
    assert_close(apply(state, draw_hidden_states(1)[0].tolist()), module(draw_hidden_states(1)[0]))


def test_load_accepts_abstract_nnx_module(tmp_path):
    path = tmp_path / "model"

    class Tagger(nnx.Module):
        def __init__(self, filters=6):
            rngs = nnx.Rngs(0)
            self.embed, self.conv = nnx.Embed(23, 8, rngs=rngs), nnx.Conv(8, filters, 3, rngs=rngs)
            self.dropout = nnx.Dropout(0.5, deterministic=True, rngs=rngs)

        def __call__(self, tokens):
            return self.dropout(self.conv(self.embed(tokens)))

    optimized = lutjax.optimize(Tagger(), draw_ids(2, 9), rules=FORCED_LOOKUP)
    apply, _ = save_and_load(path, nnx.eval_shape(Tagger), optimized, draw_ids(5))
    assert_close(apply(apply.prepare(Tagger()), draw_ids(5)), Tagger()(draw_ids(5)))
    with pytest.raises(ValueError, match=r"different model: its weight conv/bias has shape \(7,\)"):
        lutjax.load(path, Tagger(7))
    with pytest.raises(ValueError, match="saved for an NNX module"):
        lutjax.load(path, run_embedding_conv)
    with pytest.raises(ValueError, match="is abstract"):
        lutjax.optimize(nnx.eval_shape(Tagger), draw_ids(2, 9))
