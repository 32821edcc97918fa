"""Runs benchmark suites, and writes a table and a plot for each."""

import argparse
import sys
from pathlib import Path

import jax


def main() -> None:
    # JAX reads this flag when its back end starts, which the imports below cause.
    jax.config.update("jax_cpu_enable_async_dispatch", "--sync" not in sys.argv)
    from benchmarks.harness import DEFAULT_ROUND_COUNT, compute_geometric_mean, measure_row
    from benchmarks.output import format_results, save_plot
    from benchmarks.suites import SUITES, SUITES_WITH_GEOMETRIC_MEAN

    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results")
    parser.add_argument(
        "--sync", action="store_true", help="disable JAX's asynchronous dispatch on CPU"
    )
    parser.add_argument("--rounds", type=int, default=DEFAULT_ROUND_COUNT)
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    for suite in options.suites:
        results = []
        for row in SUITES[suite]():
            results.append(result := measure_row(row, options.rounds))
            descriptions = result.setup_descriptions.items()
            setups = "; ".join(f"{name}: {text}" for name, text in descriptions if text)
            times = ", ".join(f"{name} {t * 1e3:.3g} ms" for name, t in result.seconds.items())
            print(f"{row.name}: {times} ({setups})", file=sys.stderr)
        if suite in SUITES_WITH_GEOMETRIC_MEAN:
            results.append(compute_geometric_mean(results))
        path = options.output / (f"{suite}-sync" if options.sync else suite)
        path.with_suffix(".md").write_text(f"{format_results(results)}\n")
        save_plot(results, path.with_suffix(".png"))
        print(f"\n{format_results(results)}\n")


main()
