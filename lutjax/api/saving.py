"""Writes an optimized function to one file. docs/files.md gives the format."""

import contextlib
import dataclasses
import functools
import os
from pathlib import Path

import jax
from jax.tree_util import PyTreeDef

from lutjax.api.apply import Apply, ModelChangedError
from lutjax.graph.nodes import Graph
from lutjax.ops.common.config import disable_runtime_checks
from lutjax.planning.state import State, check_state
from lutjax.sharding.arrays import copy_to_host
from lutjax.storage import schema, tables
from lutjax.storage.atomic import check_regular_file
from lutjax.storage.environment import use_environment
from lutjax.storage.file import make_depth_error, write_file
from lutjax.storage.probes import compute_sketches
from lutjax.storage.schema import SavedModel, SavedRewrite, StoredArray
from lutjax.storage.signature import Signature
from lutjax.storage.values import MissingValueError, decode_setting, encode_setting


@disable_runtime_checks()
def save(path: str | os.PathLike[str], apply: Apply, state: State) -> None:
    """Writes the weights, precomputed data, plan and report to one safetensors file.

    It runs the original function on a few synthetic inputs, without its effects, so that `load`
    can recognize it under another JAX. The file holds no code, and none of the example or the
    calibration data. If saving fails, a file that was already at `path` stays as it was.

    Args:
        path: the file's name, to which nothing is added.
        apply: from `optimize` or `load`.
        state: its state, or one from `apply.prepare`.

    Raises:
        ValueError: if `load` could not open the file.
    """
    if not isinstance(apply, Apply):
        raise ValueError(
            "save takes (path, apply, state), with the apply that optimize returned and no jit "
            f"around it; got a {type(apply).__name__} for apply."
        )
    check_state(state)
    apply.layout.check_compatible(state)
    check_regular_file(path := Path(path))
    try:
        with use_environment(apply.environment):
            description, arrays = schema.encode_model(_build_saved_model(apply, state))
    except RecursionError:
        raise make_depth_error(path) from None
    try:
        decode_setting(schema.decode_model(description, arrays).example_tree)
    except (MissingValueError, ValueError) as error:
        cause = f"it needs {error}" if isinstance(error, MissingValueError) else error
        raise ValueError(
            f"The file could not be loaded: {cause}. Use the built-in rules, and in the example, "
            "containers that are defined at the top of a module."
        ) from None
    write_file(path, description, arrays)


def _build_saved_model(apply: Apply, state: State) -> SavedModel:
    structure, layout = apply.model.structure, apply.layout
    host_state = jax.tree.map(copy_to_host, state)
    weights = layout.unpack_weights(host_state["weights"])
    apply.check_calibration(weights)
    graph, result_tree, signature = _retrace_model(apply)
    sketches = None
    # Without them, `load` accepts only an identical trace.
    with contextlib.suppress(Exception):
        # Packed weights are split on the host, which spares XLA a kernel for each.
        sources = zip(layout.groups, host_state["weights"], state["weights"], strict=True)
        packed = [on_host if len(group) > 1 else array for group, on_host, array in sources]
        graph_weights = layout.extract_weights(state | {"weights": packed})
        sketches = compute_sketches(graph, graph_weights)
    get_layer_ids = functools.cache(
        lambda rule: schema.compute_layer_ids(rule.find_matches(apply.graph))
    )
    plan = []
    for entry in apply.plan:
        data, types = (
            tables.flatten_precomputed(entry.rule, source.get(entry.state_key, ()))
            for source in (host_state, state)
        )
        arrays = {name: StoredArray(data[name], types[name]) for name in data}
        layers = [get_layer_ids(entry.rule)[key] for key in entry.layer_names]
        rule, config = entry.rule, entry.rewrite_group.config
        forms = entry.form, entry.verified_forms
        plan.append(SavedRewrite(rule, layers, *forms, config, rule.layout_key, arrays))
    # A mask reveals the user's calibration data.
    entries = [
        dataclasses.replace(e, details={k: v for k, v in e.details.items() if k != "mask"})
        for e in apply.report
    ]
    return SavedModel(
        environment=apply.environment,
        signature=signature,
        result_paths=schema.get_result_paths(graph, result_tree),
        sketches=sketches,
        params=None
        if structure.graphdef or structure.keras_model is not None
        else encode_setting((structure.tree, dict(structure.static_leaves))),
        weights={path: StoredArray(weights[path], t) for path, t in layout.weight_types.items()},
        weight_groups=layout.groups,
        kwargs={name: encode_setting(value) for name, value in apply.model.settings.items()},
        example_tree=encode_setting(apply.example.tree),
        example_types=apply.example.types,
        plan=plan,
        report=dataclasses.replace(apply.report, entries=entries),
    )


def _retrace_model(apply: Apply) -> tuple[Graph, PyTreeDef, Signature]:
    """Traces the function as `load` will, which shows whether it has changed since `optimize`."""
    apply.model.check_settings()
    try:
        return apply.retrace_model(apply.model)
    except ModelChangedError as error:
        raise ValueError(
            f"The function has changed since it was optimized: {error}. An array or a variable "
            "that it closes over may have been modified. Restore it, or call optimize again."
        ) from None
