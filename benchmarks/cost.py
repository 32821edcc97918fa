"""Measures the time and memory of optimize, prepare, compile, save and load at several sizes.

Each measurement runs in a new process. Linux only.
"""

import argparse
import concurrent.futures
import gc
import hashlib
import multiprocessing
import re
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax
from tabulate import tabulate

import lutjax
from benchmarks.scalable import WORKLOADS, Workload
from lutjax.api.apply import Apply
from lutjax.planning.state import State


def _read_peak_rss_megabytes() -> float:
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def _time_call[T](function: Callable[..., T], *arguments: object) -> tuple[T, str]:
    """Returns the result of the call, and its duration in seconds as text."""
    start = time.perf_counter()
    result = jax.block_until_ready(function(*arguments))
    return result, f"{time.perf_counter() - start:.2f}"


def _measure_optimization(name: str, path: Path, has_calls: bool) -> dict[str, str]:
    """Optimizes the workload `name`, saves it to `path`, and returns the cost of each step."""
    workload = WORKLOADS[name]()
    params, example = workload.params, workload.inputs[0]
    new_shape = jax.ShapeDtypeStruct((2 * len(example), *example.shape[1:]), example.dtype)
    jax.jit(workload.fn).lower(params, example).compile()  # starts XLA's compiler
    _, jax_compile_time = _time_call(
        lambda: jax.jit(workload.fn).lower(params, new_shape).compile()
    )
    time.sleep(1)  # lets JAX release the NumPy copies of the weights
    gc.collect()
    # Resets the peak RSS to the current RSS. Creating the weights peaks higher than `optimize`.
    Path("/proc/self/clear_refs").write_text("5")
    initial_megabytes = _read_peak_rss_megabytes()
    (apply, state), optimize_time = _time_call(workload.optimize)
    added_megabytes = _read_peak_rss_megabytes() - initial_megabytes
    row = {
        "work": name,
        "weights, MB": f"{sum(leaf.nbytes for leaf in jax.tree.leaves(params)) / 1e6:.0f}",
        "tables, MB": f"{sum(entry.bytes for entry in apply.report if entry.applied) / 1e6:.0f}",
        "added peak, MB": f"{added_megabytes:.0f}",
        "optimize": optimize_time,
        "first prepare": _time_call(apply.prepare, params)[1],
        "new shape": _time_call(lambda: apply.lower(state, new_shape).compile())[1],
        "JAX's compile": jax_compile_time,
        "save": _time_call(lutjax.save, path, apply, state)[1],
    }
    return row | (_measure_calls(name, workload, apply, state) if has_calls else {})


def _measure_calls(name: str, workload: Workload, apply: Apply, state: State) -> dict[str, str]:
    """Returns the speedup over JAX through each interface."""
    from benchmarks.harness import measure_row
    from benchmarks.interfaces import generate_workload_rows

    columns = dict[str, str]()
    for row in generate_workload_rows(name, workload, apply, state):
        seconds, mode = dict(measure_row(row, round_count=3).seconds), row.name.split()[-1]
        jax_seconds = seconds.pop("JAX")
        columns |= {"JAX, ms": f"{jax_seconds * 1e3:.3g}"} if mode == "call" else {}
        for label, duration in seconds.items():
            columns[label.replace("lutjax", mode)] = f"{jax_seconds / duration:.3g}x"
    return columns


def _measure_loading(name: str, path: Path) -> dict[str, str]:
    """Returns the time to load `path`, and that of the steps that any loader would need."""
    workload = WORKLOADS[name]()

    def run_baseline() -> None:
        hashlib.sha256(path.read_bytes())
        jax.make_jaxpr(workload.fn)(workload.params, workload.inputs[0])

    jax.clear_caches()
    load_time = _time_call(lutjax.load, path, workload.fn)[1]
    jax.clear_caches()
    return {"load": load_time, "read, hash, trace": _time_call(run_baseline)[1]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.cost", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="selects workloads by name")
    parser.add_argument("--calls", action="store_true", help="also time each way to call `apply`")
    options = parser.parse_args()
    spawn_context, rows = multiprocessing.get_context("spawn"), []
    with (
        concurrent.futures.ProcessPoolExecutor(1, spawn_context, max_tasks_per_child=1) as pool,
        tempfile.TemporaryDirectory() as directory,
    ):
        for name in filter(re.compile(options.pattern).search, WORKLOADS):
            optimization = pool.submit(
                _measure_optimization, name, Path(directory, "model"), options.calls
            )
            loading = pool.submit(_measure_loading, name, Path(directory, "model"))
            rows.append(optimization.result() | loading.result())
            print(rows[-1], file=sys.stderr)
    print(f"Times are in seconds.\n\n{tabulate(rows, 'keys', 'github', disable_numparse=True)}")
