"""A cache of jitted functions, keyed by jaxpr."""

import concurrent.futures
import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from lutjax.graph import jaxprs
from lutjax.graph.fingerprint import compute_fingerprint
from lutjax.graph.host import can_run_on_host, run_on_host
from lutjax.graph.nodes import Graph
from lutjax.ops.common.config import disable_runtime_checks


class Program(NamedTuple):
    """A trace, and the jitted function from the leaves of its arguments to those of its result."""

    graph: Graph
    run: Any

    @contextlib.contextmanager
    def compile_in_background(self, arguments: Sequence[jax.Array]) -> Iterator[None]:
        """Fills JAX's cache for `run(*arguments)`, and waits for that at the end of the block."""
        with concurrent.futures.ThreadPoolExecutor(1, "lutjax compilation") as pool:
            pool.submit(disable_runtime_checks()(self.run.lower(*arguments).compile))
            yield


class CompilationCache:
    """Compiles equal jaxprs once. Deep models repeat layers, and compilation dominates planning."""

    def __init__(self) -> None:
        self._programs: dict[Hashable, Program] = {}

    def get_program(self, jaxpr: jaxprs.Jaxpr) -> Program:
        graph = Graph(jaxpr)
        # The text omits the constants, and the fingerprint omits some of the shapes.
        key = str(jaxpr), compute_fingerprint(graph.outputs, graph.inputs)
        program = Program(graph, jax.jit(jaxprs.jaxpr_as_function(jaxpr)))
        return self._programs.setdefault(key, program)

    def jit(self, function: Callable[..., Any], prefers_host: bool = False) -> Callable[..., Any]:
        """Like `jax.jit`, but functions that trace to the same jaxpr use one executable.

        Args:
            function: takes and returns pytrees of arrays.
            prefers_host: whether to run it with NumPy if possible, because it is seldom called.
        """
        traces: dict[Hashable, tuple[Graph, Callable[[], Program], Any]] = {}

        def run_cached(*arguments: Any) -> Any:
            leaves, tree = jax.tree.flatten(arguments)
            if (signature := (tree, *map(jax.typeof, leaves))) not in traces:
                jaxpr, result_tree = jaxprs.trace_function(function, *arguments)
                lazy_program = functools.cache(functools.partial(self.get_program, jaxpr))
                traces[signature] = Graph(jaxpr), lazy_program, result_tree
            graph, get_program, result_tree = traces[signature]
            if prefers_host and can_run_on_host(graph, leaves):
                return result_tree.unflatten(run_on_host(graph, leaves))
            return result_tree.unflatten(get_program().run(*leaves))

        return run_cached
