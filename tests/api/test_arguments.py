"""Arguments, weights, static values and mutable state, with `jax.jit` as the reference."""

import copy
import dataclasses
import functools
import pickle
import types
import typing

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental import sparse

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


def assert_identical(actual, expected):
    assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, expected)
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


class Pair(typing.NamedTuple):
    first: object
    second: object


LEAVES = st.one_of(
    st.none(),
    st.booleans(),
    st.sampled_from([0, -3, 1_700_000_007, 2**31 - 1]),
    st.sampled_from([0.0, 2.0, -0.1, 1e30]),
    st.sampled_from([np.float32(1.5), np.int8(-7), np.arange(3), np.ones((2, 1), np.float16)]),
    st.builds(lambda: jnp.full(2, 3, jnp.bfloat16)),
)
PYTREES = st.recursive(
    LEAVES,
    lambda children: st.one_of(
        st.lists(children, max_size=3),
        st.lists(children, max_size=3).map(tuple),
        st.builds(Pair, children, children),
        st.dictionaries(st.sampled_from("abc"), children, max_size=2),
    ),
    max_leaves=6,
)


@given(st.lists(PYTREES, max_size=3), st.dictionaries(st.sampled_from("yz"), PYTREES, max_size=1))
def test_argument_pytrees_match_jit(args, kwargs):
    def fn(scale, x, *args, **kwargs):
        return args, kwargs, jax.tree.map(lambda leaf: leaf * x * scale, (args, kwargs))

    x = jnp.ones((), jnp.bfloat16)
    kwargs = {name: (tree, np.ones(1)) for name, tree in kwargs.items()}
    apply, state = lutjax.optimize(fn, 2.0, x, *args, kwargs=kwargs)
    assert_identical(apply(state, x, *args, **kwargs), jax.jit(fn)(2.0, x, *args, **kwargs))


@pytest.mark.parametrize("container", [tuple, list, lambda pair: Pair(*pair)])
def test_python_scalars_keep_their_types(container):
    def fn(params, tokens, options):
        seed, scale = options
        return run_embedding_conv(params, tokens) * scale, seed % 1000

    params = jax.tree.map(lambda weight: weight.astype(jnp.bfloat16), make_embedding_conv_params())
    options = container((1_700_000_007, 2.0))
    apply, state = lutjax.optimize(fn, params, TOKENS.tolist(), options, rules=FORCED_LOOKUP)
    outputs, seed = apply(state, TOKENS.tolist(), options)
    assert (outputs.dtype, seed) == (jnp.bfloat16, 7)
    assert_close(outputs, fn(params, TOKENS, options)[0], 0.02)


def test_tuple_stays_pytree_when_example_is_array():
    apply, state = lutjax.optimize(lambda p, pair: (pair[0], pair[1] * p), 2.0, np.ones(2))
    assert_identical(apply(state, (1_700_000_007, 1.5)), jax.jit(lambda: (1_700_000_007, 3.0))())
    apply, state = lutjax.optimize(
        run_embedding_conv, make_embedding_conv_params(), TOKENS, rules=[]
    )
    assert_identical(apply(state, tuple(map(tuple, TOKENS.tolist()))), apply(state, TOKENS))


def test_list_is_converted_only_if_used_as_array():
    def fn(params, prefix, suffix, mask):
        return (
            run_embedding_conv(params, jnp.array([prefix + suffix])) * mask.astype(float)[:, None]
        )

    arguments = [1, 2, 3], [4, 5, 6], [1, 0, 1, 1]
    apply, state = lutjax.optimize(
        fn, make_embedding_conv_params(), *arguments, rules=FORCED_LOOKUP
    )
    expected = fn(make_embedding_conv_params(), *arguments[:2], np.array(arguments[2]))
    assert_close(apply(state, *arguments), expected)


def test_list_used_only_in_asarray_is_passed_as_one_array():
    def fn(params, tokens):
        return run_embedding_conv(params, jnp.asarray(tokens)) / len(tokens)

    apply, state = lutjax.optimize(fn, make_embedding_conv_params(), TOKENS.tolist(), rules=[])
    assert [leaf.shape for leaf in apply.example.types] == [TOKENS.shape]
    with pytest.raises(ValueError, match="beyond the range of int32"):
        apply(state, [[1, 2, 2**32 + 3]])


@dataclasses.dataclass
class Config:
    temperature: object


class PlainConfig:
    def __init__(self, temperature):
        self.temperature = temperature


@pytest.mark.parametrize("make_config", [Config, PlainConfig, types.SimpleNamespace])
@pytest.mark.parametrize("is_keyword", [True, False])
def test_mutated_static_value_is_rejected(make_config, is_keyword):
    def fn(params, x, config=None):
        return x / (config or params["config"]).temperature

    config = make_config(temperature=2)
    params, kwargs = ({}, {"config": config}) if is_keyword else ({"config": config}, {})
    apply, state = lutjax.optimize(fn, params, np.ones(2), kwargs=kwargs)
    equal_kwargs = {name: make_config(temperature=2) for name in kwargs}
    assert apply(state, np.ones(2), **equal_kwargs).tolist() == [0.5] * 2
    assert apply.prepare({name: make_config(temperature=2) for name in params})
    config.temperature = 4
    with pytest.raises(ValueError, match="has changed since optimize"):
        apply(state, np.ones(3))
    with pytest.raises(ValueError, match=r"has changed since optimize|other settings"):
        apply(state, np.ones(2), **kwargs) if is_keyword else apply.prepare(params)


def test_static_dict_is_bound_by_value():
    config = {"sampling": {"temperature": 2, "stop": [np.nan]}}

    def fn(params, x, config):
        return x / config["sampling"]["temperature"]

    apply, state = lutjax.optimize(fn, {}, np.ones(2), kwargs={"config": config})
    assert apply(state, np.ones(2), config=copy.deepcopy(config)).tolist() == [0.5] * 2
    for temperature in (4, 2.0, True):
        config["sampling"]["temperature"] = temperature
        assert [apply(state, np.ones(size))[0] for size in (2, 3)] == [0.5] * 2
        with pytest.raises(ValueError, match="was bound by optimize"):
            apply(state, np.ones(2), config=config)


def test_optimize_rejects_function_that_mutates_static_value():
    def fn(params, x, counter):
        counter.temperature += 1
        return x * counter.temperature

    with pytest.raises(ValueError, match="must not change its settings"):
        lutjax.optimize(fn, {}, np.ones(2), kwargs={"counter": PlainConfig(0)})


class ForeignVariable:
    __slots__ = ()

    def __array__(self, *_, **__):
        return np.ones(2)


def load_npz(directory):
    np.savez(directory / "weights.npz", kernel=np.ones(2))
    return np.load(directory / "weights.npz")


@pytest.mark.parametrize(
    "make_container",
    [
        lambda _: Config(np.ones(2)),
        lambda _: PlainConfig({"layers": [PlainConfig(jnp.ones(2))]}),
        lambda _: [ForeignVariable()],
        lambda _: functools.partial(jnp.multiply, np.ones(2)),
        lambda _: PlainConfig(np.ones(2)).__init__,
        lambda _: sparse.BCOO.fromdense(jnp.ones(2)).todense,
        load_npz,
    ],
)
def test_non_pytree_containing_arrays_is_rejected(make_container, tmp_path):
    container, x = make_container(tmp_path), np.ones(2)
    for call in (
        lambda: lutjax.optimize(lambda params, x: x, container, x),
        lambda: lutjax.optimize(lambda params, x, extra: x, {}, x, kwargs={"extra": container}),
        lambda: lutjax.split_strides(lambda params, x: x)(container, x),
    ):
        with pytest.raises(ValueError, match="holds arrays but is not a pytree"):
            call()


def test_prepare_ignores_mutation_of_closed_over_array():
    scale = np.ones(8, np.float32)

    def fn(params, tokens):
        return run_embedding_conv(params | {"embedding": params["embedding"] * scale}, tokens)

    apply, state = lutjax.optimize(fn, make_embedding_conv_params(), TOKENS, rules=FORCED_LOOKUP)
    scale *= 2
    assert_close(apply.prepare(make_embedding_conv_params()), state, 0)


class Counter(nnx.Module):
    def __init__(self, initial):
        self.count, self.calls = nnx.Variable(initial), 0

    def __call__(self, x):
        self.count.set_value(self.count.get_value() + 1)
        return x * self.count.get_value()

    def count_statically(self, x):
        self.calls += 1
        return x * self.calls


def make_decoding_attention():
    attention = nnx.MultiHeadAttention(1, 2, decode=True, rngs=nnx.Rngs(0))
    attention.init_cache((1, 4, 2))
    return attention


def make_dropout():
    return nnx.Dropout(0.5, rngs=nnx.Rngs(0))


MUTATIONS = {
    "rngs argument": lambda x: (lambda p, x, rngs: x * rngs.normal(()), {}, x, nnx.Rngs(0)),
    "cache argument": lambda x: (lambda p, x, layer: layer(x), {}, x, make_decoding_attention()),
    "variable argument": lambda x: (lambda p, x, v: v.set_value(x), {}, x, nnx.Variable(x)),
    "module in a dict": lambda x: (lambda p, x: p["a"](x), {"a": make_dropout()}, x),
    "module in a tuple": lambda x: (lambda p, x: p[1](x), (1.0, make_dropout()), x),
    "Python counter": lambda x: (Counter(0), x),
    "static counter": lambda x: (Counter(0).count_statically, x),
    "new variable": lambda x: (lambda m, x: m.sow(nnx.Intermediate, "x", x), Counter(0), x),
}


@pytest.mark.parametrize("name", MUTATIONS)
def test_optimize_rejects_nnx_mutation(name):
    with pytest.raises(ValueError, match="changes the NNX state"):
        lutjax.optimize(*MUTATIONS[name](jnp.ones((1, 1, 2))))


def test_apply_rejects_mutation_of_nnx_argument_absent_from_example():
    def fn(params, x, rngs=None):
        return x if rngs is None else x * rngs.normal(())

    apply, state = lutjax.optimize(fn, {}, np.ones(2))
    with pytest.raises(ValueError, match="changes the NNX state rngs/default/count"):
        apply(state, np.ones(2), rngs=nnx.Rngs(0))


class Tagger(nnx.Module):
    def __init__(self, repeats=2):
        self.weights = nnx.data(jax.tree.map(nnx.Param, make_embedding_conv_params()))
        self.repeats = nnx.Variable(repeats)

    def __call__(self, tokens):
        weights = {name: weight[...] for name, weight in self.weights.items()}
        return run_embedding_conv(weights, tokens) * self.repeats.get_value()

    @nnx.jit
    def predict(self, tokens):
        return self(tokens)


def test_jitted_nnx_method_with_python_scalar_variable():
    apply, _ = lutjax.optimize(Tagger().predict, TOKENS, rules=FORCED_LOOKUP)
    state = apply.prepare(Tagger(3))
    assert count_convolutions(apply, state, TOKENS) == 0
    assert_close(apply(state, TOKENS), 3 * run_embedding_conv(make_embedding_conv_params(), TOKENS))


def test_hijax_variables():
    expected = 2 * run_embedding_conv(make_embedding_conv_params(), TOKENS)
    with nnx.var_defaults(hijax=True):
        module = Tagger(jnp.int32(2))
        apply, state = lutjax.optimize(module, TOKENS, rules=FORCED_LOOKUP)
        assert_close(apply(state, TOKENS), expected)
        assert_close(apply(apply.prepare(module), TOKENS), expected)
        assert_close(lutjax.split_strides(module)(TOKENS), expected)


class GatedModel(eqx.Module):
    weights: dict
    dropout: eqx.nn.Dropout
    scale: float

    def __call__(self, tokens):
        outputs = run_embedding_conv(self.weights, tokens) * self.scale
        return outputs + 1 if self.dropout.p > 0 else outputs


def test_floats_are_static_only_if_used_in_control_flow():
    model = GatedModel(make_embedding_conv_params(), eqx.nn.Dropout(0.1), 2.0)
    apply, _ = lutjax.optimize(lambda m, x: m(x), model, TOKENS, rules=FORCED_LOOKUP)
    rescaled = GatedModel(make_embedding_conv_params(), eqx.nn.Dropout(0.1), 3.0)
    assert_close(apply(apply.prepare(rescaled), TOKENS), rescaled(TOKENS))
    with pytest.raises(ValueError, match="other settings"):
        apply.prepare(GatedModel(make_embedding_conv_params(), eqx.nn.Dropout(0.0), 2.0))


@pytest.mark.parametrize("rules", [[], [lutjax.Lookup(table_dtype=jnp.bfloat16, force=True)]])
def test_differentiating_state_is_rejected(rules):
    apply, state = lutjax.optimize(
        run_embedding_conv, make_embedding_conv_params(), TOKENS, rules=rules
    )

    def compute_loss(state):
        return apply(state, TOKENS).sum()

    for differentiate in (
        eqx.filter_grad(compute_loss),
        eqx.filter_jit(eqx.filter_grad(jax.jit(compute_loss))),
        jax.grad(compute_loss, allow_int=True),
        lambda state: jax.vjp(compute_loss, state),
    ):
        with pytest.raises(TypeError, match="cannot be differentiated"):
            differentiate(state)


def test_apply_can_be_copied_but_not_pickled():
    apply, state = lutjax.optimize(
        run_embedding_conv, make_embedding_conv_params(), TOKENS, rules=[]
    )
    assert_close(
        copy.deepcopy(apply)(state, TOKENS),
        run_embedding_conv(make_embedding_conv_params(), TOKENS),
    )
    with pytest.raises(TypeError, match=r"cannot be pickled.*lutjax\.save"):
        pickle.dumps(apply)


def test_split_strides_traces_python_scalars_where_possible():
    traced_rates = []

    def step(x, rate, count=None):
        traced_rates.append(rate)
        return x[:count] * rate

    transformed, x = lutjax.split_strides(step), draw_normal(4)
    for arguments in [(2,), ()]:
        transformed(x, 1.0, *arguments)
        traced_rates.clear()
        for rate in np.linspace(0, 1, 20).tolist():
            assert_close(transformed(x, rate, *arguments), x[: (*arguments, None)[0]] * rate)
        assert not traced_rates
    assert len(transformed(x, 0.5, 3)) == 3


@pytest.mark.parametrize("make_config", [Config, PlainConfig])
def test_split_strides_compares_static_arguments_by_value(make_config):
    transformed, config = lutjax.split_strides(lambda x, c: x / c.temperature), make_config(2)
    assert transformed(np.ones(()), config) == 0.5
    config.temperature = 4
    assert transformed(np.ones(()), config) == 0.25


def test_integer_and_boolean_params_are_traced_as_in_jit():
    def fn(params, x):
        return jnp.where(~params["is_masked"], x, 0) + (params["seed"] * 1103515245) % 7

    apply, state = lutjax.optimize(fn, params := {"is_masked": True, "seed": 42}, 1.0)
    assert apply(state, 1.0) == jax.jit(fn)(params, 1.0)
    params = {"is_masked": False, "seed": 43}
    assert apply(apply.prepare(params), 1.0) == jax.jit(fn)(params, 1.0)
    assert lutjax.split_strides(fn)(params | {"is_masked": True}, 0.5) % 1 == 0


def test_numpy_scalar_keyword_is_required_at_each_call():
    def fn(scale, x, temperature=1.0):
        return scale * x / temperature

    apply, state = lutjax.optimize(fn, 2.0, 1.0, kwargs={"temperature": np.sqrt(16)})
    assert apply(state, 1.0, temperature=np.sqrt(4)) == 1
    with pytest.raises(ValueError, match="Pass it at each call"):
        apply(state, 1.0)


@pytest.mark.parametrize("kind", ["class", "instance", "module", "dict subclass"])
def test_namespace_attributes_are_static_values(kind):
    namespace = type("Config", (dict,) * (kind == "dict subclass"), {})
    namespace = types.ModuleType("config") if kind == "module" else namespace
    config = namespace() if kind in ("instance", "dict subclass") else namespace
    namespace.scale = 2.0

    def fn(_, x, config):
        return x * config.scale

    if kind != "dict subclass":  # an empty dict subclass has no leaves
        apply, state = lutjax.optimize(fn, {}, 1.0, kwargs={"config": config})
        namespace.scale = 4.0
        with pytest.raises(ValueError, match="has changed"):
            apply(state, 1.0, config=config)
    namespace.scale = np.ones(3)
    with pytest.raises(ValueError, match="holds arrays"):
        lutjax.optimize(fn, {}, 1.0, kwargs={"config": config})


@pytest.mark.parametrize(
    ("fn", "argument"),
    [
        (lambda _, x: jnp.pad(jnp.asarray(x), (isinstance(x, list) * 1, 0)), [1, 2, 3]),
        (lambda _, x: jnp.array(x, jnp.int32), [1_700_000_007, 1.0]),
    ],
)
def test_list_is_not_converted_if_result_would_change(fn, argument):
    apply, state = lutjax.optimize(fn, {}, argument)
    np.testing.assert_array_equal(apply(state, argument), jax.jit(fn)({}, argument))


def test_pytree_whose_constructor_requires_arrays(tmp_path):
    def fn(params, inputs):
        return ValidatedArray(params.array * inputs.array)

    wrapper = ValidatedArray(jnp.arange(3.0))
    lutjax.save(tmp_path / "model", *lutjax.optimize(fn, wrapper, wrapper))
    apply, state = lutjax.load(tmp_path / "model", fn, like=wrapper)
    assert apply(state, wrapper).array.tolist() == [0, 1, 4]


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class ValidatedArray:
    array: jax.Array

    def __post_init__(self):
        assert isinstance(self.array, jax.Array)


def test_nnx_mutation_is_allowed_if_returned_or_without_effect():
    rngs, x = nnx.Rngs(0), np.ones((2, 5, 3), "f")
    recurrent = nnx.RNN(nnx.LSTMCell(3, 4, rngs=rngs), rngs=rngs)
    apply, state = lutjax.optimize(recurrent, x)
    np.testing.assert_allclose(apply(state, x), recurrent(x), atol=1e-5)

    def advance(_, cache):
        cache["index"][...] += 1
        return cache

    apply, state = lutjax.optimize(advance, {}, {"index": nnx.Cache(jnp.zeros(()))})
    assert apply(state, {"index": nnx.Cache(jnp.ones(()))})["index"][...] == 2


def test_nnx_mutation_is_detected_with_keyword_named_args():
    with pytest.raises(ValueError, match="changes the NNX state"):
        lutjax.optimize(lambda _, rngs, args: rngs(), {}, nnx.Rngs(0), kwargs={"args": np.ones(2)})


def test_differentiating_only_tables_is_rejected():
    apply, state = lutjax.optimize(
        run_embedding_conv, make_embedding_conv_params(), draw_ids(2, 9), rules=FORCED_LOOKUP
    )
    tables = {key: table for key, table in state.items() if key.startswith("Lookup")}
    with pytest.raises(TypeError, match="cannot be differentiated"):
        jax.grad(lambda tables: apply(state | tables, draw_ids(2, 9)).sum())(tables)
