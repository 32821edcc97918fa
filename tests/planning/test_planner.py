"""Tests which layers are rewritten, and the report. No assertion depends on a real timing."""

import functools
import weakref

import jax
import jax.numpy as jnp
import pytest

import lutjax
from lutjax.methods.lookup.tables import TableSpec
from lutjax.ops.lookup.descriptions import LookupPoolOp
from lutjax.planning import candidates, measurement, planner
from lutjax.planning.evaluator import RewriteEvaluator
from tests.support.common import (
    FORCED_LOOKUP,
    TextCNN,
    assert_close,
    count_convolutions,
    count_products,
    draw_ids,
    draw_params,
    make_embedding_conv_params,
    run_embedding_conv,
)


def optimize_text_cnn(model=None, **options):
    model = model or TextCNN()
    params = draw_params(model, draw_ids(2, 9))
    options = {"rules": [lutjax.Lookup()]} | options
    apply, state = lutjax.optimize(model, params, draw_ids(2, 9), **options)
    assert_close(apply(state, draw_ids(2, 9)), model.apply(params, draw_ids(2, 9)))
    assert count_convolutions(apply, state, draw_ids(2, 9)) == 3 - sum(get_applied_flags(apply))
    return apply, state


def get_applied_flags(apply):
    return [entry.applied for entry in apply.report]


def count_table_bytes(state):
    tables = [table for name, table in state.items() if name.startswith("Lookup")]
    return sum(table.nbytes for table in jax.tree.leaves(tables))


def set_speedups(monkeypatch, **speedups):
    monkeypatch.setattr(RewriteEvaluator, "measure_speedups", lambda *_: speedups)


def forbid_call(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail(f"{name} was called"))


def test_default_rules_decide_by_measured_speedup():
    apply, _ = optimize_text_cnn(TextCNN(features=32))
    assert [entry.layer for entry in apply.report] == [f"params/Conv_{n}/kernel" for n in range(3)]
    for entry in apply.report:
        assert entry.speedup > 0 and entry.applied == (entry.speedup >= 1.15)


def test_speedup_above_threshold_is_applied(monkeypatch):
    set_speedups(monkeypatch, pooled=3.0, unpooled=3.1)
    apply, state = optimize_text_cnn()
    entry = apply.report[0]
    assert (entry.rule, entry.layer, entry.speedup) == ("Lookup", "params/Conv_0/kernel", 3.0)
    assert entry.applied and entry.error < 1e-5 and entry.details["form"] == "pooled"
    assert sum(entry.bytes for entry in apply.report) == count_table_bytes(state)


def test_speedup_below_threshold_is_rejected_and_table_dropped(monkeypatch):
    set_speedups(monkeypatch, pooled=1.05, unpooled=0.5)
    apply, state = optimize_text_cnn()
    assert get_applied_flags(apply) == [False] * 3 and count_table_bytes(state) == 0
    assert apply.report[0].reason.endswith("not clearly faster at the example's shape: it needs 2x")


def test_layer_with_few_features_requires_higher_speedup(monkeypatch):
    set_speedups(monkeypatch, pooled=1.6, unpooled=0.5)
    assert get_applied_flags(optimize_text_cnn(TextCNN(features=32))[0]) == [True] * 3
    assert get_applied_flags(optimize_text_cnn(TextCNN(features=8))[0]) == [False] * 3


def test_fastest_form_is_used_only_at_example_shape(monkeypatch):
    set_speedups(monkeypatch, pooled=2.0, unpooled=4.0)
    apply, state = optimize_text_cnn()
    forced, _ = optimize_text_cnn(rules=FORCED_LOOKUP)
    assert apply.report[0].details["form"] == "unpooled"
    for shape, is_same in [((2, 9), False), ((3, 9), True)]:
        programs = {jax.jit(f).lower(state, draw_ids(*shape)).as_text() for f in (apply, forced)}
        assert (len(programs) == 1) == is_same


def test_force_skips_timing(monkeypatch):
    forbid_call(monkeypatch, RewriteEvaluator, "measure_speedups")
    apply, _ = optimize_text_cnn(rules=FORCED_LOOKUP)
    assert [(entry.applied, entry.speedup) for entry in apply.report] == [(True, None)] * 3


def test_multi_process_job_decides_by_cost_model(monkeypatch):
    forbid_call(monkeypatch, RewriteEvaluator, "measure_speedups")
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    assert get_applied_flags(optimize_text_cnn(TextCNN(features=64))[0]) == [True] * 3
    assert get_applied_flags(optimize_text_cnn(TextCNN(features=4))[0]) == [False] * 3


@pytest.mark.parametrize("corrupt", [lambda w: w * 1.01, lambda w: w.at[1].set(jnp.inf)])
def test_inaccurate_rewrite_is_rejected(monkeypatch, corrupt):
    set_speedups(monkeypatch, pooled=3.0, unpooled=3.0)
    build = TableSpec.build
    monkeypatch.setattr(TableSpec, "build", lambda *a: jax.tree.map(corrupt, build(*a)))
    apply, _ = optimize_text_cnn()
    assert get_applied_flags(apply) == [False] * 3 and "disagrees" in apply.report[0].reason
    with pytest.raises(ValueError, match="disagrees"):
        optimize_text_cnn(rules=FORCED_LOOKUP)


def test_where_selects_layers_by_parameter_path():
    apply, _ = optimize_text_cnn(rules=[lutjax.Lookup(where="Conv_[02]", force=True)])
    assert get_applied_flags(apply) == [True, False, True] and "where=" in apply.report[1].reason
    assert (
        get_applied_flags(optimize_text_cnn(rules=[lutjax.Lookup(where="Embed", force=True)])[0])
        == [True] * 3
    )
    with pytest.raises(ValueError, match=r"matches no layer.*params/Conv_0/kernel"):
        optimize_text_cnn(rules=[lutjax.Lookup(where="Conv_9")])


def test_earlier_rule_has_priority():
    apply, state = optimize_text_cnn(
        rules=[lutjax.Lookup(where="Conv_1", force=True), *FORCED_LOOKUP]
    )
    assert [entry.applied for entry in apply.report] == [False, True, False, True, False, True]
    assert sum(entry.bytes for entry in apply.report if entry.applied) == count_table_bytes(state)


def test_empty_rules_give_empty_report():
    assert len(optimize_text_cnn(rules=[])[0].report) == 0


def test_force_raises_if_no_layer_is_rewritten():
    with pytest.raises(ValueError, match="applies to no layer"):
        lutjax.optimize(lambda p, x: p * x, 2.0, jnp.ones(3), rules=FORCED_LOOKUP)


def test_table_above_memory_limit_is_not_built(monkeypatch):
    forbid_call(monkeypatch, TableSpec, "build")
    apply, _ = optimize_text_cnn(memory_limit=1000)
    assert get_applied_flags(apply) == [False] * 3
    assert "raise memory_limit" in apply.report[0].reason and apply.report[0].bytes > 1000


def test_large_unprofitable_table_is_not_built(monkeypatch):
    forbid_call(monkeypatch, TableSpec, "build")
    pixels = jnp.zeros((2, 784), jnp.uint8)
    apply, _ = lutjax.optimize(lambda w, x: x / 255 @ w, jnp.ones((784, 64)), pixels)
    assert "only one multiply-add" in apply.report[0].reason


def test_memory_limit_applies_to_total_table_size():
    sizes = [entry.bytes for entry in optimize_text_cnn(rules=FORCED_LOOKUP)[0].report]
    apply, state = optimize_text_cnn(rules=FORCED_LOOKUP, memory_limit=sum(sizes) - 1)
    assert get_applied_flags(apply) == [False, True, True] and count_table_bytes(state) == sum(
        sizes[1:]
    )

    params = [make_embedding_conv_params(), make_embedding_conv_params()]
    options = {"rules": FORCED_LOOKUP, "memory_limit": sizes[0] * 1.5}
    apply, _ = lutjax.optimize(
        lambda p, t: run_embedding_conv(p[0], t) + run_embedding_conv(p[1], t),
        params,
        draw_ids(2, 9),
        **options,
    )
    assert get_applied_flags(apply) == [True, False]


def test_memory_limit_prioritizes_layer_with_largest_gain():
    def fn(params, short, long):
        return run_embedding_conv(params[0], short), run_embedding_conv(params[1], long)

    params = [make_embedding_conv_params(64), make_embedding_conv_params(64)]
    texts = draw_ids(2, 9), draw_ids(2, 90)
    for order in (1, -1):
        apply, _ = lutjax.optimize(
            fn, params, *texts[::order], rules=FORCED_LOOKUP, memory_limit=3000
        )
        assert get_applied_flags(apply) == [False, True][::order]


def test_memory_of_rejected_layer_is_reallocated(monkeypatch):
    speedups = iter([1.0, 5.0])
    monkeypatch.setattr(
        RewriteEvaluator, "measure_speedups", lambda *_: {"unpooled": next(speedups)}
    )
    params = [make_embedding_conv_params(64), make_embedding_conv_params(32)]
    apply, _ = lutjax.optimize(
        lambda p, t: [run_embedding_conv(layer_params, t) for layer_params in p],
        params,
        draw_ids(2, 9),
        rules=[lutjax.Lookup()],
        memory_limit=3000,
    )
    assert get_applied_flags(apply) == [False, True]


def test_earlier_layer_gets_table_if_later_table_exceeds_memory_limit():
    def fn(params, tokens):
        hidden = jnp.tanh(params["embedding"][tokens] @ params["kernel"][0])
        return hidden @ params["head"]

    params = make_embedding_conv_params() | {"head": jnp.ones((6, 500))}
    assert len(lutjax.optimize(fn, params, draw_ids(2, 9), rules=FORCED_LOOKUP)[0].report) == 1
    apply, state = lutjax.optimize(
        fn, params, draw_ids(2, 9), rules=FORCED_LOOKUP, memory_limit=5000
    )
    assert [(e.layer, e.applied) for e in apply.report] == [("kernel", True), ("head", False)]
    assert count_products(apply, state, draw_ids(30_000, 4)) == 1  # too large for a kernel's tail
    assert_close(apply(state, draw_ids(3, 4)), fn(params, draw_ids(3, 4)))


@pytest.mark.parametrize(("dtype", "epsilon"), [(jnp.bfloat16, 2**-8), ("float16", 2**-11)])
def test_16_bit_tables_halve_memory_within_rounding_error(dtype, epsilon):
    def fn(params, tokens):
        return [run_embedding_conv(params, tokens), run_embedding_conv(params, tokens).max(1)]

    params, tokens = make_embedding_conv_params(), draw_ids(4, 30)
    tokens[0, 0] = 99
    _, float32_state = lutjax.optimize(fn, params, tokens, rules=FORCED_LOOKUP)
    rules = [lutjax.Lookup(force=True, table_dtype=dtype)]
    apply, state = lutjax.optimize(fn, params, tokens, rules=rules)
    [entry] = apply.report
    assert entry.bytes == count_table_bytes(state) == count_table_bytes(float32_state) / 2
    assert epsilon / 20 < entry.error < 2 * epsilon
    assert_close(apply(state, tokens), fn(params, tokens), 2 * epsilon)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: optimize_text_cnn(memory_limit=-1), "number of bytes"),
        (lambda: optimize_text_cnn(memory_limit="1GB"), "number of bytes"),
        (lambda: optimize_text_cnn(rules=[lutjax.Lookup]), "must be instances"),
        (lambda: lutjax.Lookup(where="("), "not a regular expression"),
        (lambda: lutjax.Lookup(table_dtype=jnp.int8), "table_dtype must be"),
    ],
)
def test_invalid_options_raise_value_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_report_prints_layer_names_and_escapes_html():
    name = "<script>alert(1)</script>"
    apply, _ = lutjax.optimize(
        lambda p, t: run_embedding_conv(p[name], t),
        {name: make_embedding_conv_params()},
        draw_ids(2, 9),
        rules=FORCED_LOOKUP,
    )
    assert f"{name}/kernel" in str(apply.report)
    html = apply.report._repr_html_()
    assert "<table>" in html and "<script>" not in html and "&lt;script&gt;" in html


def corrupt_pooled_form(monkeypatch, corrupt):
    run_form = LookupPoolOp.run_form
    monkeypatch.setattr(LookupPoolOp, "run_form", lambda *a: list(map(corrupt, run_form(*a))))


@pytest.mark.parametrize("corrupt", [lambda y: y + 1, lambda y: y.missing_attribute])
def test_runner_up_replaces_a_failing_form_at_every_shape(monkeypatch, tmp_path, corrupt):
    set_speedups(monkeypatch, pooled=9.0, unpooled=3.0)
    corrupt_pooled_form(monkeypatch, corrupt)
    apply, state = optimize_text_cnn()
    assert (apply.report[0].details["form"], apply.report[0].speedup) == ("unpooled", 3.0)
    lutjax.save(tmp_path / "model", apply, state)
    expected = TextCNN().apply(draw_params(TextCNN(), draw_ids(2, 9)), draw_ids(3, 11))
    for function, arrays in [(apply, state), lutjax.load(tmp_path / "model", TextCNN())]:
        assert_close(function(arrays, draw_ids(3, 11)), expected)


def test_timing_omits_a_form_that_raises():
    speedups = measurement.measure_speedups(lambda: 0, {"raises": lambda: 1 / 0, "runs": lambda: 0})
    assert list(speedups) == ["runs"]


@pytest.mark.parametrize("limit_name", ["memory_limit", "batch size"])
def test_candidate_tables_exist_one_at_a_time(monkeypatch, limit_name):
    params, tokens = make_embedding_conv_params(), draw_ids(2, 9) % 4
    params["embedding"] = params["embedding"][:4]  # so few ids also have a table of n-grams
    references, live_counts = [], []
    make_function = planner.make_precompute_function

    def make_recording_function(*arguments):
        def precompute(weights):
            live_counts.append(sum(reference() is not None for reference in references))
            data = make_function(*arguments)(weights)
            references.append(weakref.ref(jax.tree.leaves(data)[0]))
            sizes.append(sum(leaf.nbytes for leaf in jax.tree.leaves(data)))
            return data

        return precompute

    monkeypatch.setattr(planner, "make_precompute_function", make_recording_function)
    optimize = functools.partial(
        lutjax.optimize, run_embedding_conv, params, tokens, rules=[lutjax.Lookup()]
    )
    sizes = []
    optimize()
    assert live_counts == [0, 1]  # small tables are timed together
    references.clear()
    live_counts.clear()
    if limit_name == "batch size":
        monkeypatch.setattr(candidates, "_MAX_BATCH_BYTES", 0)
    apply, state = optimize(memory_limit=sum(sizes) - (limit_name == "memory_limit"))
    assert len(live_counts) >= 2 and not any(live_counts)
    assert apply.report[0].speedup > 0
    assert_close(apply(state, tokens), run_embedding_conv(params, tokens))
