"""The progress line, and Ctrl-C."""

import contextlib
import gc
import io
import signal
import sys
import threading

import pytest

import lutjax
from lutjax.core import progress
from lutjax.planning.evaluator import RewriteEvaluator
from tests.support.common import (
    assert_close,
    draw_ids,
    make_embedding_conv_params,
    run_embedding_conv,
)

_TIMEOUT_SECONDS = 30


class Stream(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.is_terminal, self.has_layer_count = is_terminal, threading.Event()

    def isatty(self):
        return self.is_terminal

    def write(self, text):
        if "Lookup, layer 0/1" in text:
            self.has_layer_count.set()
        return super().write(text)


class NotebookStream(Stream):
    __module__ = "ipykernel.iostream"


def optimize_layer():
    return lutjax.optimize(run_embedding_conv, make_embedding_conv_params(), draw_ids(2, 9))


def run_before_timing(monkeypatch, function):
    measure_speedups = RewriteEvaluator.measure_speedups
    monkeypatch.setattr(
        RewriteEvaluator, "measure_speedups", lambda *a: (function(), measure_speedups(*a))[1]
    )


def list_lutjax_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("lutjax")]


@pytest.fixture(autouse=True)
def short_delays(monkeypatch):
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    monkeypatch.setattr(progress, "_REFRESH_SECONDS", 0.01)


@pytest.mark.parametrize("stream", [Stream(True), NotebookStream(False)])
def test_progress_is_drawn_while_the_caller_is_blocked_and_then_erased(stream, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream)
    run_before_timing(monkeypatch, lambda: stream.has_layer_count.wait(_TIMEOUT_SECONDS))
    optimize_layer()
    assert stream.has_layer_count.is_set() and not list_lutjax_threads()
    assert not stream.getvalue().split("\r")[-2].strip()


def test_progress_is_silent_in_a_log(monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := Stream(False))
    optimize_layer()
    assert not stream.getvalue()


def interrupt():
    signal.raise_signal(signal.SIGINT)


def interrupt_in_finalizer():
    with contextlib.suppress(KeyboardInterrupt):
        interrupt()


def interrupt_in_callback():
    interrupt_in_finalizer()
    raise RuntimeError("CpuCallback error: KeyboardInterrupt")


@pytest.mark.parametrize("function", [interrupt, interrupt_in_finalizer, interrupt_in_callback])
def test_interrupt_stops_optimize_and_leaves_no_state(function, monkeypatch):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(sys, "stderr", Stream(True))
            run_before_timing(patch, function)
            optimize_layer()
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, handler)
    assert not list_lutjax_threads() and gc.get_freeze_count() < 1000
    apply, state = optimize_layer()
    expected = run_embedding_conv(make_embedding_conv_params(), draw_ids(2, 9))
    assert_close(apply(state, draw_ids(2, 9)), expected)


def test_first_call_of_split_strides_shows_progress(monkeypatch):
    monkeypatch.setattr(sys, "stderr", Stream(is_terminal=True))
    thread_counts = []
    step = lutjax.split_strides(lambda x: (thread_counts.append(len(list_lutjax_threads())), x)[1])
    step(draw_ids(2))
    step(draw_ids(3))
    assert thread_counts == [1, 0] and not list_lutjax_threads()
