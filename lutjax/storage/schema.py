"""Format 2, as docs/files.md gives it: a saved model, to and from a description and arrays."""

import collections
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from lutjax.core.model import AbstractTree
from lutjax.core.report import Entry, Report
from lutjax.graph.nodes import Graph
from lutjax.planning.rules import Match, Rule
from lutjax.storage import tables
from lutjax.storage.signature import Signature
from lutjax.storage.values import decode_type, decode_value, encode_type, encode_value

_REPORT_FIELDS = ("rule", "layer", "applied", "reason", "speedup", "bytes", "error", "details")


@dataclasses.dataclass(frozen=True)
class StoredArray:
    """An array on the host, with its JAX type. A random key is its bits."""

    data: np.ndarray
    type: Any

    @property
    def is_prng_key(self) -> bool:
        return jax.dtypes.issubdtype(self.type.dtype, jax.dtypes.prng_key)

    def copy_to_device(self) -> jax.Array:
        data: Any = self.data
        if self.is_prng_key:
            data = jax.random.wrap_key_data(data, dtype=self.type.dtype)
        return jax.device_put(data, self.type.sharding and self.type.sharding.spec)


@dataclasses.dataclass(frozen=True)
class SavedRewrite:
    """One entry of the plan.

    Attributes:
        layers: from `compute_layer_ids`.
        config: the keyword arguments of `rule.restore_group`.
        layout_key: that of the rule which arranged `arrays`, or None if they were dropped.
        arrays: the precomputed data, from `tables.flatten_precomputed`.
    """

    rule: Rule
    layers: Sequence[str]
    form: str
    verified_forms: Sequence[str] | None
    config: Mapping[str, Any]
    layout_key: str | None
    arrays: Mapping[str, StoredArray]


@dataclasses.dataclass(frozen=True)
class SavedModel:
    """All that a file holds.

    `params`, `kwargs` and `example_tree` stay encoded, because the caller may have to supply them.

    Attributes:
        signature: None in a migrated file, as are `result_paths` and `sketches`.
        sketches: of the outputs on synthetic inputs, or None if the model could not run on them.
        params: the pair of the parameters' tree and their settings by leaf index; None for an
            NNX module or a Keras model.
    """

    environment: Mapping[str, Any]
    signature: Signature | None
    result_paths: Sequence[str] | None
    sketches: Sequence[np.ndarray] | None
    params: Any
    weights: Mapping[str, StoredArray]
    weight_groups: Sequence[Sequence[str]]
    kwargs: Mapping[str, Any]
    example_tree: Any
    example_types: Sequence[jax.ShapeDtypeStruct]
    plan: Sequence[SavedRewrite]
    report: Report


def compute_layer_ids(matches: Sequence[Match]) -> dict[str, str]:
    """Returns, by key, an id that is stable if JAX traces the layer to other operations."""
    counts, layer_ids = collections.Counter[str](), {}
    for match in matches:
        if match.key not in layer_ids:
            counts[paths := ", ".join(sorted(match.paths))] += 1
            layer_ids[match.key] = f"{paths} #{counts[paths]}"
    return layer_ids


def encode_model(model: SavedModel) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Returns the description and the arrays of a file."""
    assert model.signature
    arrays: dict[str, np.ndarray] = {}

    def store_arrays(prefix: str, stored: Mapping[str, StoredArray]) -> dict[str, Any]:
        arrays.update({f"{prefix}/{name}": array.data for name, array in stored.items()})
        return {name: encode_type(array.type) for name, array in stored.items()}

    constants = collections.defaultdict(list)
    for constant in model.signature.constants:
        constants[constant.dtype.name].append(constant)
    arrays |= {f"constants/{dtype}": np.concatenate(parts) for dtype, parts in constants.items()}
    arrays |= {f"sketches/{index}": sketch for index, sketch in enumerate(model.sketches or ())}
    description = {
        "environment": model.environment,
        "signature": {
            "digest": model.signature.digest,
            "operations": model.signature.operations,
            "constants": [[array.dtype.name, array.size] for array in model.signature.constants],
            "results": model.result_paths,
            "sketch_count": None if model.sketches is None else len(model.sketches),
        },
        "params": model.params,
        "weights": store_arrays("weights", model.weights),
        "weight_groups": model.weight_groups,
        "kwargs": model.kwargs,
        "example": {
            "tree": model.example_tree,
            "types": list(map(encode_type, model.example_types)),
        },
        "plan": [
            {
                "rule": encode_value(rewrite.rule),
                "layers": rewrite.layers,
                "form": rewrite.form,
                "verified_forms": rewrite.verified_forms,
                "config": tables.encode_config(rewrite.rule, rewrite.config),
                "layout": rewrite.layout_key,
                "arrays": store_arrays(f"tables/{index}", rewrite.arrays),
            }
            for index, rewrite in enumerate(model.plan)
        ],
        "report": [
            {k: encode_value(getattr(entry, k)) for k in (*_REPORT_FIELDS, "seconds")}
            for entry in model.report
        ],
        "timing": {"speedup": model.report.speedup, "seconds": model.report.seconds},
    }
    return description, arrays


def decode_model(description: Any, arrays: Mapping[str, np.ndarray]) -> SavedModel:
    """The inverse of `encode_model`. On a malformed description it raises whatever fails."""

    def fetch_arrays(prefix: str, types: Mapping[str, Any]) -> dict[str, StoredArray]:
        stored = {k: StoredArray(arrays[f"{prefix}/{k}"], decode_type(t)) for k, t in types.items()}
        for name, array in stored.items():
            stated = array.type.shape, array.type.dtype
            if not array.is_prng_key and (array.data.shape, array.data.dtype) != stated:
                raise ValueError(f"{prefix}/{name} does not have its stated type")
        return stored

    def decode_rewrite(index: int, entry: Any) -> SavedRewrite:
        if not isinstance(rule := decode_value(entry["rule"]), Rule):
            raise ValueError(f"{rule!r} is not a rule")
        config, array_types = tables.decode_config(rule, entry["config"]), entry["arrays"]
        layers = list(map(str, entry["layers"]))
        stored = fetch_arrays(f"tables/{index}", array_types)
        forms = entry["form"], entry.get("verified_forms")
        return SavedRewrite(rule, layers, *forms, config, entry["layout"], stored)

    weights, groups = fetch_arrays("weights", description["weights"]), description["weight_groups"]
    if sorted(itertools.chain.from_iterable(groups)) != sorted(weights):
        raise ValueError("weight_groups does not hold each weight once")
    signature = description["signature"]
    sketch_count = signature and signature["sketch_count"]
    return SavedModel(
        environment=dict(description["environment"]),
        signature=signature and _decode_signature(signature, arrays),
        result_paths=signature and signature["results"],
        sketches=sketch_count and [arrays[f"sketches/{index}"] for index in range(sketch_count)],
        params=description["params"],
        weights=weights,
        weight_groups=groups,
        kwargs=dict(description["kwargs"]),
        example_tree=description["example"]["tree"],
        example_types=list(map(decode_type, description["example"]["types"])),
        plan=list(itertools.starmap(decode_rewrite, enumerate(description["plan"]))),
        report=_decode_report(description["report"], description.get("timing", {})),
    )


def _decode_report(entries: Sequence[Any], timing: Mapping[str, Any]) -> Report:
    def decode_entry(data: Any) -> Entry:
        return Entry(
            **{k: decode_value(data[k]) for k in _REPORT_FIELDS}, seconds=data.get("seconds")
        )

    return Report(tuple(map(decode_entry, entries)), timing.get("speedup"), timing.get("seconds"))


def _decode_signature(data: Any, arrays: Mapping[str, np.ndarray]) -> Signature:
    offsets, constants = collections.Counter[str](), []
    for dtype, size in data["constants"]:
        constants.append(arrays[f"constants/{dtype}"][offsets[dtype] :][:size])
        offsets[dtype] += size
    return Signature(data["digest"], dict(data["operations"]), constants)


def get_result_paths(graph: Graph, result_tree: PyTreeDef) -> list[str]:
    results = AbstractTree([value.aval for value in graph.outputs], result_tree)
    return list(map(jax.tree_util.keystr, results.get_leaf_paths()))
