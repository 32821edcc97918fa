"""Decides whether a function is the model that a file was saved for."""

import warnings
from collections.abc import Sequence

import jax
from jax.tree_util import PyTreeDef

from lutjax.core.errors import describe_error
from lutjax.core.model import AbstractTree, Model
from lutjax.graph.nodes import Graph
from lutjax.methods.head.rule import PruneHead
from lutjax.planning.approximate import is_calibrated
from lutjax.storage import format1
from lutjax.storage.environment import get_environment, is_same_environment, use_environment
from lutjax.storage.probes import are_same_results, compute_sketches
from lutjax.storage.schema import SavedModel, compute_layer_ids, get_result_paths
from lutjax.storage.signature import Signature, compute_signature, describe_changes


class MismatchError(Exception):
    """The file does not match the arguments of `load`, which prefixes the message with its path."""


def make_model_error(difference: str) -> MismatchError:
    return MismatchError(
        f"was saved for a different model: {difference}. Pass the function or module that optimize "
        "was given, with the same settings and in inference mode."
    )


def trace_model(
    model: Model, weight_types: Sequence[jax.ShapeDtypeStruct], example: AbstractTree
) -> tuple[Graph, PyTreeDef]:
    """Like `model.trace_abstract`, but raises MismatchError on failure."""
    try:
        return model.trace_abstract(weight_types, example)
    except Exception as error:
        cause = f"this one fails on the saved weights and shapes ({type(error).__name__}: {error})"
        raise make_model_error(cause) from error


def check_signature(
    saved: SavedModel, model: Model, example_tree: PyTreeDef, graph: Graph, result_tree: PyTreeDef
) -> bool:
    """Raises if `model` is not the saved one. Returns whether `graph` is identical to its trace."""
    assert saved.signature
    signature = compute_signature(graph)
    is_identical = saved.signature.is_identical(signature)
    has_same_environment = is_same_environment(saved.environment, get_environment(graph))
    settings = jax.config.jax_enable_x64, jax.config.jax_default_matmul_precision
    # JAX warns of the 64-bit constants that the function closes over, if the file is of 32 bits.
    with use_environment(saved.environment), warnings.catch_warnings(action="ignore"):
        if settings != (jax.config.jax_enable_x64, jax.config.jax_default_matmul_precision):
            weight_types = [saved.weights[path].type for path in model.structure.paths]
            example = AbstractTree(saved.example_types, example_tree)
            graph, result_tree = trace_model(model, weight_types, example)
            signature = compute_signature(graph)
        if (paths := get_result_paths(graph, result_tree)) != saved.result_paths:
            raise make_model_error(f"its results are {paths}, not {saved.result_paths}")
        if difference := _find_difference(saved, graph, signature, has_same_environment):
            raise make_model_error(difference)
    return is_identical


def _find_difference(
    saved: SavedModel, graph: Graph, signature: Signature, has_same_environment: bool
) -> str | None:
    """Describes how a trace differs from the saved model, or returns None if it is that model.

    Other library versions may trace the same code to other operations. Outputs are then compared.

    Args:
        saved: the file's content.
        graph, signature: of the trace, made under the saved environment's settings.
        has_same_environment: whether the process matches that environment by default.
    """
    assert saved.signature
    if saved.signature.digest == signature.digest:
        return saved.signature.find_changed_constant(signature, has_same_environment)
    changes = describe_changes(saved.signature.operations, signature.operations)
    changes = changes or "it has the same operations, but other parameters, types or connections"
    if has_same_environment:
        return changes
    if constant := saved.signature.find_changed_constant(signature, has_same_environment):
        return constant
    if saved.sketches is None:
        return f"{changes}, and the file has no outputs to compare across environments"
    try:
        paths = (value.path for value in graph.inputs if value.path is not None)
        weights = [saved.weights[path].copy_to_device() for path in paths]
        sketches = compute_sketches(graph, weights, saved.sketches)
    except Exception as error:
        return f"it fails on synthetic inputs ({describe_error(error)})"
    if are_same_results(graph, saved.sketches, sketches):
        return None
    return f"its outputs on synthetic inputs differ, and {changes}"


def check_loose_signature(
    saved: SavedModel, signature: format1.LooseSignature, graph: Graph
) -> None:
    """Compares models as format 1 does. It can only warn that a calibration may be invalid."""
    if signature.digest == format1.compute_graph_digest(graph):
        return
    if difference := signature.find_difference(graph):
        raise make_model_error(difference)
    calibrated = [
        (rewrite, keys)
        for rewrite, keys in zip(saved.plan, signature.layer_keys, strict=True)
        if is_calibrated(rewrite.rule)
    ]
    if calibrated:
        warnings.warn(
            f"lutjax: the file was saved with {saved.environment}, which traced the model in other "
            "steps. Its layers are the same; the calibration holds if the rest is too.",
            stacklevel=5,
        )
    for rewrite, keys in calibrated:
        layer_ids = compute_layer_ids(rewrite.rule.find_matches(graph))
        actual_keys = [key for key, layer in layer_ids.items() if layer in rewrite.layers]
        if isinstance(rewrite.rule, PruneHead) and actual_keys and actual_keys != keys:
            raise make_model_error(
                f"PruneHead was calibrated for another layer over {min(rewrite.layers)}"
            )
