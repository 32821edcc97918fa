"""The optimized function."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath, PyTreeDef
from jax.typing import ArrayLike

from lutjax.core.arguments import get_leaf_paths, stack_sequences
from lutjax.core.checksums import compute_checksums
from lutjax.core.errors import UsageError, describe_error
from lutjax.core.fallbacks import find_required_fallbacks
from lutjax.core.model import AbstractTree, Model, split_params
from lutjax.core.report import Report
from lutjax.graph.nodes import Graph
from lutjax.graph.replay import replay_graph
from lutjax.methods.head.rewrite_group import HeadRewriteGroup
from lutjax.ops.common.config import disable_runtime_checks, use_transparent_primitives
from lutjax.planning.approximate import check_concrete, is_calibrated
from lutjax.planning.compilation_cache import CompilationCache
from lutjax.planning.defects import check_precomputed
from lutjax.planning.plan import PlanEntry, build_replacements, make_precompute_function
from lutjax.planning.state import State, StateLayout, check_state
from lutjax.sharding.arrays import is_traced
from lutjax.storage.environment import get_environment, use_environment
from lutjax.storage.signature import Signature, compute_signature


class ModelChangedError(Exception):
    """A function differs from the one that was optimized. The message says how."""


class Apply:
    """`apply(state, *args, **kwargs)` returns what the original function returns.

    It is compiled for each input shape, and composes with `jax.jit` and the other transformations.

    Attributes:
        report: what was done to each layer, and why.
    """

    __name__ = "apply"

    def __init__(
        self,
        model: Model,
        graph: Graph,
        example: AbstractTree,
        plan: Sequence[PlanEntry],
        layout: StateLayout,
        report: Report,
        checksums: Mapping[str, str],
    ) -> None:
        """`graph` is the trace of `example`. `checksums` identify the weights of a calibration."""
        self.report = report
        self.model, self.graph, self.example = model, graph, example
        self.plan, self.layout, self._checksums = plan, layout, checksums
        self.environment, self.mesh = get_environment(graph), jax.sharding.get_abstract_mesh()
        compilation_cache = CompilationCache()
        self._precompute_functions = {
            entry.state_key: make_precompute_function(entry.rewrite_group, compilation_cache)
            for entry in plan
        }
        example_types = dict(zip(example.get_leaf_paths(), example.types, strict=True))
        self._array_paths = frozenset(example_types)
        # A NumPy scalar keyword is traced, whereas a Python number would have been bound.
        scalar_paths = (
            path
            for path, aval in example_types.items()
            if not aval.shape and isinstance(aval.dtype, np.dtype)
        )
        self._scalar_keywords = {p[1].key for p in scalar_paths if len(p) == 2 and p[0].idx == 1}
        self._compiled = jax.jit(self._run)

    def __call__(self, state: State, /, *args: Any, **kwargs: Any) -> Any:
        check_state(state)
        # Checked first, to avoid a tree traversal in the common case.
        if kwargs or any(isinstance(argument, list | tuple | dict) for argument in args):
            args, kwargs = self._convert_arguments(args, kwargs)
        return self._compiled(state, *args, **kwargs)

    def lower(self, state: State, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """Like `jax.jit(apply).lower`. Any array may be a `jax.ShapeDtypeStruct`.

        After `compile()` on the result, a call of `apply` at these shapes compiles nothing.
        """
        check_state(state)
        args, kwargs = self._convert_arguments(args, kwargs)
        return self._compiled.lower(state, *args, **kwargs)

    def __reduce__(self) -> NoReturn:
        raise UsageError(
            "apply cannot be pickled, because it holds traced and compiled programs. Write it with "
            "lutjax.save(path, apply, state), and call lutjax.load(path, fn) in the other process."
        )

    def __copy__(self) -> Self:
        return self  # immutable, as a jitted function is

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def masked(self, state: State, allowed: ArrayLike, /, *args: Any, **kwargs: Any) -> Any:
        """Calls the function for a caller that will keep only the logits that `allowed` marks.

        `PruneHead` selects the clusters that hold the largest of those logits. `allowed` is a
        boolean array that broadcasts to the head's logits, with the outputs on the last axis. The
        result itself is not masked.
        """
        check_state(state)
        output_counts = {
            entry.state_key: entry.rewrite_group.head.output_count
            for entry in self.plan
            if isinstance(entry.rewrite_group, HeadRewriteGroup)
        }
        mask = jnp.asarray(allowed)
        keys = [key for key, count in output_counts.items() if mask.shape[-1:] == (count,)]
        if output_counts and not keys:
            raise ValueError(
                f"allowed.shape={mask.shape} fits no pruned head: allowed.shape[-1] must equal the "
                f"output count of one of them, {sorted(set(output_counts.values()))}."
            )
        masked_heads = {key: state[key] | {"allowed": mask} for key in keys if key in state}
        return self(state | masked_heads, *args, **kwargs)

    @disable_runtime_checks()
    def prepare(self, params: Any) -> State:
        """Returns the state for other weights of the same model.

        With exact rules it is pure, and works under `jax.jit`, `jax.vmap` and `jax.grad`.

        Args:
            params: a pytree like the one given to `optimize`, an NNX module or its state, or a
                Keras model.

        Raises:
            ValueError: if `params` do not match the model, differ from the weights that a rule was
                calibrated for, or would make precomputed data inaccurate.
        """
        structure, weights = split_params(params, self.layout.weight_types)
        self.layout.check_weights(weights)
        if not self.model.has_structure(structure):
            raise ValueError(
                "These parameters have the right weights, but other settings: an attribute, mode, "
                "function or container differs from those given to optimize. Call optimize again. "
                "To take only the weights of an NNX module, pass nnx.state(module)."
            )
        # A Keras model's settings cannot be listed, so its trace stands for them.
        if structure.keras_model is not None:
            try:
                self.retrace_model(Model(self.model.function, structure, self.model.settings))
            except ModelChangedError as error:
                raise ValueError(
                    f"This Keras model has the right weights, but is another function: {error}. "
                    "Call optimize again."
                ) from None
        self.check_calibration(weights)
        precomputed = {
            entry.state_key: check_precomputed(
                entry, self._precompute_functions[entry.state_key](weights)
            )
            for entry in self.plan
        }
        # Derivatives flow through the weights. A tangent on precomputed data can then only come
        # from differentiating the state itself.
        precomputed = jax.tree.map(
            lambda x: jax.lax.stop_gradient(x) if is_traced(x) else x, precomputed
        )
        return self.layout.build_state(self.layout.pack_weights(weights), precomputed)

    def retrace_model(self, model: Model) -> tuple[Graph, PyTreeDef, Signature]:
        """Traces `model` as the example was traced. Also returns the result's treedef.

        Raises:
            ModelChangedError: if it is not the function that was optimized.
        """
        try:
            with use_environment(self.environment), jax.sharding.use_abstract_mesh(self.mesh):
                weight_types = list(self.layout.weight_types.values())
                graph, tree = model.trace_abstract(weight_types, self.example)
        except Exception as error:
            raise ModelChangedError(f"it fails with {describe_error(error)}") from error
        expected, actual = compute_signature(self.graph), compute_signature(graph)
        if not expected.is_identical(actual):
            change = expected.find_changed_constant(actual, True)
            raise ModelChangedError(change or "it traces differently")
        return graph, tree, actual

    def check_calibration(self, weights: Mapping[str, jax.Array | np.ndarray]) -> None:
        """Raises ValueError if a rule was calibrated for other values than `weights`."""
        if rule := next((entry.rule for entry in self.plan if is_calibrated(entry.rule)), None):
            check_concrete(weights, rule.name)
            actual = compute_checksums(weights)
            if changed := [p for p, expected in self._checksums.items() if actual[p] != expected]:
                raise ValueError(
                    f"{rule.name} was calibrated for other weights: {changed[0]} has changed, so "
                    "the accuracy that was measured may not hold. Call optimize again, with "
                    "calibration data."
                )

    def _convert_arguments(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return stack_sequences((args, self._remove_settings(kwargs)), self._array_paths, (list,))

    def _remove_settings(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Returns `kwargs` without the bound settings, after checking that they are unchanged."""
        settings = self.model.settings
        for name in kwargs.keys() & settings.keys():
            if not self.model.has_setting(name, kwargs[name]):
                self.model.check_settings()
                raise ValueError(
                    f"{name}={settings[name]!r} was bound by optimize. Omit it from this call, "
                    "or optimize again: with another value, or with an array to pass it each time."
                )
        return {name: value for name, value in kwargs.items() if name not in settings}

    def _run(self, state: State, /, *args: Any, **kwargs: Any) -> Any:
        if missing := sorted(self._scalar_keywords - kwargs.keys()):
            raise ValueError(
                f"{missing[0]}= was a NumPy or JAX scalar in optimize's kwargs, so it was not "
                "bound. Pass it at each call, or give optimize a Python number."
            )
        weights = self.layout.extract_weights(state)
        graph, result_tree, arguments = self._trace_call(weights, (args, kwargs))
        inputs = dict(zip(graph.inputs, jax.tree.leaves((weights, arguments)), strict=True))

        # In a separate `jit`, so that a failure leaves no effects in the caller's trace.
        @jax.jit(inline=True)
        def run_rewritten() -> list[jax.Array]:
            with use_transparent_primitives():
                return replay_graph(graph, inputs, build_replacements(self.plan, graph, state))

        try:
            return result_tree.unflatten(run_rewritten())
        except (UsageError, Warning):
            raise
        except Exception as error:
            outputs = replay_graph(graph, inputs, ())
            warnings.warn(
                "lutjax: the function runs as the original for these arguments, because its "
                f"rewrites cannot be traced ({describe_error(error)}).",
                stacklevel=2,
            )
            return result_tree.unflatten(outputs)

    def _trace_call(
        self, weights: Sequence[jax.Array], arguments: Any
    ) -> tuple[Graph, PyTreeDef, Any]:
        """Returns the graph, the result's treedef, and the arguments as they were traced.

        A tuple in the position of an example array is stacked only if tracing fails otherwise.
        """

        def trace_stacked(paths: frozenset[KeyPath]) -> tuple[Graph, PyTreeDef, Any]:
            stacked = stack_sequences(arguments, paths) if paths else arguments
            return *self.model.trace(weights, *stacked), stacked

        paths = self._array_paths - get_leaf_paths(arguments)
        return find_required_fallbacks(sorted(paths, key=str), trace_stacked)
