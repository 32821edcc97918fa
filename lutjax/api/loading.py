"""Reads an optimized function from a file of any format version."""

import functools
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lutjax._version import __version__
from lutjax.api.apply import Apply
from lutjax.core.arguments import split_keywords
from lutjax.core.checksums import compute_checksums
from lutjax.core.errors import describe_error
from lutjax.core.flax_modules import unwrap_callable
from lutjax.core.model import AbstractTree, Model, ParamsStructure, split_abstract_params
from lutjax.core.report import Report
from lutjax.ops.common.config import disable_runtime_checks
from lutjax.planning.approximate import ApproximateRule, FittedRewriteGroup, is_calibrated
from lutjax.planning.compilation_cache import CompilationCache
from lutjax.planning.defects import find_defect
from lutjax.planning.plan import PlanEntry, make_precompute_function
from lutjax.planning.rules import Match
from lutjax.planning.state import State, StateLayout, find_mismatch
from lutjax.storage import comparison, format1, schema, tables
from lutjax.storage.comparison import MismatchError, make_model_error
from lutjax.storage.file import make_corruption_error, read_file
from lutjax.storage.schema import SavedModel, SavedRewrite, StoredArray
from lutjax.storage.values import MissingValueError, decode_setting


@disable_runtime_checks()
def load(
    path: str | os.PathLike[str],
    fn: Any,
    *,
    like: Any = None,
    kwargs: Mapping[str, Any] | None = None,
) -> tuple[Apply, State]:
    """Reads what `save` wrote, and checks that `fn` is its model. It times and calibrates nothing.

    Args:
        path: the file.
        fn: what `optimize` was given. An NNX module may be abstract, from `nnx.eval_shape`. A
            Keras model must be built.
        like: parameters like those given to `optimize`, which may be abstract. They are needed only
            if those held functions or other objects, as an Equinox module may.
        kwargs: those of the keywords given to `optimize` that a file cannot hold, such as
            functions.

    Returns:
        `apply` and `state`, with the file's weights.

    Raises:
        ValueError: if the file is corrupted, is not a lutjax file, has a newer format, or was
            saved for another model.
    """
    function, module = unwrap_callable(fn)
    version, description, arrays, checksums = read_file(path := Path(path))
    try:
        loose_signature = None
        if version == 1:
            description, arrays, loose_signature = format1.migrate_content(description, arrays)
        saved = schema.decode_model(description, arrays)
        if not (saved.signature or loose_signature):
            raise KeyError("signature")
    except Exception as error:
        cause = f"its description is malformed: {describe_error(error)}"
        raise make_corruption_error(path, cause) from error
    try:
        structure = _restore_structure(saved, like if module is None else module)
        model = Model(function, structure, _restore_settings(saved.kwargs, kwargs or {}))
        return _restore_apply(saved, loose_signature, model, checksums)
    except MismatchError as error:
        raise ValueError(f"{path} {error}") from error.__cause__


def _restore_apply(
    saved: SavedModel,
    loose_signature: format1.LooseSignature | None,
    model: Model,
    checksums: Mapping[str, str],
) -> tuple[Apply, State]:
    stored = {path: saved.weights[path] for path in model.structure.paths}
    weights = {path: _canonicalize_weight(array, path) for path, array in stored.items()}
    types = {path: array.type for path, array in weights.items()}
    example = _restore_example(saved)
    graph, result_tree = comparison.trace_model(model, list(types.values()), example)
    if loose_signature:
        comparison.check_loose_signature(saved, loose_signature, graph)
        is_identical = False
    else:
        is_identical = comparison.check_signature(saved, model, example.tree, graph, result_tree)

    get_weights = functools.cache(lambda: {path: a.copy_to_device() for path, a in weights.items()})
    get_matches = functools.cache(lambda rule: rule.find_matches(graph))
    compilation_cache = CompilationCache()
    plan, precomputed_by_key, report = [], {}, saved.report
    for rewrite in saved.plan:
        if not (restored := _restore_plan_entry(rewrite, get_matches(rewrite.rule))):
            report = _mark_dropped(report, rewrite, "this version or trace does not match it")
            continue
        entry, precomputed = restored
        # Another version may precompute other operations of the same trace.
        is_current = isinstance(entry.rewrite_group, FittedRewriteGroup) or (
            rewrite.layout_key == entry.rule.layout_key
            and saved.environment["lutjax"] == __version__
        )
        is_partial = (
            isinstance(group := entry.rewrite_group, FittedRewriteGroup) and group.has_unsaved_data
        )
        if is_partial or not (is_calibrated(entry.rule) or (is_identical and is_current)):
            precompute = make_precompute_function(entry.rewrite_group, compilation_cache)
            precomputed = precompute(get_weights())
            if defect := find_defect(entry.rewrite_group, precomputed):
                report = _mark_dropped(report, rewrite, defect)
                continue
        plan.append(entry)
        precomputed_by_key[entry.state_key] = precomputed

    layout = StateLayout(types, saved.weight_groups, plan, precomputed_by_key)
    converted = {path: array.data for path, array in weights.items() if array is not stored[path]}
    weight_checksums = {p: checksums[f"weights/{p}"] for p in types} | compute_checksums(converted)
    apply = Apply(model, graph, example, plan, layout, report, weight_checksums)
    packed = layout.pack_weights({path: array.data for path, array in weights.items()})
    on_device = map(StoredArray.copy_to_device, map(StoredArray, packed, layout.packed_types))
    return apply, layout.build_state(tuple(on_device), precomputed_by_key)


def _restore_structure(saved: SavedModel, like: Any) -> ParamsStructure:
    if like is not None:
        structure, weights = split_abstract_params(like, saved.weights)
        # Under another x64 setting, the same code makes weights of another width.
        with jax.enable_x64(jax.config.jax_enable_x64 and saved.environment["enable_x64"]):
            expected = {path: _canonicalize_type(a.type) for path, a in saved.weights.items()}
            actual = {path: _canonicalize_type(jax.typeof(w)) for path, w in weights.items()}
        if mismatch := find_mismatch(expected, actual):
            raise make_model_error(f"its weight {mismatch}")
        return structure
    if saved.params is None:
        raise MismatchError(
            "was saved for an NNX module or a Keras model. Pass one as fn, or as like= if fn takes "
            "it first. An NNX module may be abstract."
        )
    try:
        tree, settings = decode_setting(saved.params)
    except MissingValueError as error:
        raise MismatchError(
            f"has parameters that need {error}. Pass parameters of the same structure as like=; "
            "they may be abstract."
        ) from None
    return ParamsStructure(tuple(saved.weights), tree, settings, None)


def _restore_settings(saved: Mapping[str, Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    settings = split_keywords(kwargs)[1]
    for name in saved.keys() - settings.keys():
        try:
            settings[name] = decode_setting(saved[name])
        except MissingValueError as error:
            remedy = f"Pass kwargs={{{name!r}: ...}}."
            raise MismatchError(f"needs {error}, for {name}=. {remedy}") from None
    return settings


def _restore_example(saved: SavedModel) -> AbstractTree:
    types = list(map(_canonicalize_type, saved.example_types))
    try:
        return AbstractTree(types, decode_setting(saved.example_tree))
    except MissingValueError as error:
        raise MismatchError(
            f"has arguments that need {error}. Import the module that defines it."
        ) from None


def _restore_plan_entry(
    rewrite: SavedRewrite, matches: Sequence[Match]
) -> tuple[PlanEntry, Any] | None:
    """Returns the entry and its stored data, or None if one of its layers is not matched."""
    has_known_layout = rewrite.layout_key == rewrite.rule.layout_key
    if isinstance(rewrite.rule, ApproximateRule) and not has_known_layout:
        raise MismatchError(
            f"holds {rewrite.rule.name}'s arrays in the layout {rewrite.layout_key!r}, which this "
            "version of lutjax cannot read. Upgrade it."
        )
    layer_ids = schema.compute_layer_ids(matches)
    if not set(rewrite.layers) <= set(layer_ids.values()):
        return None
    matches = [match for match in matches if layer_ids[match.key] in rewrite.layers]
    arrays = {
        name: array.copy_to_device() for name, array in rewrite.arrays.items() if has_known_layout
    }
    precomputed = tables.unflatten_precomputed(rewrite.rule, arrays)
    group = rewrite.rule.restore_group(matches, rewrite.form, precomputed, **rewrite.config)
    forms = rewrite.form, rewrite.verified_forms
    return PlanEntry.from_matches(rewrite.rule, group, matches, *forms), precomputed


def _mark_dropped(report: Report, rewrite: SavedRewrite, reason: str) -> Report:
    """Warns that a saved rewrite is dropped, and returns the report that says so, untimed."""
    name, layers = rewrite.rule.name, " and ".join(rewrite.layers)
    warnings.warn(
        f"lutjax: {name} is not applied to the layer of {layers}: {reason}.", stacklevel=5
    )
    paths = {path for layer in rewrite.layers for path in layer.rpartition(" #")[0].split(", ")}
    entries = (
        entry.decline(f"dropped by load: {reason}")
        if entry.rule == name and entry.layer in paths
        else entry
        for entry in report
    )
    return Report(tuple(entries))


def _canonicalize_type(aval: Any) -> Any:
    """Returns the type that JAX gives such an array under the current x64 setting."""
    if not isinstance(aval.dtype, np.dtype):
        return aval
    is_python_number = aval.weak_type and aval.dtype.kind in "ifc"
    dtype = jax.dtypes.canonicalize_dtype(
        type(aval.dtype.type(0).item()) if is_python_number else aval.dtype
    )
    return aval if dtype == aval.dtype else aval.update(dtype=dtype)


def _canonicalize_weight(array: StoredArray, path: str) -> StoredArray:
    """Casts a weight for the current x64 setting. Warns if floats change, raises if integers do."""
    if (aval := _canonicalize_type(array.type)) is array.type:
        return array
    data = array.data.astype(aval.dtype)
    if not aval.weak_type and not np.array_equal(data, array.data, equal_nan=True):
        message = f"lutjax: {path} is {array.type.dtype}, which needs jax_enable_x64"
        if not jnp.issubdtype(aval.dtype, jnp.inexact):
            raise ValueError(f"{message}. Enable it.")
        warnings.warn(f"{message}. It is rounded to {aval.dtype}.", stacklevel=5)
    return StoredArray(data, aval)
