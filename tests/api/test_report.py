"""The timing of the whole function, and the printed report. All decisive timings are stubs."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

import lutjax
from lutjax.core.report import Entry, Report
from lutjax.ops.lookup.descriptions import LookupConvOp
from lutjax.planning import measurement
from tests.support.common import (
    FORCED_LOOKUP,
    assert_close,
    conv1d,
    count_convolutions,
    draw_ids,
    make_embedding_conv_params,
    run_embedding_conv,
)
from tests.support.compilation import count_compilations

pytestmark = pytest.mark.whole_timing
TOKENS = draw_ids(2, 9)


def set_timings(monkeypatch, *whole_speedups):
    """Gives each layer 1 ms and a speedup of 9, and the whole function 4 ms."""
    pending = list(whole_speedups)

    def measure_speedups(original, forms):
        for function in (original, *forms.values()):
            jax.block_until_ready(function())
        if "apply" in forms:
            return measurement.Speedups({"apply": pending.pop(0)}, 0.004)
        return measurement.Speedups(dict.fromkeys(forms, 9.0), 0.001)

    monkeypatch.setattr(measurement, "measure_speedups", measure_speedups)


def optimize_model(fn=run_embedding_conv, rules=None):
    params = make_embedding_conv_params()
    return lutjax.optimize(fn, params, TOKENS, rules=rules or [lutjax.Lookup()])


def reload_model(directory, apply, state):
    lutjax.save(directory / "model", apply, state)
    return lutjax.load(directory / "model", run_embedding_conv)


def test_first_line_gives_whole_speedup_and_memory(monkeypatch, tmp_path):
    set_timings(monkeypatch, 1.25)
    apply, state = optimize_model()
    table_bytes = sum(x.nbytes for x in jax.tree.leaves(state[apply.plan[0].state_key]))
    for report in (apply.report, reload_model(tmp_path, apply, state)[0].report):
        assert (report.speedup, report.seconds, report.bytes) == (1.25, 0.004, table_bytes)
        lines = str(report).splitlines()
        assert re.fullmatch(r"1.25x as fast .*4 ms to 3.2 ms.* kB of memory added.", lines[0])
        assert re.fullmatch(r" +25.0% +9.00x .* kernel", lines[-1])


def test_real_timing_fills_report_and_compiles_for_first_call():
    apply, state = optimize_model()
    assert apply.report.speedup > 0 and apply.report.seconds > 0 and apply.report[0].seconds > 0
    assert count_compilations(lambda: apply(state, TOKENS)) == 0


def test_original_runs_if_whole_is_no_faster(monkeypatch, tmp_path):
    set_timings(monkeypatch, 0.8, 0.9)
    optimized = optimize_model()
    assert count_compilations(lambda: optimized[0](optimized[1], TOKENS)) == 0
    for apply, state in (optimized, reload_model(tmp_path, *optimized)):
        [entry] = apply.report
        assert (apply.report.speedup, apply.report.bytes, entry.applied) == (1, 0, False)
        assert "no faster with the rewrites (0.90x)" in entry.reason
        assert "the original runs" in str(apply.report).splitlines()[0]
        assert count_convolutions(apply, state, TOKENS) == 1
        assert not any(key.startswith("Lookup") for key in state)
        assert_close(apply(state, TOKENS), run_embedding_conv(make_embedding_conv_params(), TOKENS))


def test_one_slow_timing_does_not_drop_the_plan(monkeypatch):
    set_timings(monkeypatch, 0.8, 1.5)
    report = optimize_model()[0].report
    assert report.speedup == 1.5 and report[0].applied


def test_forced_rule_stays_if_whole_is_slower(monkeypatch):
    def fn(params, tokens):
        return [run_embedding_conv(params[name], tokens) for name in params]

    set_timings(monkeypatch, 0.5, 0.5)
    params = {"forced": make_embedding_conv_params(), "timed": make_embedding_conv_params()}
    rules = [lutjax.Lookup(where="forced", force=True), lutjax.Lookup(where="timed")]
    apply, state = lutjax.optimize(fn, params, TOKENS, rules=rules)
    assert apply.report.speedup == 0.5 and count_convolutions(apply, state, TOKENS) == 0


@pytest.mark.parametrize("process_count, rules", [(1, FORCED_LOOKUP), (2, [lutjax.Lookup()])])
def test_speedup_is_none_if_nothing_is_timed(monkeypatch, process_count, rules):
    monkeypatch.delattr(measurement, "measure_speedups")
    monkeypatch.setattr(jax, "process_count", lambda: process_count)
    params = make_embedding_conv_params(64)
    report = lutjax.optimize(run_embedding_conv, params, TOKENS, rules=rules)[0].report
    assert report.speedup is None and report[0].applied and "not timed" in str(report)


def test_whole_timing_runs_no_effects(monkeypatch):
    calls = []

    def fn(params, tokens):
        io_callback(calls.append, None, tokens, ordered=True)
        return run_embedding_conv(params, tokens)

    set_timings(monkeypatch, 2.0)
    apply, state = optimize_model(fn)
    jax.effects_barrier()
    assert apply.report.speedup == 2 and not calls
    apply(state, TOKENS)
    jax.effects_barrier()
    assert len(calls) == 1


def test_original_runs_if_whole_fails_to_compile(monkeypatch):
    def measure_speedups(original, forms):
        if "apply" in forms:
            monkeypatch.setattr(LookupConvOp, "run_form", lambda *_: 1 / 0)
            forms["apply"]()
        return dict.fromkeys(forms, 9.0)

    monkeypatch.setattr(measurement, "measure_speedups", measure_speedups)
    apply, state = optimize_model()
    assert "fails with the rewrites (ZeroDivisionError" in apply.report[0].reason
    assert count_convolutions(apply, state, TOKENS) == 1


def test_layers_in_one_table_are_all_named():
    def fn(params, tokens):
        return jnp.tanh(params["embedding"][tokens] @ params["first"]) @ params["second"]

    params = make_embedding_conv_params() | {"first": np.ones((8, 4)), "second": np.ones((4, 4))}
    [entry] = lutjax.optimize(fn, params, TOKENS, rules=FORCED_LOOKUP)[0].report
    assert entry.layer == "second" and "the table includes first" in entry.reason


def test_reason_locates_a_jitted_jax_function_in_user_code():
    def fn(params, tokens):
        return jnp.cumsum(params["embedding"][tokens], axis=1) @ params["kernel"][0]

    line = fn.__code__.co_firstlineno + 1
    assert f"`cumsum` at test_report.py:{line}" in optimize_model(fn)[0].report[0].reason


def make_entries(count, get_reason):
    return tuple(
        Entry(
            "SplitStrides", f"{'block/' * 20}{i}", i % 2 == 0, get_reason(i), 2 + i, 10**7, 0, {}, i
        )
        for i in range(1, count + 1)
    )


@pytest.mark.parametrize(
    "get_reason",
    [lambda i: "one reason", lambda i: f"reason {i % 5}", lambda i: f"{i} words " * 99],
)
def test_long_report_fits_a_terminal_with_slowest_layer_first(get_reason):
    report = Report(make_entries(300, get_reason), 123.4, 1234.5)
    lines = str(report).splitlines()
    assert len(lines) <= 40 and max(map(len, lines)) <= 80
    assert next(line for line in lines if "%" in line).endswith("block/300")
    assert [entry.seconds for entry in report] == list(range(1, 301))
    # Each layer is in a row, or is counted at the end.
    counts = [
        int(n or 0) + 1 for n in re.findall(r"(?m)block/\d+(?: and (\d+) more)?$", str(report))
    ]
    omitted = re.match(r"(\d+) more entries", lines[-1])
    assert sum(counts) + int(omitted[1] if omitted else 0) == 300


def test_equal_layers_and_reasons_are_grouped():
    entries = [Entry("Lookup", f"conv{i}", False, "too slow", 1.149, seconds=1) for i in range(38)]
    text = str(Report(tuple(entries), 1.0, 76))
    assert text.count("too slow") == 1 and re.search(r"50.0% +1.14x +conv0 and 37 more", text)


def test_split_strides_groups_reasons_of_different_shapes():
    def convolve_twice(kernel, x):
        return conv1d(conv1d(x, kernel), kernel)

    split = lutjax.split_strides(jax.grad(lambda *args: convolve_twice(*args).sum()), force=True)
    split(jnp.ones((3, 4, 4)), jnp.ones((1, 9, 4)))
    text = str(split.report)
    assert len(split.report) > 1 and text.count("forced") == 1 and "of 1 x 9 x 4" in text


def test_empty_report_fits_a_terminal():
    assert max(map(len, str(Report(())).splitlines())) <= 80


def test_html_escapes_names_and_reasons():
    page = Report((Entry("Lookup", "<i>a", False, "<u>: <s>"),))._repr_html_()
    assert (
        not re.search("<[ius]>", page) and "&lt;i&gt;a" in page and "&lt;u&gt;: &lt;s&gt;" in page
    )
