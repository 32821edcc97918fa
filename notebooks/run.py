"""Executes the notebooks, two at a time, and fails if a cell fails or a notebook shows no plot.

Without `--install` the install cells are skipped, so install the `notebook` extra first.
"""

import argparse
import asyncio
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError
from traitlets.config import Config

NOTEBOOK_DIRECTORY = Path(__file__).resolve().parent
MAX_CONCURRENCY, CELL_TIMEOUT_SECONDS = 2, 900


def count_plots(notebook: nbformat.NotebookNode) -> int:
    """Counts the PNG outputs, including those that a lutjax report embeds in its HTML."""
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    return sum(
        "image/png" in data or "data:image/png" in data.get("text/html", "")
        for data in (output.get("data", {}) for output in outputs)
    )


async def execute_notebook(
    notebook: nbformat.NotebookNode, working_directory: Path, installs: bool
) -> str | None:
    """Executes `notebook` in place. Returns an error message, or None if it succeeds."""
    with tempfile.TemporaryDirectory() as socket_directory:
        # Over TCP, kernels warn about the missing encryption, and can race for a port.
        ipc_options = {"transport": "ipc", "ip": f"{socket_directory}/kernel"}
        client = NotebookClient(
            notebook,
            config=Config({"KernelManager": ipc_options if os.name == "posix" else {}}),
            timeout=CELL_TIMEOUT_SECONDS,
            skip_cells_with_tag="" if installs else "install",
            resources={"metadata": {"path": working_directory}},
        )
        try:
            await client.async_execute()
        except (CellExecutionError, CellTimeoutError, DeadKernelError) as error:
            return f"{type(error).__name__}: {error}"
    return None if count_plots(notebook) else "no cell output contains a plot"


async def check_notebook(
    path: Path, output_directory: Path | None, installs: bool, semaphore: asyncio.Semaphore
) -> bool:
    """Executes the notebook at `path`, prints its status, and returns whether it passed."""
    notebook = nbformat.read(path, as_version=4)
    async with semaphore:
        start = time.perf_counter()
        error = await execute_notebook(notebook, path.parent, installs)
    if output_directory:
        output_directory.mkdir(parents=True, exist_ok=True)
        nbformat.write(notebook, output_directory / path.name)
    status = f"FAILED, {error}" if error else f"passed, plots: {count_plots(notebook)}"
    print(f"{path.name} ({time.perf_counter() - start:.0f} s): {status}", flush=True)
    return error is None


async def check_notebooks(
    paths: Sequence[Path], output_directory: Path | None, installs: bool
) -> bool:
    semaphore = asyncio.Semaphore(1 if installs else MAX_CONCURRENCY)
    checks = (check_notebook(path, output_directory, installs, semaphore) for path in paths)
    return all(await asyncio.gather(*checks))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, help="default: all notebooks")
    parser.add_argument(
        "--full", action="store_true", help="run at full size; pass one notebook for valid timings"
    )
    parser.add_argument("--output", type=Path, help="a directory for the executed notebooks")
    parser.add_argument("--install", action="store_true", help="also run the install cells")
    options = parser.parse_args()
    paths = options.notebooks or sorted(NOTEBOOK_DIRECTORY.glob("*.ipynb"))
    if missing_paths := [str(path) for path in paths if not path.is_file()]:
        parser.error(f"no such notebook: {', '.join(missing_paths)}")
    os.environ["LUTJAX_SMALL"] = "0" if options.full else "1"
    os.environ.pop("MPLBACKEND", None)  # only the default inline backend puts plots in the outputs
    sys.exit(0 if asyncio.run(check_notebooks(paths, options.output, options.install)) else 1)


if __name__ == "__main__":
    main()
