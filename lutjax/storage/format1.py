"""Format 1: its migration to format 2, and its looser comparison of models.

Every name here is a string of that format, whatever the code calls the same thing now.
"""

import collections
import dataclasses
import enum
import functools
import numbers
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from lutjax.graph import jaxprs
from lutjax.graph.fingerprint import compute_fingerprint
from lutjax.graph.nodes import Graph, Node, Value
from lutjax.ops.common.op import Op
from lutjax.ops.common.target import CPU
from lutjax.sharding.arrays import copy_to_host
from lutjax.storage.heads import HEAD_ARRAY_NAMES, migrate_head
from lutjax.storage.signature import LAYER_PRIMITIVES, count_operations, describe_changes

_LAYOUT_KEYS = {"PruneHead": "clusters-2", "SkipZeros": "thresholds-1"}
# They follow JAX's version and configuration, not the model.
_IGNORED_PARAMS = frozenset({"precision", "preferred_element_type", "weak_type", "name", "unroll"})


@dataclasses.dataclass(frozen=True)
class LooseSignature:
    """What format 1 knows of a model. Only its convolutions and products are compared.

    Attributes:
        digest: from `compute_graph_digest`.
        operations: the count of each primitive and shape.
        layer_keys: for each entry of the plan, how its layers were computed from the weights.
    """

    digest: str
    operations: Mapping[str, int]
    layer_keys: list[list[str]]

    def find_difference(self, graph: Graph) -> str | None:
        saved, actual = (
            {name: count for name, count in counts.items() if name.startswith(LAYER_PRIMITIVES)}
            for counts in (self.operations, _count_expanded_operations(graph))
        )
        return describe_changes(saved, actual)


def _count_expanded_operations(graph: Graph) -> Mapping[str, int]:
    """Also counts what the calls of `lutjax.ops` compute, which format 1 saw as plain JAX."""
    counts = collections.Counter(count_operations(graph))
    for node in graph.walk_all():
        if isinstance(op := node.params.get("op"), Op):
            operands = node.params["tree"].unflatten(value.aval for value in node.inputs)
            jaxpr, _ = jaxprs.trace_function(functools.partial(op.run, CPU), *operands)
            counts.update(count_operations(Graph(jaxpr)))
    return counts


def migrate_content(
    description: Any, arrays: Mapping[str, np.ndarray]
) -> tuple[Any, dict[str, np.ndarray], LooseSignature]:
    """Returns the description and the arrays in format 2, and the substitute for the signature."""
    model, params = description["model"], description["params"]
    example_tree, example_types = description["example"]
    migrated_arrays = {name: a for name, a in arrays.items() if name.startswith("weights/")}
    plan = []
    for index, entry in enumerate(description["plan"]):
        [rule_name], prefix = entry["rule"], f"tables/{index}/"
        stored = {k.removeprefix(prefix): a for k, a in arrays.items() if k.startswith(prefix)}
        config, stored = _migrate_precomputed(rule_name, dict(entry["settings"]["dict"]), stored)
        migrated_arrays |= {prefix + name: array for name, array in stored.items()}
        plan.append(
            {
                "rule": entry["rule"],
                "layers": list(entry["layers"].values()),
                "form": _migrate_form(entry["form"]),
                "config": config,
                "layout": _LAYOUT_KEYS.get(rule_name),
                "arrays": {name: _encode_type(array) for name, array in stored.items()},
            }
        )
    migrated = {
        "environment": model["setup"] | {"enable_x64": model["setup"]["x64"]},
        "signature": None,
        "params": params and {"tuple": [{"tree": params[0]}, params[1]]},
        "weights": description["weights"],
        "weight_groups": description["groups"],
        "kwargs": description["kwargs"],
        "example": {"tree": {"tree": example_tree}, "types": example_types},
        "plan": plan,
        "report": list(map(_migrate_report_entry, description["report"])),
    }
    layer_keys = [list(entry["layers"]) for entry in description["plan"]]
    signature = LooseSignature(model["digest"], dict(model["operations"]), layer_keys)
    return migrated, migrated_arrays, signature


def _encode_type(array: np.ndarray) -> dict[str, object]:
    return {"shape": array.shape, "dtype": array.dtype.name, "weak": False, "axes": []}


def _migrate_form(form: str | None) -> str | None:
    """Winograd's method spreads an outlier's error. `scatter` covers every geometry."""
    return "scatter" if str(form).startswith("winograd") else form


def _migrate_report_entry(encoded: Any) -> dict[str, Any]:
    entry = dict(encoded["dict"])
    details = [[k, _migrate_form(v) if k == "form" else v] for k, v in entry["details"]["dict"]]
    return entry | {"details": {"dict": details}}


def _migrate_precomputed(
    rule_name: str, settings: Mapping[str, Any], stored: Mapping[str, np.ndarray]
) -> tuple[Any, dict[str, np.ndarray]]:
    """Returns the config and the arrays. Those of exact rules are dropped, to be recomputed."""
    match rule_name:
        case "Lookup":
            return {"reads_ngrams": settings["grouped"], "shard_count": settings["shards"]}, {}
        case "PruneHead":
            arrays = migrate_head(stored, settings["extra_slack"])
            config = dict.fromkeys(("max_pruned_rows", "max_plain_rows"), settings["most_rows"])
            config["is_sharded"] = False
            return config, {HEAD_ARRAY_NAMES[name]: array for name, array in arrays.items()}
        case "SkipZeros":
            predictors = [
                {
                    "sampling": scheme["sampling"],
                    "keeps_live_tiles": scheme["whole_tiles"],
                    "channel_groups": scheme["groups"] and scheme["groups"]["array"][0],
                }
                for scheme in (dict(encoded["dict"]) for encoded in settings["schemes"])
            ]
            return {"predictors": predictors}, {f"{n}/thresholds": a for n, a in stored.items()}
    return {}, {}


def compute_graph_digest(graph: Graph) -> str:
    """Returns the digest of a trace, with floats to five digits."""
    return compute_fingerprint(graph.outputs, graph.inputs, _describe_operation, _describe_constant)


def _describe_operation(node: Node) -> tuple[object, ...]:
    bodies = list(map(compute_graph_digest, node.bodies))
    if bodies:
        return bodies, node.params.get("length"), node.params.get("reverse")
    params = {
        name: _describe_param(param)
        for name, param in node.params.items()
        if name not in _IGNORED_PARAMS
    }
    return node.name, sorted(pair for pair in params.items() if pair[1] not in (None, ()))


def _describe_param(param: object) -> object:
    """Returns `param` as plain data, with None for objects that may print an address or device."""
    if isinstance(param, tuple | list):
        return tuple(map(_describe_param, param))
    if isinstance(param, enum.Enum | np.dtype):
        return param.name
    return str(param) if isinstance(param, numbers.Number | str) else None


def _describe_constant(value: Value) -> str:
    """Returns a rounded checksum, since computed floats may differ in their last bit by machine."""
    flat = copy_to_host(value.constant).ravel()
    is_float = jax.dtypes.issubdtype(flat.dtype, np.inexact)
    flat = np.concatenate([flat.real, flat.imag]) if np.iscomplexobj(flat) else flat
    flat = np.nan_to_num(flat.astype(np.float64), nan=1e39, posinf=2e39, neginf=-2e39)
    weighted = np.arcsinh(flat) if is_float else flat
    weighted = weighted * (1 + np.arange(len(flat)) * np.sqrt(2) % 1)
    digits = 5 if is_float else 17
    return f"{weighted.clip(min=0).sum():.{digits}g} {weighted.clip(max=0).sum():.{digits}g}"
